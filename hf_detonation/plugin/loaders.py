"""The data loaders of a plain loop: their streams end together, and a checkpoint holds where they stand.

We read beneath Accelerate's own look-ahead of one batch, so that it still knows the last batch of an epoch.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch.utils.data import IterableDataset

from .._upstream import accelerate_dealing
from .._upstream.patching import replace_method
from ..checkpoint.random_state import get_random_state, set_random_state
from ..distributed.topology import Topology
from .data_position import DataPosition, EpochReader, comes_in_shares, give_shuffler, in_shares, shuffler_of
from .dealing.followed import PASSES, Followed, follow_prepared_loaders
from .lockstep import Lockstep
from .streams.pacing import Pacing
from .streams.shares import share_of, share_stream
from .streams.unequal_batches import Draws, Share, UnequalBatches


class Loaders(ABC):
    """Prepares, saves and restores an accelerator's loaders. Without `own_loop` a Trainer follows their passes."""

    def __init__(self, accelerator: Any, topology: Topology, lockstep: Lockstep, own_loop: bool) -> None:
        self._accelerator, self._topology, self._own_loop = accelerator, topology, own_loop
        self._lockstep, self._unequal = lockstep, UnequalBatches(accelerator)
        self._numbers = count(1)

    def prepare(self, original: Callable[..., Any], data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = original(data_loader, *args, **kwargs)
        stream = getattr(data_loader, "dataset", None)
        is_new_stream = isinstance(stream, IterableDataset) and loader is not data_loader
        accelerate_dealing.remember_stream(loader, stream)
        self._divide(loader, stream if is_new_stream else None)
        if isinstance(loader, DataLoaderShard):
            give_shuffler(loader)
        if self._own_loop and hasattr(loader, "base_dataloader") and not (_tracker_of(loader) or _followed(loader)):
            note_batch = partial(self._lockstep.note_batch, next(self._numbers))
            if is_new_stream:
                self._unequal.install()
            self._follow(loader, note_batch)
        return loader

    @abstractmethod
    def _divide(self, loader: Any, new_stream: Any) -> None:
        """Mend or refuse the way in which Accelerate divides a loader's rows among the processes."""

    @abstractmethod
    def _follow(self, loader: Any, note_batch: Callable[[int, int], None]) -> None:
        """Keep track of a plain loop's passes over the loader."""

    def skip_first_batches(self, original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
        rest = original(dataloader, num_batches)
        if _followed(dataloader):
            rest.detonation_prepared, rest.detonation_skipped = dataloader, num_batches
        elif tracker := _tracker_of(dataloader):
            tracker.follow(rest, num_batches)
        return rest

    def state_of(self, loader: Any) -> dict[str, Any]:
        """`skip_first_batches` makes a new loader, so the one that is being read is known by its data set."""
        reading = self._accelerator.gradient_state.active_dataloader
        reading = reading if reading is not None and reading.dataset is loader.dataset else None
        tracker = _tracker_of(loader)
        amid_epoch = tracker is not None and reading is not None and not reading.end_of_dataloader
        position = tracker and (tracker.position if amid_epoch else tracker.restored)
        if followed := _followed(loader):
            position = followed.position()
        return {
            "iteration": getattr(loader, "iteration", 0) if reading is None else reading.iteration + (not amid_epoch),
            "amid_epoch": position is not None,
            "shuffler": (position or DataPosition.starting(0, loader)).shuffler,
            "position": position and vars(position),
            "stream_seed": DataPosition.starting(0, loader).stream_seed,
            "processes": self._topology.world.size,
            "stateful": loader.state_dict() if getattr(loader, "use_stateful_dataloader", False) else None,
        }

    def restore(self, loader: Any, state: dict[str, Any]) -> None:
        loader.iteration = state["iteration"]
        if state["shuffler"] is not None and (shuffler := shuffler_of(loader)) is not None:
            shuffler.set_state(state["shuffler"])
        if state["stateful"] is not None:
            loader.load_state_dict(state["stateful"])
        # A checkpoint may hold no more of the position than the epoch and its order.
        position = DataPosition(**state.get("position") or vars(DataPosition.starting(loader.iteration, loader)))
        if not state.get("position"):
            position.stream_seed = state.get("stream_seed")
        position.resume_stream(loader)
        if (tracker := _tracker_of(loader)) and position.deal is not None and isinstance(loader, DataLoaderShard):
            # An open run has dealt these rows, and Accelerate could not go on from there.
            follow_prepared_loaders()
            PASSES.followed[loader] = Followed(self._topology.world, tracker.note_batch, Draws(self._unequal))
        if (followed := _followed(loader)) and state["amid_epoch"]:
            if position.deal is None:
                position.move_to(position.fetch_start)  # Accelerate had read one batch ahead
            followed.restore(position, state.get("processes", self._topology.world.size))
        elif tracker:
            tracker.restored = position if state["amid_epoch"] else None


class LaunchedLoaders(Loaders):
    """Under a launcher, each process keeps the share of the rows that it starts with."""

    def _divide(self, loader: Any, new_stream: Any) -> None:
        if new_stream is not None and isinstance(loader, DataLoaderShard) and self._topology.world.size > 1:
            share_stream(loader, new_stream, self._topology.world)
        if self._topology.link.size > 1 and isinstance(loader, DataLoaderDispatcher):
            warnings.warn(
                "With dispatch_batches=True, rank 0 sends every batch across the link. Leave it out, and each node "
                "reads its own rows.",
                stacklevel=3,
            )

    def _follow(self, loader: Any, note_batch: Callable[[int, int], None]) -> None:
        world, draws = self._topology.world, Draws(self._unequal)
        _Tracker(loader, self._topology, note_batch, draws).follow(loader, skipped=0)
        if (stream := share_of(loader)) is not None:
            stream.begin_training(world, loader, self._unequal.models)
            stream.after_draw = draws.note
            # A tracker compares only once it has set the generators for its pass.
            stream.before_pass = lambda each: None if _tracker_of(each) else stream.compare(world, each)


class _Tracker:
    """Follows the passes over one prepared loader, and over what `skip_first_batches` makes of it."""

    def __init__(self, prepared: Any, topology: Topology, note_batch: Callable[[int, int], None], draws: Draws) -> None:
        self._prepared, self._topology, self.note_batch, self._draws = prepared, topology, note_batch, draws
        self._stream = share_of(prepared)
        self._given = 0
        self.position: DataPosition | None = None
        """Where the latest pass stands."""
        self.restored: DataPosition | None = None
        """Where the next pass takes up."""

    def follow(self, loader: Any, skipped: int) -> None:
        loader.detonation_tracker = self
        replace_method(loader.base_dataloader, "__iter__", partial(self._iterate, loader, skipped))

    def _iterate(self, loader: Any, skipped: int) -> Iterator[Any]:
        if not isinstance(loader, DataLoaderShard):
            return self._start_pass(loader, skipped)
        return self._counted(self._start_pass(loader, skipped))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Accelerate gives a batch to the script once it has asked for the next."""
        self._draws.begin_pass()
        for number, batch in enumerate(batches, 1):
            yield batch.batch if self._stream is None and isinstance(batch, Share) else batch
            if self._stream is None:
                self._draws.note()
            self._given += 1
            self.note_batch(number, self._given)

    def _start_pass(self, loader: Any, skipped: int) -> Iterator[Any]:
        restored, self.restored = self.restored, None
        self.position = DataPosition.starting(loader.iteration, loader)
        if restored is None:  # a loop that does not call set_epoch makes its next pass under the same number
            self.position.resume_stream(loader)
        if isinstance(loader, DataLoaderShard) and not loader.use_stateful_dataloader:
            return self._read(loader, skipped, restored)
        # These keep their own place, which reading ahead would spoil.
        before, batches = get_random_state(), self._beneath(loader)
        if restored is not None:
            set_random_state(before)  # the saved run drew that seed long ago
        if isinstance(loader, DataLoaderShard) and comes_in_shares(loader):
            return self._paced(in_shares(batches, loader))
        return batches

    def _read(self, loader: Any, skipped: int, restored: DataPosition | None) -> Iterator[Any]:
        assert self.position is not None
        start = self.position
        ready: list[Any] = []
        if restored is None:
            start.move_to(skipped - loader.skip_batches)  # Accelerate reads and drops a stream's first batches
            position, rest = start, in_shares(self._beneath(loader), loader)
        else:
            position = self.position = replace(restored, epoch=loader.iteration)
            if (position.fetch_start, position.batches) != (skipped, skipped + 1):  # the script goes on elsewhere
                position.move_to(skipped)
                position.ahead_random = None
            ready, rest = position.replay(self._prepared, 1, self._beneath)
            ready = list(islice(self._paced(iter(ready)), len(ready))) if comes_in_shares(loader) else ready
            ready = [None] * loader.skip_batches + ready
        yield from ready
        yield from self._read_on(rest, position)
        if skipped and position.batches <= skipped:  # a saved run never entered its finished epoch a second time
            start.rewind(loader)

    def _read_on(self, rest: Iterator[Any], position: DataPosition) -> Iterator[Any]:
        reader = EpochReader(rest, position, self._topology, self._prepared)
        while batch := list(islice(reader.fetch(1), 1)):
            yield batch[0]

    def _paced(self, shares: Iterator[Share]) -> Iterator[Share]:
        return (share for (share,) in iter(Pacing(shares, 1, self._topology, self._stream).take, []))

    def _beneath(self, loader: Any) -> Iterator[Any]:
        """`iter` passes by the `__iter__` that we gave the object, which only Accelerate calls by name."""
        if self._stream is not None:
            self._stream.compare(self._topology.world, loader)
        return iter(loader.base_dataloader)


def _followed(loader: Any) -> Followed | None:
    return PASSES.followed.get(loader)


def _tracker_of(loader: Any) -> _Tracker | None:
    return getattr(loader, "detonation_tracker", None)
