"""Where a Trainer stands in its data, and how to get back there with the same batches and the same random numbers."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from accelerate import skip_first_batches
from torch import Tensor
from torch.utils.data import IterableDataset

from ..checkpoint.random_state import RandomState, get_random_state, has_moved, set_random_state


@dataclass
class DataOrder:
    """A loader draws its order as an epoch starts, and works one batch ahead. Both may use the global generators."""

    epoch: int = 0
    batches: int = 0
    """Of this epoch, already trained on."""
    epoch_random: RandomState | None = None
    shuffler: Tensor | None = None
    """The state of the loader's own generator when the epoch started."""
    fetch_start: int = 0
    fetch_random: RandomState | None = None
    """With `fetch_start`, how things stood before the last step's batches were fetched."""
    ahead_random: RandomState | None = None
    """Of a stream, which is read a step ahead: how things stood before the next step's batches were fetched."""
    ended: bool = False
    """Whether a process's stream has."""

    @classmethod
    def starting(cls, epoch: int, loader: Any) -> "DataOrder":
        generator = getattr(loader, "synchronized_generator", None)
        return cls(epoch, 0, get_random_state(), None if generator is None else generator.get_state())

    def fetched(self, batches: int, random_before: RandomState) -> None:
        if batches:
            self.fetch_start, self.fetch_random, self.batches = self.batches, random_before, self.batches + batches

    def rescale(self, rows_before: int, rows_now: int, accumulation: int) -> None:
        """For another number of rows per batch over all processes. Rounds down, so that no row is left out."""
        self.batches = self.batches * rows_before // rows_now // accumulation * accumulation
        self.fetch_start, self.ended = self.batches, False

    def replay(self, loader: Any, accumulation: int) -> Iterator[Any]:
        """The rest of the epoch. Leaves the global generators in any state."""
        assert self.epoch_random is not None
        skipped = 0 if _workers_draw(loader) else max(self.fetch_start - 1, 0)
        sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for each in (loader, sampler):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(self.epoch)
        if getattr(loader, "persistent_workers", False) and (self.epoch or skipped):
            # Starting the workers draws a seed, which the saved run drew long ago.
            iter(getattr(loader, "base_dataloader", loader))
        set_random_state(self.epoch_random)
        if self.shuffler is not None and getattr(loader, "synchronized_generator", None) is not None:
            loader.synchronized_generator.set_state(self.shuffler)
        batches = iter(skip_first_batches(loader, skipped) if skipped else loader)
        deque(islice(batches, self.fetch_start - skipped), maxlen=0)
        set_random_state(self.fetch_random or self.epoch_random)
        deque(islice(batches, self.batches - self.fetch_start), maxlen=0)
        if self.ahead_random is None:
            return batches
        set_random_state(self.ahead_random)
        return chain(list(islice(batches, accumulation)), batches)


def _workers_draw(loader: Any) -> bool:
    """Whether worker processes draw random numbers, to mask or augment. They must then make every batch again."""
    if not getattr(loader, "num_workers", 0) or isinstance(loader.dataset, IterableDataset):
        return False  # a stream is read again in any case
    before = get_random_state()
    loader.collate_fn([loader.dataset[0]])
    return has_moved(before)
