"""Where a run stands in its data, and how to get back there with the same batches and the same random numbers.

The Trainer and a plain loop both read through an `EpochReader`, and both save its `DataPosition`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from operator import length_hint
from typing import Any

import torch
from accelerate import skip_first_batches
from torch import Tensor
from torch.utils.data import IterableDataset

from ..checkpoint.random_state import RandomState, get_random_state, has_moved, set_random_state
from ..distributed.topology import Topology
from .streams.pacing import Pacing, endless
from .streams.shares import share_of

_NESTED = ("batch_sampler", "sampler")


@dataclass
class DataPosition:
    """A loader draws its order as an epoch starts, and works ahead. Both may use the global generators.

    The fields' names are part of the checkpoint format.
    """

    epoch: int = 0
    batches: int = 0
    """Of this epoch, already fetched."""
    epoch_random: RandomState | None = None
    shuffler: Tensor | None = None
    """The state of the loader's own generator when the epoch started."""
    fetch_start: int = 0
    fetch_random: RandomState | None = None
    """With `fetch_start`, how things stood before the last fetch."""
    ahead_random: RandomState | None = None
    """Of a stream, which is read one fetch ahead: how things stood before that."""
    ended: bool = False
    """Whether the stream has."""
    deal: dict[str, Any] | None = None
    """Where an open run has dealt the rows: who holds which. Of the fields above, only the first two count then."""
    stream_seed: int | None = None
    """For what a stream draws. A checkpoint that lacks it has divided the batches as Accelerate does."""

    @classmethod
    def starting(cls, epoch: int, loader: Any) -> "DataPosition":
        shuffler, stream = shuffler_of(loader), share_of(loader)
        state = None if shuffler is None else shuffler.get_state()
        return cls(epoch, 0, get_random_state(), state, stream_seed=0 if stream is None else stream.seed)

    def resume_stream(self, loader: Any) -> None:
        """Have a stream that the processes share go on as the saved run has read it."""
        if (stream := share_of(loader)) is not None:
            self.stream_seed = stream.seed if self.stream_seed is None and not self.batches else self.stream_seed
            stream.resume(self.epoch, self.stream_seed)

    def move_to(self, batches: int) -> None:
        self.batches, self.fetch_start, self.ended = batches, batches, False

    def rewind(self, loader: Any) -> None:
        """Set the generators as they were when the epoch started."""
        assert self.epoch_random is not None
        set_random_state(self.epoch_random)
        if self.shuffler is not None and (shuffler := shuffler_of(loader)) is not None:
            shuffler.set_state(self.shuffler)

    def replay(
        self, loader: Any, count: int, read: Callable[[Any], Iterator[Any]] = iter
    ) -> tuple[list[Any], Iterator[Any]]:
        """The batches of the last fetch, and the rest of the epoch. Leaves the global generators as they are.

        A fetch takes `count` batches, from the iterator that `read` makes of a loader. Both come `in_shares`.
        """
        assert self.epoch_random is not None
        now = get_random_state()
        again = isinstance(getattr(loader, "dataset", None), IterableDataset) or _workers_draw(loader)
        skipped = 0 if again else max(self.fetch_start - 1, 0)
        sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for each in (loader, sampler):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(self.epoch)
        if getattr(loader, "persistent_workers", False) and (self.epoch or skipped):
            # Starting the workers draws a seed, which the saved run drew long ago.
            iter(getattr(loader, "base_dataloader", loader))
        self.rewind(loader)
        rest = in_shares(read(skip_first_batches(loader, skipped) if skipped else loader), loader)
        deque(islice(rest, self.fetch_start - skipped), maxlen=0)
        set_random_state(self.fetch_random or self.epoch_random)
        last = list(islice(rest, self.batches - self.fetch_start))
        if self.ahead_random is not None:
            set_random_state(self.ahead_random)
            rest = chain(list(islice(rest, count)), rest)
        set_random_state(now)
        return last, rest


class EpochReader:
    """Fetches batches, and keeps `position` up to date. Of a stream, every process must fetch equally often."""

    def __init__(self, batches: Iterator[Any], position: DataPosition, topology: Topology, loader: Any) -> None:
        """The `batches` come `in_shares`."""
        self._batches, self._position, self._topology, self._loader = batches, position, topology, loader
        self._pacing: Pacing | None = None

    def fetch(self, count: int) -> Iterator[Any]:
        """Of a stream, up to `count` shares. Otherwise as many batches as the caller takes, each read only then."""
        position = self._position
        if not comes_in_shares(self._loader):
            position.ahead_random = None
            return self._counted(get_random_state())
        random_before = position.ahead_random or get_random_state()
        pacing = self._pacing = self._pacing or Pacing(self._batches, count, self._topology, share_of(self._loader))
        shares = [] if position.ended else pacing.take()[:count]
        position.ended |= pacing.ended
        position.ahead_random = None if position.ended else get_random_state()
        if not position.ended:
            pacing.read_ahead()
        if shares:
            position.fetch_start, position.fetch_random = position.batches, random_before
            position.batches += len(shares)
        return iter(shares)

    def _counted(self, random_before: RandomState) -> Iterator[Any]:
        position, start = self._position, self._position.batches
        for batch in self._batches:
            position.fetch_start, position.fetch_random = start, random_before
            position.batches += 1
            yield batch


def comes_in_shares(loader: Any) -> bool:
    """Whether the processes learn only by reading how many rows each has."""
    return share_of(loader) is not None or length_hint(loader, -1) < 0


def in_shares(batches: Iterator[Any], loader: Any) -> Iterator[Any]:
    """The `batches` of a pass over `loader`, as `Share`s if it `comes_in_shares`."""
    return endless(batches, share_of(loader)) if comes_in_shares(loader) else batches


def shuffler_of(loader: Any) -> torch.Generator | None:
    """The generator with which Accelerate gives all processes the same order, or else the one that a sampler keeps."""
    generators = getattr(loader, "synchronized_generator", None), *(each.generator for each in random_samplers(loader))
    found = next((each for each in generators if each is not None), None)
    return found if isinstance(found, torch.Generator) else None


def give_shuffler(loader: Any) -> None:
    """Accelerate does this too, but only for several processes. Its seedable sampler needs no state."""
    is_prepared = hasattr(loader, "synchronized_generator")
    sampler = loader.get_sampler() if is_prepared else next(random_samplers(loader), None)
    if is_prepared and loader.synchronized_generator is not None:
        return
    if sampler is not None and hasattr(sampler, "generator") and not hasattr(sampler, "initial_seed"):
        if sampler.generator is None:
            sampler.generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        if is_prepared:
            loader.synchronized_generator = sampler.generator


def random_samplers(loader: Any) -> Iterator[Any]:
    """Those that take a generator, from the outermost on. Accelerate's seedable one seeds its own in each epoch."""
    sampler = loader
    while sampler is not None:
        sampler = next((each for name in _NESTED if (each := getattr(sampler, name, None)) is not None), None)
        if hasattr(sampler, "generator") and not hasattr(sampler, "initial_seed"):
            yield sampler


def _workers_draw(loader: Any) -> bool:
    """Whether worker processes draw random numbers, to mask or augment. They must then make every batch again."""
    if not getattr(loader, "num_workers", 0):
        return False
    before = get_random_state()
    loader.collate_fn([loader.dataset[0]])
    return has_moved(before)
