"""The data loaders of a plain loop in an open run, prepared or not.

Nothing tells a loader that trains from one that evaluates, until the optimizer steps amid a pass over it. From then on
its rows are dealt among all members.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader

from ..._upstream import accelerate_dealing
from ...distributed.channel import Channel
from ...distributed.topology import Topology
from ...elastic.joining.script_state import ScriptState
from ...elastic.open_run import joined
from ..dealing.dealer import Dealer
from ..dealing.followed import PASSES, Followed, follow_prepared_loaders
from ..dealing.meetings import TrainingData
from ..loaders import Loaders
from ..lockstep import Lockstep
from ..streams.unequal_batches import Draws


class OpenLoaders(Loaders):
    """Has a dealer take over each prepared loader once it turns out to train."""

    def __init__(self, accelerator: Any, topology: Topology, lockstep: Lockstep, own_loop: bool) -> None:
        super().__init__(accelerator, topology, lockstep, own_loop)
        follow_all_loaders()
        PASSES.follow_unprepared = _unprepared if own_loop else None  # a Trainer sees to its loaders itself

    def _divide(self, loader: Any, new_stream: Any) -> None:
        if self._topology.link.size > 1 and isinstance(loader, DataLoaderDispatcher):
            raise ValueError("An open run does not support dispatch_batches=True; leave it out.")

    def _follow(self, loader: Any, note_batch: Callable[[int, int], None]) -> None:
        PASSES.followed[loader] = OpenFollowed(self._topology.world, note_batch, Draws(self._unequal))


class OpenFollowed(Followed):
    """Follows the passes over one loader while nodes come and go. One that is not prepared has no `world` at first."""

    _trains_once_restored = False
    ranks: list[str]
    """The node of each process, when the latest batch was dealt."""

    def _begin_pass(self, loader: Any, skipped: int) -> None:
        super()._begin_pass(loader, skipped)
        self.ranks = joined().roster.nodes_by_rank

    @property
    def _channel(self) -> Channel:
        """The processes whose scripts stand where this one does."""
        if self._world is None:
            self._world = joined().connect_world(joined().timeout_seconds, "accelerate")
        return self._world

    def _divide_anew(self, loader: Any) -> None:
        if joined().roster.tolerant:
            self._channel.take_stock()  # it may evaluate, and must then cover every row
            accelerate_dealing.deal(loader, *joined().place)

    def _has_batch(self, dealer: Dealer) -> bool:
        return not (joined().is_over and self.trains) and super()._has_batch(dealer)

    def _meet_before_epoch(self, dealer: Dealer) -> None:
        if not joined().roster.is_mixed:
            self._keep_up(dealer, is_due=True)

    def _draw(self, dealer: Dealer) -> Any:
        batch = super()._draw(dealer)
        self.ranks = joined().roster.nodes_by_rank
        return batch


def _unprepared() -> Followed:
    return OpenFollowed(None)


class LoopData(TrainingData):
    """Finds the loaders that a plain loop trains on, as its optimizer steps."""

    def are_read(self) -> bool:
        return bool(self._being_read())

    def begin_step(self) -> int | None:
        """Give this node's rows in the step."""
        reading = self._being_read()
        for each in reading:
            if not each.trains:
                self._add(each.start_training())
            assert each.dealer is not None
            each.dealer.draws_per_step = each.draws
            each.dealer.look_ahead()
            each.dealer.end_step()
        rows = sum(each.rows for each in reading) * joined().node_size if reading else None
        for each in PASSES.followed.values():
            each.draws = each.rows = 0
        return rows

    def places(self) -> dict[int, Any]:
        return {number: vars(dealer.position()) for number, dealer in self.dealers.items()}

    def _being_read(self) -> list[Followed]:
        return [each for each in PASSES.followed.values() if each.reading is not None and each.draws and each.has_grad]

    def _add(self, dealer: Dealer) -> None:
        """A script may make a new loader of the same rows for each epoch, and that takes the old one's place."""
        number = next((n for n, old in self.dealers.items() if old.key == dealer.key), len(self.dealers))
        for old in (each for each in PASSES.followed.values() if each.dealer is self.dealers.get(number)):
            old.trains, old.dealer = False, None
        self.add(dealer.source.loader, dealer, number)


@cache
def follow_all_loaders() -> None:
    """From now on, every pass over a loader of this process goes through `PASSES`."""
    ScriptState.loaders, PASSES.follow_unprepared = LoopData(), _unprepared
    accelerate_dealing.take_over_passes(DataLoader, PASSES.iterate)
    follow_prepared_loaders()
