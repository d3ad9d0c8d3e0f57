"""Accelerate steps a prepared scheduler once for each process, so a schedule in optimizer steps ends early."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import IterableDataset

from .._upstream import accelerate_internals
from .._upstream.patching import wrap_method
from ..distributed.topology import Topology
from ..elastic import open_run
from ..elastic.figures import FIGURES
from ..optimizer import FlexDeMo
from ..optimizer.announcement import say

_MOST_EPOCHS = 100


class SchedulerWatch:
    """A script that allows for the convention looks like one that does not, until a step outlasts the schedule."""

    def __init__(self, accelerator: Any, topology: Topology) -> None:
        self._accelerator, self._topology = accelerator, topology
        self._processes = accelerator.num_processes
        self._last_rate: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
        self._spans_epochs: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self._noted: WeakSet[Any] = WeakSet()
        self._warned: WeakSet[Any] = WeakSet()

    def prepare(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In an open run, the processes change while the schedule runs."""
        wrapper = original(*args, **kwargs)
        if "step" not in vars(wrapper):
            wrap_method(wrapper, "step", partial(self._step, wrapper))
        return wrapper

    def _step(self, wrapper: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with accelerate_internals.counting_processes(self._pace(wrapper)):
            original(*args, **kwargs)

    def _pace(self, wrapper: Any) -> int:
        """How far a step takes the schedule.

        More processes need fewer steps for an epoch, so a schedule of whole epochs counts the present ones. Any other
        is one of so many steps, and keeps the founders' pace.
        """
        run, length = open_run.current(), _length(wrapper.scheduler)
        if run is None or not length:
            return self._processes
        if wrapper not in self._spans_epochs:
            self._spans_epochs[wrapper] = any(
                not length % epoch and length <= _MOST_EPOCHS * epoch for epoch in self._epoch_lengths()
            )
        return sum(each.processes for each in run.roster.members) if self._spans_epochs[wrapper] else self._processes

    def _epoch_lengths(self) -> list[int]:
        """In a scheduler's steps, as scripts count them after and before they prepare their longest loader."""
        loaders = accelerate_internals.prepared(self._accelerator).loaders
        sized = [each for each in loaders if not isinstance(each.dataset, IterableDataset) and len(each)]
        if not sized:
            return []
        loader, accumulation = max(sized, key=len), self._accelerator.gradient_accumulation_steps
        whole = getattr(loader.batch_sampler, "batch_sampler", loader)
        return [-(-len(loader) // accumulation) * self._processes, -(-len(whole) // accumulation)]

    def before_step(self, optimizer: Optimizer, *unused: Any) -> None:
        steps = optimizer.steps() if isinstance(optimizer, FlexDeMo) else 0
        for wrapper in accelerate_internals.prepared(self._accelerator).schedulers:
            hurried = wrapper.step_with_optimizer and not wrapper.split_batches and wrapper not in self._warned
            if hurried and any(each.optimizer is optimizer for each in wrapper.optimizers):
                self._check(wrapper, max(float(group["lr"]) for group in optimizer.param_groups), steps)

    def _check(self, wrapper: Any, rate: float, steps: int) -> None:
        processes, length = self._processes, _length(wrapper.scheduler)
        position, last_rate = getattr(wrapper.scheduler, "last_epoch", 0), self._last_rate.get(wrapper, rate)
        self._last_rate[wrapper] = rate
        if length is not None:
            FIGURES.step = steps if self._spans_epochs.get(wrapper) else position // processes
            FIGURES.max_steps = FIGURES.step - (position - length) // self._pace(wrapper)
        convention = f"Accelerate steps a prepared scheduler once for each of the {processes} processes"
        way_out = f"the scheduler's steps by {processes}, or pass step_scheduler_with_optimizer=False to Accelerator"
        if rate == 0 < last_rate if length is None else position >= length:
            self._warned.add(wrapper)
            warnings.warn(
                f"The schedule of {length or position} steps has ended after {-(-position // processes)} optimizer "
                f"steps, and training goes on at a learning rate of {rate:g}. {convention}. Multiply {way_out}.",
                stacklevel=2,
            )
        elif length is None and rate != last_rate and wrapper not in self._noted:  # no end will ever give it away
            self._noted.add(wrapper)
            say(f"{convention}. Unless you have, multiply {way_out}.", self._topology)


def _length(scheduler: Any) -> int | None:
    """Where a schedule of transformers or torch ends, if it does."""
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        given = getattr(scheduler.lr_lambdas[0], "keywords", {})
        if "num_decay_steps" in given:
            return sum(given.get(f"num_{phase}_steps", 0) for phase in ("warmup", "stable", "decay"))
        return given.get("num_training_steps")
    if isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.end_factor >= scheduler.start_factor:
        return None  # a warm-up
    if isinstance(scheduler, lr_scheduler.LinearLR | lr_scheduler.PolynomialLR):
        return scheduler.total_iters
    return getattr(scheduler, "T_max", None) or getattr(scheduler, "total_steps", None)
