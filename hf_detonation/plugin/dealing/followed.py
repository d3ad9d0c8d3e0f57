"""Takes over a plain loop's passes over a data loader, so that a dealer can give the batches.

An open run does so for every loader. A launcher's run does only for those that it restores from such a run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import IterableDataset, get_worker_info

from ..._upstream import accelerate_dealing
from ...distributed.channel import Channel
from ...distributed.waiting import WAITS
from ...elastic.figures import FIGURES
from ..data_position import DataPosition, give_shuffler
from ..streams.unequal_batches import Draws, least_rows
from .dealer import Dealer
from .meetings import deal_anew
from .resuming import resume
from .sources import rows_in, source_of

Stock = Callable[[], Iterator[Any]]


class Followed:
    """Follows the passes over one loader. `world` holds the processes among which its rows are dealt."""

    _trains_once_restored = True
    """Whether a checkpoint's position shows that the loader trains. Under a launcher nothing else would."""

    def __init__(
        self,
        world: Channel | None,
        note_batch: Callable[[int, int], None] | None = None,
        draws: Draws | None = None,
    ) -> None:
        self._world, self._note_batch, self._draws = world, note_batch, draws
        self.dealer: Dealer | None = None
        self.trains = False
        self.reading: Any = None
        """The loader, while a pass over it goes on."""
        self.draws = self.rows = 0
        """The batches and the rows that it has given since the last step."""
        self.has_grad = False
        """Whether the latest batch was drawn outside `no_grad`."""
        self._epoch, self._start = 0, DataPosition()
        """The passes that the script has made, and where the latest stands, as long as no dealer gives its batches."""
        self._given = 0
        self._restored: tuple[DataPosition, int] | None = None

    def iterate(self, loader: Any, stock: Stock, skipped: int = 0) -> Iterator[Any]:
        """`loader` may be one that `skip_first_batches` has made, and `stock` starts its own pass."""
        self._begin_pass(loader, skipped)
        self.reading = loader
        is_finished = False
        try:
            yield from self._counted(self._batches(loader, stock))
            is_finished = True
        finally:
            self._epoch += is_finished or (self.dealer is not None and self.dealer.draws_left == 0)
            if accelerate_dealing.is_prepared(loader) and self.dealer:
                loader.iteration = self._epoch
            self.reading, self.dealer = None, self.dealer if self.trains else None

    def restore(self, position: DataPosition, processes: int) -> None:
        """The next pass goes on from a checkpoint of so many processes."""
        self._restored = position, processes

    def position(self) -> DataPosition | None:
        """Give the position for a checkpoint, unless Accelerate gives the batches."""
        if self._restored is not None:
            return self._restored[0]
        return self.dealer.position() if self.dealer and self.trains else None

    def start_training(self) -> Dealer:
        """The batches that this pass has given count as taken."""
        if self.dealer is None:
            self.dealer = Dealer(source := source_of(self.reading, has_begun=True))
            rows = self._start.batches * source.width * accelerate_dealing.divisors(self.reading)
            self.dealer.begin_amid(self._start, source.layout._replace(parts=1), rows)
        self.trains = self.dealer.is_new = True
        return self.dealer

    def _begin_pass(self, loader: Any, skipped: int) -> None:
        is_prepared = accelerate_dealing.is_prepared(loader)
        whole = getattr(loader, "detonation_prepared", loader)
        if not self.trains:
            self.dealer = None
            self._epoch = loader.iteration if is_prepared else getattr(loader.sampler, "epoch", self._epoch)
            give_shuffler(whole)
            self._start = DataPosition.starting(self._epoch, whole)
            self._start.batches = skipped
        if self._restored is not None:
            (position, processes), self._restored = self._restored, None
            self.dealer = Dealer(source := source_of(whole))
            resume(self.dealer, position, processes * source.width)
            deal_anew(self._channel, {0: self.dealer})
            # A script may enter its finished epoch once more.
            self._epoch = position.epoch + (self.dealer.draws_left == 0 and not skipped)
            self.trains = self._trains_once_restored
        elif not self.trains and is_prepared and isinstance(loader.dataset, IterableDataset):
            # Accelerate's division of a stream could not be taken over amid a pass.
            self.dealer = Dealer(source := source_of(whole))
            resume(self.dealer, self._start, self._channel.size * source.width)
            deal_anew(self._channel, {0: self.dealer})
        elif not self.trains and is_prepared:
            self._divide_anew(loader)
        while self.dealer and self.dealer.ledger.epoch < self._epoch:
            self.dealer.next_epoch()

    @property
    def _channel(self) -> Channel:
        assert self._world is not None
        return self._world

    def _divide_anew(self, loader: Any) -> None:
        """Divide a loader that may evaluate among the present processes. A launcher's are those that it knows."""

    def _meet_before_epoch(self, dealer: Dealer) -> None:
        """Have the processes ask each other for news, where no step's meeting lies ahead of the first batch."""

    def _draw(self, dealer: Dealer) -> Any:
        batch = dealer.draw()
        if self._draws is not None:
            self._draws.note(dealer.share)
        self._keep_up(dealer)
        return batch

    def _batches(self, loader: Any, stock: Stock) -> Iterator[Any]:
        if self._draws is not None:
            self._draws.begin_pass()
        if self.dealer is None:
            for batch in stock():
                self._start.batches += 1
                if self._draws is not None and not isinstance(loader.dataset, IterableDataset):
                    self._draws.note()
                yield batch
                if self.dealer is not None:
                    accelerate_dealing.end_pass(loader)
                    break
        if self.dealer is not None:
            self.dealer.least_rows = None if self._draws is None else least_rows(self._draws.loop.models())
            with accelerate_dealing.passing(loader) as ready:
                while self._has_batch(self.dealer):
                    batch = self._draw(self.dealer)
                    yield ready(batch, self.dealer.draws_left == 0, self.dealer.remainder)

    def _has_batch(self, dealer: Dealer) -> bool:
        """The passes of a late loop give nothing until they have reached the run's epoch."""
        if dealer.holder not in dealer.deal.hands:  # no step has ended since the dealer was made
            deal_anew(self._channel, {0: dealer})
        if not dealer.draws:
            self._meet_before_epoch(dealer)
        return dealer.ledger.epoch <= self._epoch and dealer.draws_left != 0

    def _keep_up(self, dealer: Dealer, is_due: bool = False) -> None:
        """The optimizer calls the meetings. Where no step comes in time, the processes ask each other."""
        is_due |= not (self.trains and dealer.draws_per_step) or self.draws >= dealer.draws_ahead
        if is_due and dealer.draws_left is None and self._channel.anywhere(dealer.has_news):
            deal_anew(self._channel, {0: dealer})

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        number = 0
        while True:
            began = WAITS.busy_clock()
            with PASSES.fetching():
                batch = next(batches, self)
            if batch is self:
                return
            FIGURES.note_data(WAITS.busy_clock() - began)
            FIGURES.note_batch(batch)
            number, self.draws, self.rows = number + 1, self.draws + 1, self.rows + rows_in(batch)
            self.has_grad = torch.is_grad_enabled()
            if self._note_batch is not None:
                self._given += 1
                self._note_batch(number, self._given)
            yield batch


class Passes:
    """Stands in for the `__iter__` of this process's loaders, and hands the followed ones to their `Followed`."""

    def __init__(self) -> None:
        self.followed: WeakKeyDictionary[Any, Followed] = WeakKeyDictionary()
        self.follow_unprepared: Callable[[], Followed] | None = None
        """Where this is set, it makes one for each plain loader that no accelerator has prepared."""
        self._is_fetching = False

    def iterate(self, loader: Any, stock: Stock) -> Iterator[Any]:
        """Start a pass. A loader that feeds another, or a thread, is left alone."""
        if self._is_fetching or get_worker_info() is not None or current_thread() is not main_thread():
            return stock()
        if (
            self.follow_unprepared
            and not accelerate_dealing.is_prepared(loader)
            and accelerate_dealing.is_plain(loader)
        ):
            self.followed.setdefault(loader, self.follow_unprepared())
        followed = self.followed.get(getattr(loader, "detonation_prepared", loader))
        return (
            stock() if followed is None else followed.iterate(loader, stock, getattr(loader, "detonation_skipped", 0))
        )

    @contextmanager
    def fetching(self) -> Iterator[None]:
        before, self._is_fetching = self._is_fetching, True
        try:
            yield
        finally:
            self._is_fetching = before


PASSES = Passes()


def follow_prepared_loaders() -> None:
    accelerate_dealing.take_over_passes(DataLoaderShard, PASSES.iterate)
