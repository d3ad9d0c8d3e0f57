"""The data loaders of a plain loop: their streams end together, and a checkpoint holds where they stand.

We read beneath Accelerate's own look-ahead of one batch, so that it still knows the last batch of an epoch.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any
from weakref import WeakValueDictionary

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch.utils.data import IterableDataset

from .._upstream import accelerate_dealing
from .._upstream.patching import replace_method
from ..checkpoint.random_state import get_random_state, set_random_state
from ..distributed.topology import Topology
from ..distributed.waiting import WAITS
from ..membership import open_run
from ..membership.figures import FIGURES
from .approach import Approach
from .data_position import DataPosition, EpochReader, shuffler_of
from .lockstep import Lockstep
from .streams import Stream


class Loaders:
    """Without `own_loop` a Trainer reads the loaders, and they are left as they are."""

    def __init__(self, accelerator: Any, topology: Topology, lockstep: Lockstep, own_loop: bool) -> None:
        self._accelerator, self._topology, self._own_loop = accelerator, topology, own_loop
        self._lockstep = lockstep
        self._trackers: WeakValueDictionary[int, _Tracker] = WeakValueDictionary()
        self._numbers = count(1)

    def prepare(self, original: Callable[..., Any], data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = original(data_loader, *args, **kwargs)
        if self._topology.link.whole_nodes:
            accelerate_dealing.remember_stream(loader, getattr(data_loader, "dataset", None))
        if self._topology.link.size > 1 and isinstance(loader, DataLoaderDispatcher):
            if self._topology.link.whole_nodes:
                raise ValueError("An open run does not support dispatch_batches=True; leave it out.")
            warnings.warn(
                "With dispatch_batches=True, rank 0 sends every batch across the link. Leave it out, and each node "
                "reads its own rows.",
                stacklevel=2,
            )
        if isinstance(loader, DataLoaderShard):
            _give_shuffler(loader)
        if self._own_loop and hasattr(loader, "base_dataloader") and _tracker_of(loader) is None:
            note_batch = partial(self._lockstep.note_batch, number := next(self._numbers))
            tracker = self._trackers[number] = _Tracker(loader, self._topology, note_batch)
            tracker.follow(loader, skipped=0)
        return loader

    def skip_first_batches(self, original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
        rest = original(dataloader, num_batches)
        if tracker := _tracker_of(dataloader):
            tracker.follow(rest, num_batches)
        return rest

    def note_step(self, *unused: Any) -> None:
        if tracker := _tracker_of(self._accelerator.gradient_state.active_dataloader):
            tracker.trains = True

    def places(self) -> dict[int, Any]:
        """Of the loaders that train, for a node that joins an open run."""
        return {n: vars(each.position) for n, each in self._trackers.items() if each.trains and each.position}

    def draw_near(self, places: dict[int, Any]) -> None:
        for number in places.keys() & self._trackers.keys():
            self._trackers[number].approach.draw_near(DataPosition(**places[number]))

    def pass_step(self) -> None:
        for tracker in (each for each in self._trackers.values() if each.trains):
            tracker.approach.pass_step()

    def go_to(self, places: dict[int, Any]) -> None:
        for number in places.keys() & self._trackers.keys():
            self._trackers[number].target = DataPosition(**places[number])

    def state_of(self, loader: Any) -> dict[str, Any]:
        """`skip_first_batches` makes a new loader, so the one that is being read is known by its data set."""
        reading = self._accelerator.gradient_state.active_dataloader
        reading = reading if reading is not None and reading.dataset is loader.dataset else None
        tracker = _tracker_of(loader)
        amid_epoch = tracker is not None and reading is not None and not reading.end_of_dataloader
        position = tracker and (tracker.position if amid_epoch else tracker.restored)
        return {
            "iteration": getattr(loader, "iteration", 0) if reading is None else reading.iteration + (not amid_epoch),
            "amid_epoch": position is not None,
            "shuffler": (position or DataPosition.starting(0, loader)).shuffler,
            "position": position and vars(position),
            "stateful": loader.state_dict() if getattr(loader, "use_stateful_dataloader", False) else None,
        }

    def restore(self, loader: Any, state: dict[str, Any]) -> None:
        loader.iteration = state["iteration"]
        if state["shuffler"] is not None and (shuffler := shuffler_of(loader)) is not None:
            shuffler.set_state(state["shuffler"])
        if state["stateful"] is not None:
            loader.load_state_dict(state["stateful"])
        if tracker := _tracker_of(loader):
            # A checkpoint may hold no more of the position than the epoch and its order.
            position = state.get("position") or vars(DataPosition.starting(loader.iteration, loader))
            tracker.restored = DataPosition(**position) if state["amid_epoch"] else None


class _Tracker:
    """Follows the passes over one prepared loader, and over what `skip_first_batches` makes of it."""

    def __init__(self, prepared: Any, topology: Topology, note_batch: Callable[[int, int], None]) -> None:
        self._prepared, self._topology, self._note_batch = prepared, topology, note_batch
        self._given = 0
        self.position: DataPosition | None = None
        """Of the latest pass."""
        self.restored: DataPosition | None = None
        """Where the next pass takes up."""
        self.trains, self.approach = False, Approach(prepared, 1, _beneath)
        self.target: DataPosition | None = None
        """Where the open run stands that this node has joined. The passes before that give nothing."""

    def follow(self, loader: Any, skipped: int) -> None:
        loader.detonation_tracker = self
        replace_method(loader.base_dataloader, "__iter__", partial(self._iterate, loader, skipped))

    def _iterate(self, loader: Any, skipped: int) -> Iterator[Any]:
        if not isinstance(loader, DataLoaderShard):
            return self._start_pass(loader, skipped)
        run = open_run.current()
        if run is None:
            return self._counted(self._start_pass(loader, skipped))
        if self.target is not None and self.target.epoch > loader.iteration:
            loader.iteration += 1  # Accelerate does not count an empty pass
            return iter(())
        if not self.trains and run.roster.tolerant:  # it may evaluate, and must then cover every row
            self._topology.world.take_stock()
            accelerate_dealing.deal(loader, *run.place)
        return self._counted(self._following(loader, run, self._start_pass(loader, skipped)))

    def _following(self, loader: Any, run: open_run.OpenRun, batches: Iterator[Any]) -> Iterator[Any]:
        while not (run.is_over and self.trains):
            if self.target is not None:
                if self.target.epoch > loader.iteration:
                    return
                self.position, self.target = self.target, None
                batches = self._read_on(self.approach.go_to(self.position), self.position)
            if not (batch := list(islice(batches, 1))):
                return
            yield batch[0]

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Accelerate gives a batch to the script once it has asked for the next."""
        began = WAITS.busy_clock()
        for number, batch in enumerate(batches, 1):
            FIGURES.note_data(WAITS.busy_clock() - began)
            yield batch
            FIGURES.note_batch(batch)
            began = WAITS.busy_clock()
            self._given += 1
            self._note_batch(number, self._given)

    def _start_pass(self, loader: Any, skipped: int) -> Iterator[Any]:
        restored, self.restored = self.restored, None
        self.position = DataPosition.starting(loader.iteration, loader)
        if isinstance(loader, DataLoaderShard) and not loader.use_stateful_dataloader:
            return self._read(loader, skipped, restored)
        # These keep their own place, which reading ahead would spoil.
        before, batches = get_random_state(), _beneath(loader)
        if restored is not None:
            set_random_state(before)  # the saved run drew that seed long ago
        if isinstance(loader, DataLoaderShard) and isinstance(loader.dataset, IterableDataset):
            return (batch for (batch,) in iter(Stream(batches, 1, self._topology).take, []))
        return batches

    def _read(self, loader: Any, skipped: int, restored: DataPosition | None) -> Iterator[Any]:
        assert self.position is not None
        start = self.position
        ready: list[Any] = []
        if restored is None:
            start.move_to(skipped - loader.skip_batches)  # Accelerate reads and drops a stream's first batches
            position, rest = start, _beneath(loader)
        else:
            position = self.position = replace(restored, epoch=loader.iteration)
            if (position.fetch_start, position.batches) != (skipped, skipped + 1):  # the script goes on elsewhere
                position.move_to(skipped)
                position.ahead_random = None
            ready, rest = position.replay(self._prepared, 1, _beneath)
            ready = [None] * loader.skip_batches + ready
        yield from ready
        yield from self._read_on(rest, position)
        if skipped and position.batches <= skipped:  # a saved run never entered its finished epoch a second time
            start.rewind(loader)

    def _read_on(self, rest: Iterator[Any], position: DataPosition) -> Iterator[Any]:
        rest = self.approach.watch(rest, position)
        reader = EpochReader(rest, position, self._topology, isinstance(self._prepared.dataset, IterableDataset))
        while batch := list(islice(reader.fetch(1), 1)):
            yield batch[0]


def _tracker_of(loader: Any) -> _Tracker | None:
    return getattr(loader, "detonation_tracker", None)


def _beneath(loader: Any) -> Iterator[Any]:
    """`iter` passes by the `__iter__` that we gave the object, which only Accelerate calls by name."""
    return iter(loader.base_dataloader)


def _give_shuffler(loader: Any) -> None:
    """Accelerate does this too, but only for several processes. Its seedable sampler needs no state."""
    sampler = loader.get_sampler()
    if loader.synchronized_generator is None and hasattr(sampler, "generator") and not hasattr(sampler, "initial_seed"):
        sampler.generator = sampler.generator or torch.Generator().manual_seed(_draw_seed())
        loader.synchronized_generator = sampler.generator


def _draw_seed() -> int:
    return int(torch.empty((), dtype=torch.int64).random_())
