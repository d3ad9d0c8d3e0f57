"""Keeps the random numbers that an evaluation draws from changing those of training. Even a data loader draws one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

from transformers import Trainer

from ..._upstream.patching import changed
from ...checkpoint.random_state import RandomState, get_random_state, has_moved, set_random_state


class SideDraws:
    """Takes back the random numbers that evaluations and saves draw.

    Outside training the generators go on, so that two predictions sample differently. They go back as it begins.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._drawn: tuple[RandomState, RandomState] | None = None
        """The states before and after the latest evaluations, between which nothing else has drawn."""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        collator, device = self._trainer.data_collator, self._trainer.args.device
        before = self._undrawn() or get_random_state(device)
        with ExitStack() as stack:
            if hasattr(collator, "create_rng"):  # transformers' masking collators keep a generator, if given a seed
                stack.enter_context(changed(collator, "generator", deepcopy(getattr(collator, "generator", None))))
            yield
        self._drawn = before, get_random_state(device)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Surround `train`. This wraps the methods above any subclass's, and with them the callbacks that they call."""
        trainer = self._trainer
        if before := self._undrawn():
            set_random_state(before, trainer.args.device)
        with ExitStack() as stack:
            for owner, name in ((trainer, "evaluate"), (trainer, "predict"), (trainer.callback_handler, "on_save")):
                stack.enter_context(changed(owner, name, partial(self._call_aside, getattr(owner, name))))
            yield

    def _undrawn(self) -> RandomState | None:
        drawn, self._drawn = self._drawn, None
        return None if drawn is None or has_moved(drawn[1]) else drawn[0]

    def _call_aside(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        device = self._trainer.args.device
        before = get_random_state(device)
        try:
            return method(*args, **kwargs)
        finally:
            set_random_state(before, device)
