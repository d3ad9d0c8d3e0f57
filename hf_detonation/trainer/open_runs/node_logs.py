"""Adds every node's figures to the training logs of an open run, so that one node's tracker shows the whole run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from ..._upstream.patching import changed
from ...distributed.topology import Topology
from ...elastic.coordinator.status import OF_NODE
from ...elastic.figures import FIGURES
from ...elastic.protocol.roster import Roster

_PREFIX = "nodes/"


class NodeLogs(TrainerCallback):
    """Gathers the figures, and adds them to a log ahead of the callbacks that report it."""

    def __init__(self, topology: Topology, roster: Roster) -> None:
        self._topology, self._roster = topology, roster
        self._everyone: Callable[[], Tensor] | None = None

    def start(self) -> None:
        """Every process calls this ahead of a training log. The figures travel beside its losses."""
        self._members = self._roster.cohort
        self._everyone = self._topology.start_gather([*(FIGURES.latest.get(name, 0) for name in OF_NODE), self._place])

    @property
    def _place(self) -> int:
        return self._members.index(self._roster.own)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if self._everyone is None or "loss" not in logs:
            return
        everyone, self._everyone = self._everyone().tolist(), None
        if (left := FIGURES.latest.get("seconds_left")) is not None:
            logs["seconds_left"] = left
        for place, figures in sorted({int(place): figures for *figures, place in reversed(everyone)}.items()):
            member = self._members[place]
            own = dict(zip(OF_NODE, figures, strict=True)) | {"processes": member.processes}
            logs.update({f"{_PREFIX}{member.name}/{name}": value for name, value in own.items()})
        if "grad_norm" in logs and not all(each[OF_NODE.index("share")] for each in everyone):
            largest = self._topology.start_gather([logs["grad_norm"]])().max().item()
            logs["grad_norm"] = logs["grad_norm"] or largest  # a node without rows has no gradient of its own
        state.log_history[-1].update(logs)

    @contextmanager
    def among(self, handler: Any) -> Iterator[None]:
        """Stand first among the callbacks, and keep the figures off the terminal, where they would drown the loss."""
        handler.callbacks.insert(0, self)
        try:
            with ExitStack() as stack:
                for each in (
                    each for each in handler.callbacks if isinstance(each, PrinterCallback | ProgressCallback)
                ):
                    stack.enter_context(changed(each, "on_log", partial(_without_nodes, each.on_log)))
                yield
        finally:
            handler.callbacks[:] = [each for each in handler.callbacks if each is not self]


def _without_nodes(on_log: Callable[..., Any], *args: Any, logs: dict[str, float], **kwargs: Any) -> Any:
    return on_log(*args, logs=without_nodes(logs), **kwargs)


def without_nodes(logs: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in logs.items() if not name.startswith(_PREFIX)}
