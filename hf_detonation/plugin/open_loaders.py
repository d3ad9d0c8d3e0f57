"""The data loaders of a plain loop in an open run, prepared or not.

Nothing tells a loader that trains from one that evaluates, until the optimizer steps amid a pass over it. From then on
its rows are dealt among all members.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from .._upstream import accelerate_dealing
from ..distributed.channel import Channel
from ..distributed.waiting import WAITS
from ..elastic import open_run
from ..elastic.figures import FIGURES
from ..elastic.joining.script_state import ScriptState
from .data_position import DataPosition, give_shuffler
from .dealing.dealer import Dealer
from .dealing.meetings import TrainingData, deal_anew
from .dealing.resuming import resume
from .dealing.sources import rows_in, source_of
from .streams.unequal_batches import Draws, least_rows

Stock = Callable[[], Iterator[Any]]


class Followed:
    """The passes over one loader. `world` is that of the accelerator which has prepared it, if one has."""

    def __init__(
        self,
        world: Channel | None = None,
        note_batch: Callable[[int, int], None] | None = None,
        draws: Draws | None = None,
    ) -> None:
        self._world, self._note_batch, self._draws = world, note_batch, draws
        self.dealer: Dealer | None = None
        self.trains = False
        self.reading: Any = None
        """The loader, amid a pass."""
        self.draws = self.rows = 0
        """Since the last step."""
        self.has_grad = False
        """Whether the latest batch was drawn outside `no_grad`."""
        self.ranks: list[str] = []
        """The node of each process, when the latest batch was dealt."""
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
        """For a checkpoint, unless Accelerate gives the batches."""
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
        is_prepared, run = accelerate_dealing.is_prepared(loader), open_run.current()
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
            self.trains = run is None
        elif not self.trains and is_prepared and isinstance(loader.dataset, IterableDataset):
            # Accelerate's division of a stream could not be taken over amid a pass.
            self.dealer = Dealer(source := source_of(whole))
            resume(self.dealer, self._start, self._channel.size * source.width)
            deal_anew(self._channel, {0: self.dealer})
        elif not self.trains and is_prepared and run is not None and run.roster.tolerant:
            self._channel.take_stock()  # it may evaluate, and must then cover every row
            accelerate_dealing.deal(loader, *run.place)
        while self.dealer and self.dealer.ledger.epoch < self._epoch:
            self.dealer.next_epoch()
        self._note_ranks()

    @property
    def _channel(self) -> Channel:
        """The processes whose scripts stand where this one does."""
        run = open_run.current()
        if self._world is None:
            assert run is not None
            self._world = run.connect_world(run.timeout_seconds, "accelerate")
        return self._world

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
                    batch = self.dealer.draw()
                    if self._draws is not None:
                        self._draws.note(self.dealer.share)
                    self._keep_up(self.dealer)
                    self._note_ranks()
                    yield ready(batch, self.dealer.draws_left == 0, self.dealer.remainder)

    def _has_batch(self, dealer: Dealer) -> bool:
        """The passes of a late loop give nothing until they have reached the run's epoch."""
        if (run := open_run.current()) is not None and run.is_over and self.trains:
            return False
        if dealer.holder not in dealer.deal.hands:  # no step has ended since the dealer was made
            deal_anew(self._channel, {0: dealer})
        if not dealer.draws and run is not None and not run.roster.is_mixed:
            self._keep_up(dealer, is_due=True)
        return dealer.ledger.epoch <= self._epoch and dealer.draws_left != 0

    def _keep_up(self, dealer: Dealer, is_due: bool = False) -> None:
        """The optimizer calls the meetings. Where no step comes in time, the processes ask each other."""
        is_due |= not (self.trains and dealer.draws_per_step) or self.draws >= dealer.draws_ahead
        if is_due and dealer.draws_left is None and self._channel.anywhere(dealer.has_news):
            deal_anew(self._channel, {0: dealer})

    def _note_ranks(self) -> None:
        if (run := open_run.current()) is not None:
            self.ranks = run.roster.nodes_by_rank

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        number = 0
        while True:
            began = WAITS.busy_clock()
            with LOADERS.fetching():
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


class OpenLoaders(TrainingData):
    """All loaders of this process."""

    def __init__(self) -> None:
        super().__init__()
        self.followed: WeakKeyDictionary[Any, Followed] = WeakKeyDictionary()
        self.follows_unprepared = True
        """A Trainer sees to its loaders itself."""
        self._is_fetching = False

    def are_read(self) -> bool:
        return bool(self._being_read())

    def begin_step(self) -> int | None:
        """Gives this node's rows in the step."""
        reading = self._being_read()
        for each in reading:
            if not each.trains:
                self._add(each.start_training())
            assert each.dealer is not None
            each.dealer.draws_per_step = each.draws
            each.dealer.look_ahead()
            each.dealer.end_step()
        run = open_run.current()
        rows = sum(each.rows for each in reading) * run.node_size if reading and run else None
        for each in self.followed.values():
            each.draws = each.rows = 0
        return rows

    def places(self) -> dict[int, Any]:
        return {number: vars(dealer.position()) for number, dealer in self.dealers.items()}

    def iterate(self, loader: Any, stock: Stock) -> Iterator[Any]:
        """In place of every loader's own pass. One that feeds another, or a thread, is left alone."""
        if self._is_fetching or get_worker_info() is not None or current_thread() is not main_thread():
            return stock()
        if (
            self.follows_unprepared
            and not accelerate_dealing.is_prepared(loader)
            and accelerate_dealing.is_plain(loader)
        ):
            self.followed.setdefault(loader, Followed())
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

    def _being_read(self) -> list[Followed]:
        return [each for each in self.followed.values() if each.reading is not None and each.draws and each.has_grad]

    def _add(self, dealer: Dealer) -> None:
        """A script may make a new loader of the same rows for each epoch, and that takes the old one's place."""
        number = next((n for n, old in self.dealers.items() if old.key == dealer.key), len(self.dealers))
        for old in (each for each in self.followed.values() if each.dealer is self.dealers.get(number)):
            old.trains, old.dealer = False, None
        self.add(dealer.source.loader, dealer, number)


LOADERS = OpenLoaders()


def follow_prepared_loaders() -> None:
    accelerate_dealing.take_over_passes(DataLoaderShard, _iterate)


def follow_all_loaders() -> None:
    ScriptState.loaders = LOADERS
    accelerate_dealing.take_over_passes(DataLoader, _iterate)
    follow_prepared_loaders()


def _iterate(loader: Any, stock: Stock) -> Iterator[Any]:
    return LOADERS.iterate(loader, stock)
