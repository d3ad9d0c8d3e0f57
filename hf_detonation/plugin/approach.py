"""Takes the training loader of a node that joins an open run to where the members' loaders stand."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from .._upstream import accelerate_dealing
from ..membership import open_run
from .data_position import DataPosition


class Approach:
    """A stream must be read up to that place. The node does so while it follows the run, and so holds up nobody.

    A step takes `count` batches, from the iterator that `read` makes of a loader.
    """

    def __init__(self, loader: Any, count: int, read: Callable[[Any], Iterator[Any]] = iter) -> None:
        self._loader, self._count, self._read = loader, count, read
        self._is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        self._rest: Iterator[Any] = iter(())
        self._position: DataPosition | None = None
        self._slot: int | None = None
        self._given = self._passed = 0
        """The batches that `_rest` has given, and those of the steps that were replayed."""

    def watch(self, rest: Iterator[Any], position: DataPosition) -> Iterator[Any]:
        """The batches after `position`, which their reader then keeps up to date."""
        if not self._is_stream or (run := open_run.current()) is None:
            return rest

        def counted() -> Iterator[Any]:
            for batch in rest:
                self._given += 1
                yield batch

        if rest is not self._rest:
            self._rest, self._given = counted(), position.batches
        self._position, self._passed = position, 0
        if self._slot is None and not self._is_spare():  # as Accelerate has dealt it
            self._slot = run.slots[run.process]
        return self._rest

    def draw_near(self, position: DataPosition) -> None:
        if self._is_stream:
            self.go_to(position)

    def pass_step(self) -> None:
        if self._position is not None and not self._is_spare():
            self._skip_to(self._position.batches + self._passed)  # it may have read for the first already
            self._passed += self._count

    def go_to(self, position: DataPosition) -> Iterator[Any]:
        """The batches after the members' `position`, which this may change."""
        run, before = open_run.current(), self._position
        assert run is not None
        slot = run.slots[run.process]
        if before is not None and (before.epoch, self._slot) == (position.epoch, slot):
            position.move_to(before.batches if self._is_spare() else position.batches)
            self._skip_to(position.batches)
            return self.watch(self._rest, position)
        self._slot = slot
        accelerate_dealing.deal_slot(self._loader, slot, run.seat.founding)
        if self._is_stream and self._is_spare():
            warnings.warn(
                f"The stream was divided among the {run.seat.founding} process(es) that began the run, and all their "
                "places are taken. This process reads one of those parts too, with its files in another order, so rows "
                "may be trained twice. To avoid that, begin the run with a --start_nodes that counts all nodes.",
                stacklevel=1,
            )
            position.move_to(min(position.batches, 1))
        return self.watch(position.replay(self._loader, self._count, self._read)[1], position)

    def _is_spare(self) -> bool:
        run = open_run.current()
        return run is not None and run.slots[run.process] >= run.seat.founding

    def _skip_to(self, batches: int) -> None:
        deque(islice(self._rest, max(batches - self._given, 0)), maxlen=0)
