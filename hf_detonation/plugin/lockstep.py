"""Calls the roll wherever a plain loop is about to wait for other processes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._upstream.patching import wrap_method
from ..distributed.roll_call import OF_MODEL, Place, RollCall
from ..distributed.run import current_run
from ..distributed.topology import Topology
from ..distributed.waiting import EVERYONE, explained, timed


class Lockstep:
    """It does nothing until a model is prepared, nor ever without `own_loop`."""

    def __init__(
        self,
        accelerator: Any,
        topology: Topology,
        timeout_seconds: float,
        own_loop: bool,
        before_call: Callable[[], object],
    ) -> None:
        self._accelerator, self._topology, self._timeout_seconds = accelerator, topology, timeout_seconds
        self._own_loop, self._before_call = own_loop, before_call
        self._roll: RollCall | None = None

    def follow(self, model: nn.Module) -> None:
        """Every process must call this."""
        if self._roll is None and self._own_loop and self._topology.world.size > 1:
            lane = current_run().connect_lane(self._topology, self._timeout_seconds, "roll call")
            self._roll = RollCall(lane, before_call=self._before_call)
            wrap_method(self._accelerator, "backward", self._backward)
            wrap_method(self._accelerator, "clip_grad_norm_", self._clip)
            wrap_method(self._accelerator, "wait_for_everyone", self._wait)
            for name in ("gather", "reduce"):
                wrap_method(self._accelerator, name, self._collect)
        if self._roll is not None and self._topology.replica.size > 1 and OF_MODEL.get(model) is None:
            # Before FSDP's hook. A plain function, so that a copy of the model copies none of this.
            model.register_forward_pre_hook(lambda module, _: _before_forward(module), prepend=True)
        OF_MODEL[model] = self._roll

    def note_batch(self, loader: int, batch: int, batches: int) -> None:
        if self._roll is not None:
            self._roll.note_batch(loader, batch, batches)

    def meet(self, place: Place) -> None:
        """Waits for all processes."""
        if self._roll is not None:
            self._roll.call(place)
            self._roll.settle()

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._roll is not None
        self._roll.call(Place.BACKWARD)
        self._roll.note_backward()
        return original(*args, **kwargs)

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._roll is not None
        self._roll.call(Place.CLIPPING)
        return original(*args, **kwargs)

    def _wait(self, original: Callable[[], None]) -> None:
        self.meet(Place.MEETING)
        with timed(EVERYONE), explained(EVERYONE):
            original()

    def _collect(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A loop may do this at every step, so the answers travel beside it."""
        assert self._roll is not None
        self._roll.call(Place.MEETING)
        try:
            with timed(EVERYONE), explained(EVERYONE):
                return original(*args, **kwargs)
        finally:  # a process that has stopped for a skipped step breaks this collective, and its answer says why
            self._roll.settle()


@torch.compiler.disable
def _before_forward(model: nn.Module) -> None:
    if torch.is_grad_enabled() and (roll := OF_MODEL.get(model)) is not None:
        roll.call(Place.FORWARD)
