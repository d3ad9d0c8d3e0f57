"""In bf16 training, a guess needs no copy of the weights: a byte for each says by how many bf16 numbers it moves.

An edit of a moved weight could not be told from its move. So the model holds such a guess only for the passes, and
whatever happens between two steps finds the shared weights.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...compression.rounding import move_again, take_back
from ...config.settings import is_adapter
from ...distributed.channel import Channel
from ...distributed.parameters import local, reshard
from ..schedules import look_ahead
from ..state.state_kinds import MOVES
from .uncopied import Uncopied, wrap_uncopied

UNDER_BF16_AUTOCAST: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
"""The models whose passes the plugin runs in bf16."""


class GuessInPlace:
    """Puts the moves into the weights as the passes begin, and takes them out again.

    A weight holds its moves while its state also has the sum of that guess.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        # The models' hooks hold this object, and must not keep a dropped optimizer's state.
        self._optimizer = weakref.ref(optimizer)
        self._models: list[weakref.ref[nn.Module]] = []
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._written: set[Tensor] = set()
        """The weights that a script has changed amid its passes. They need their anchors."""
        self._has_found_writes = self._has_seen_passes = self._misses_passes = self._is_held_back = False
        self.is_announced = False
        """Whether the node's processes have said together that this step's passes begin, as a Trainer's do."""

    def follow(self, models: Sequence[nn.Module]) -> None:
        self._models = list(map(weakref.ref, models))

    def chosen(self, weights: Sequence[Tensor]) -> list[bool]:
        """Tell which of these can do without an anchor."""
        both = zip(weights, self._suited(weights), strict=True)
        return [suits and not self._misses_passes and each not in self._written for each, suits in both]

    def watch_passes(self) -> None:
        """Have each call of a model `show` the guess, unless it evaluates."""
        for model in (each for each in self._living_models if each not in self._hooked):
            self._hooked.add(model)
            model.register_forward_pre_hook(Uncopied(self._before), prepend=True)  # before FSDP gathers the weights
            for module in model.modules():
                if hasattr(type(module), "generate"):
                    wrap_uncopied(module, "generate", partial(self._generate, module))

    @torch.no_grad()
    def show(self) -> None:
        """Put the moves into the weights for the passes that begin now. It is no collective."""
        self._has_seen_passes = True
        if not self._is_held_back and (states := self._states(are_shown=False)):
            self.reshard()
            for weight, state in states.items():
                move_again(local(weight), state[MOVES])
            look_ahead.note(states)

    @torch.no_grad()
    def hide(self) -> bool:
        """Take the moves out of the weights, and tell whether they were in. It is no collective."""
        if not (states := self._states(are_shown=True)):
            return False
        self.reshard()
        edited = look_ahead.edited_here(states)
        for weight, state in states.items():
            del state[look_ahead.SUM]
            if weight in edited:  # it stays as the script has left it
                state[MOVES].zero_()
            else:
                take_back(local(weight), state[MOVES])
        self._written |= edited
        self._has_found_writes |= bool(edited)
        return True

    def forget_writes(self) -> None:
        """Weights that are loaded with a state are no edits, and need no anchors."""
        self._written, self._has_found_writes = set(), False

    @contextmanager
    def held_back(self) -> Iterator[bool]:
        """Within this context no pass sees the moves. It tells whether the weights held them before."""
        was_shown, self._is_held_back = self.hide(), True
        try:
            yield was_shown
        finally:
            self._is_held_back = False
            if was_shown:
                self.show()

    def agree(self, weights: Sequence[Tensor], replica: Channel, must_have_seen_passes: bool) -> bool:
        """Share what the passes have shown, and tell whether they changed a moved weight. A collective of the node.

        A script may get its gradients without a call of the whole model. Then the guess has to stay in the weights.
        """
        if not any(self._suited(weights)):
            return False
        own = [self._has_found_writes, self._has_seen_passes, *(each in self._written for each in weights)]
        flags = torch.tensor(own, dtype=torch.uint8, device="cpu")
        has_found_writes, has_seen_passes, *written = replica.start_gather(flags).wait().bool().any(0).tolist()
        self._written = {each for each, flag in zip(weights, written, strict=True) if flag}
        if must_have_seen_passes:
            self._misses_passes, self._has_seen_passes = not has_seen_passes, False
        self._has_found_writes = False
        return has_found_writes

    def reshard(self) -> None:
        for model in self._living_models:
            reshard(model)  # a gathered copy would keep the other weights

    def _suited(self, weights: Sequence[Tensor]) -> list[bool]:
        """An adapter's weights start at zero, from where no move leads, and their anchors are small."""
        models = self._living_models
        if not models or is_adapter([each.shape for each in weights]):
            return [False] * len(weights)
        rounded = (torch.bfloat16, torch.float32) if models[0] in UNDER_BF16_AUTOCAST else (torch.bfloat16,)
        return [each.dtype in rounded and each.is_contiguous() for each in weights]

    @torch.compiler.disable
    def _before(self, model: nn.Module, *unused: Any) -> None:
        if torch.is_grad_enabled() or model.training:
            self.show()

    def _generate(self, model: nn.Module, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
        if model.training:
            self.show()
        return generate(*args, **kwargs)

    def _states(self, are_shown: bool) -> look_ahead.States:
        states = optimizer.state.items() if (optimizer := self._optimizer()) else ()
        return {weight: own for weight, own in states if MOVES in own and (look_ahead.SUM in own) == are_shown}

    @property
    def _living_models(self) -> list[nn.Module]:
        return [model for each in self._models if (model := each()) is not None]
