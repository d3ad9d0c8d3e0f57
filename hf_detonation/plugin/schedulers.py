"""Accelerate steps a prepared scheduler once for each process, so a schedule in optimizer steps ends early."""

import warnings
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch.optim import Optimizer, lr_scheduler

from .._upstream import accelerate_internals
from ..distributed.topology import Topology
from ..optimizer import FlexDeMo
from ..optimizer.announcement import say


class SchedulerWatch:
    """Warns when a step outlasts the schedule. Until then, a script that allows for that looks like any other."""

    def __init__(self, accelerator: Any, topology: Topology) -> None:
        self._accelerator, self._topology = accelerator, topology
        self._processes = accelerator.num_processes
        self._last_rate: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
        self._noted: WeakSet[Any] = WeakSet()
        self._warned: WeakSet[Any] = WeakSet()

    def before_step(self, optimizer: Optimizer, *unused: Any) -> None:
        steps = optimizer.steps() if isinstance(optimizer, FlexDeMo) else 0
        for wrapper in accelerate_internals.prepared(self._accelerator).schedulers:
            hurried = wrapper.step_with_optimizer and not wrapper.split_batches and wrapper not in self._warned
            if hurried and any(each.optimizer is optimizer for each in wrapper.optimizers):
                self._check(wrapper, max(float(group["lr"]) for group in optimizer.param_groups), steps)

    def _check(self, wrapper: Any, rate: float, steps: int) -> None:
        processes, length = self._processes, length_of(wrapper.scheduler)
        position, last_rate = getattr(wrapper.scheduler, "last_epoch", 0), self._last_rate.get(wrapper, rate)
        self._last_rate[wrapper] = rate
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


def length_of(scheduler: Any) -> int | None:
    """Give the step at which a schedule of transformers or torch ends, if it does."""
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
