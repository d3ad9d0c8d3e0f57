"""Keeps a prepared scheduler on its course while the number of processes changes."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import IterableDataset

from ..._upstream import accelerate_internals
from ..._upstream.patching import wrap_method
from ...distributed.topology import Topology
from ...elastic.figures import FIGURES
from ...elastic.open_run import joined
from ..schedulers import SchedulerWatch, length_of

_MOST_EPOCHS = 100


class SchedulerPace(SchedulerWatch):
    """Chooses how many of a scheduler's steps Accelerate takes for one of the optimizer, and tells `status` the end."""

    def __init__(self, accelerator: Any, topology: Topology) -> None:
        super().__init__(accelerator, topology)
        self._spans_epochs: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

    def prepare(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wrap `Accelerator.prepare_scheduler`."""
        wrapper = original(*args, **kwargs)
        if "step" not in vars(wrapper):
            wrap_method(wrapper, "step", partial(self._step, wrapper))
        return wrapper

    def _step(self, wrapper: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with accelerate_internals.counting_processes(self._pace(wrapper)):
            original(*args, **kwargs)

    def _pace(self, wrapper: Any) -> int:
        """Tell how far a step takes the schedule.

        More processes need fewer steps for an epoch, so a schedule of whole epochs counts the present ones. Any other
        is one of so many steps, and keeps the founders' pace.
        """
        length = length_of(wrapper.scheduler)
        if not length:
            return self._processes
        if wrapper not in self._spans_epochs:
            self._spans_epochs[wrapper] = any(
                not length % epoch and length <= _MOST_EPOCHS * epoch for epoch in self._epoch_lengths()
            )
        present = sum(each.processes for each in joined().roster.members)
        return present if self._spans_epochs[wrapper] else self._processes

    def _epoch_lengths(self) -> list[int]:
        """Give an epoch in a scheduler's steps, as scripts count it after and before preparing their longest loader."""
        loaders = accelerate_internals.prepared(self._accelerator).loaders
        sized = [each for each in loaders if not isinstance(each.dataset, IterableDataset) and len(each)]
        if not sized:
            return []
        loader, accumulation = max(sized, key=len), self._accelerator.gradient_accumulation_steps
        whole = getattr(loader.batch_sampler, "batch_sampler", loader)
        return [-(-len(loader) // accumulation) * self._processes, -(-len(whole) // accumulation)]

    def _check(self, wrapper: Any, rate: float, steps: int) -> None:
        if (length := length_of(wrapper.scheduler)) is not None:
            position = getattr(wrapper.scheduler, "last_epoch", 0)
            FIGURES.step = steps if self._spans_epochs.get(wrapper) else position // self._processes
            FIGURES.max_steps = FIGURES.step - (position - length) // self._pace(wrapper)
        super()._check(wrapper, rate, steps)
