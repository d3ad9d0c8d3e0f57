"""Gives this process its batches of one loader, and keeps the account of who has taken which rows."""

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, cycle, islice
from typing import Any

import torch
from torch import Tensor

from ..data_position import DataPosition
from ..streams.unequal_batches import USUAL, Share
from .deal import Deal
from .sources import Indexed, Layout, Streamed

_MOST_DRAWS_AHEAD = 129


@dataclass
class Ledger:
    """What all processes agree on. The fields' names are part of the checkpoint format."""

    epoch: int
    seed: int
    shuffler: Tensor | None
    layout: Layout
    usual_layout: Layout
    """That of later epochs. The present one may have been begun under a launcher."""
    deals: dict[str, Deal] = field(default_factory=dict)
    """By the key of their source. There are several if the script gives each process of a node other rows."""
    holders: dict[str, str] = field(default_factory=dict)
    """The key of each process's source, the eldest first."""

    def plain(self) -> dict[str, Any]:
        deals = {key: vars(deal) for key, deal in self.deals.items()}
        return copy.deepcopy(vars(self) | {"deals": deals})

    @classmethod
    def of(cls, plain: Mapping[str, Any]) -> "Ledger":
        deals = {key: Deal(**copy.deepcopy(deal)) for key, deal in plain["deals"].items()}
        layouts = {name: Layout(*plain[name]) for name in ("layout", "usual_layout")}
        return cls(**{**plain, **layouts, "deals": deals})


class Dealer:
    """A process takes its batches without waiting for any other. Only to deal anew must they meet."""

    def __init__(self, source: Indexed | Streamed, epoch: int = 0, draws_per_step: int = 0) -> None:
        self.source, self.key = source, source.identity[0]
        self.holder, self.draws_per_step = "", draws_per_step
        """This process's name in the ledger, and how many batches a step takes."""
        self.draws = self.taken = 0
        """The batches that it has had in this epoch, and the rows that it has taken of its hand."""
        self.is_new = True
        """Whether the hands must be dealt anew at the next meeting, even among the same processes."""
        self.has_results = False
        """Whether a Trainer that resumes amid the repeats of a batch still holds what it made of that batch."""
        self.least_rows: int | None = None
        """Once this is set, a stream's last batches are not filled up, and whoever runs them must heed `share`."""
        self.share = USUAL
        """Of the latest batch."""
        self._lengths: dict[int, int] = {}
        self._taken_by_step: deque[int] = deque([0], maxlen=8)
        self._loading: Iterator[Any] | None = None
        self._last: list[Any] = []
        self._repeated: list[Any] = []
        """The latest batch, if it is to be given again."""
        self._next_shuffler: Tensor | None = None
        shuffler = None if source.shuffler is None else source.shuffler.get_state()
        self.ledger = Ledger(epoch, torch.initial_seed(), shuffler, source.layout, source.layout)
        self._enter_epoch()
        self.ledger.deals[self.key] = self._fresh_deal()

    @property
    def deal(self) -> Deal:
        return self.ledger.deals[self.key]

    @property
    def has_news(self) -> bool:
        """Whether this process has seen the end of a part, and the others do not know of it."""
        return not self._lengths.keys() <= self.deal.lengths.keys()

    @property
    def draws_left(self) -> int | None:
        """In this epoch, once its end is known. It is the same on every process."""
        whole = min if self.source.drop_last else max
        rounded = math.floor if self.source.drop_last else math.ceil
        ends = [rounded(whole(own) / deal.width) for deal in self.ledger.deals.values() if (own := deal.sizes())]
        if not ends:
            return None
        times = self.source.repeats.times
        return max(min(ends) - self.taken // self.deal.width, 0) * times + -self.draws % times

    @property
    def remainder(self) -> int:
        """The rows of all processes' last batches that do not merely fill them up, or 0 if that is all of them."""
        is_filled = not (self.source.drop_last or self.share.is_unequal)
        return sum(self.deal.sizes() or ()) % (self.deal.width * len(self.deal.hands)) * is_filled

    def position(self) -> DataPosition:
        """Between two steps all processes have taken equally many rows, so this needs no word from the others."""
        ledger = self.ledger.plain() | {"taken": self.taken}
        return DataPosition(self.ledger.epoch, self.draws, deal=ledger)

    def draw(self) -> Any:
        """The next batch. Every process gets one as long as `draws_left` is not 0."""
        if not self.draws % self.source.repeats.times:
            self._repeated = [self._next_batch()]
            self.taken += self.deal.width
            self.look_ahead()
        self.draws += 1
        return self._repeated[0] if self.draws % self.source.repeats.times else self._repeated.pop()

    def look_ahead(self) -> None:
        """The others hear of a part's end a step late, and must know of it before its last batch is drawn."""
        if isinstance(self.source, Streamed) and self.holder in self.deal.hands:
            places = self.deal.rows(self.holder, self.taken, self._lengths)
            rows = self.source.read(places, self._lengths, self._behind)
            deque(islice(rows, self.draws_ahead * self.deal.width), maxlen=0)

    @property
    def draws_ahead(self) -> int:
        return min(2 * self.draws_per_step + 1, _MOST_DRAWS_AHEAD)

    def end_step(self) -> None:
        self._taken_by_step.append(self.taken)

    def next_epoch(self) -> None:
        """Every process deals it by itself, and all deal alike."""
        ledger = self.ledger
        ledger.epoch, ledger.shuffler = ledger.epoch + 1, self._next_shuffler
        ledger.layout = ledger.usual_layout
        self.draws, self._repeated = 0, []
        self._enter_epoch()
        ledger.deals = {key: self._fresh_deal() for key in ledger.deals}
        self._deal({})

    def begin_amid(self, position: DataPosition, layout: Layout, rows: int) -> None:
        """In an epoch that was read without a dealer, up to these `rows` of each part of that `layout`."""
        shuffler = self.ledger.shuffler if position.shuffler is None else position.shuffler
        self._adopt(replace(self.ledger, epoch=position.epoch, shuffler=shuffler, layout=layout))
        self.ledger.deals[self.key], self.draws = self._fresh_deal(rows), position.batches

    def move_to(self, position: DataPosition) -> None:
        """To where a checkpoint or the members stand. The processes must then meet."""
        assert position.deal is not None
        plain = dict(position.deal)
        taken = plain.pop("taken")
        ledger = Ledger.of(plain)
        if self.key not in ledger.deals:
            raise ValueError(
                "This process's training rows are none of those that the run has read. Give every node the same "
                "data. If the script divides it by torch.distributed's rank, also give every node the same "
                "--num_processes, or leave the dividing out."
            )
        self._adopt(ledger)
        self.draws, self.taken, self.holder, self.is_new = position.batches, taken, "", True
        self._taken_by_step, self._repeated = deque([taken], maxlen=8), []

    def draw_near(self, holder: str, others: Sequence[str]) -> None:
        """For a node that follows the run: read up to where this process would begin, if it were admitted now."""
        if isinstance(self.source, Streamed):
            deal = copy.deepcopy(self.deal)
            deal.deal([*deal.hands, *others], deal.collect(dict.fromkeys(deal.hands, self.taken)))
            lengths = dict(deal.lengths)
            next(self.source.read(deal.rows(holder, 0, lengths), lengths, self._behind), None)

    def report(self, holder: str, untaken: Mapping[str, int]) -> dict[str, Any]:
        """For a meeting. `untaken` are, by node, the last steps that a node which has gone did not begin."""
        history = self._taken_by_step
        gone = {node: history[max(len(history) - 1 - steps, 0)] for node, steps in untaken.items() if steps}
        own = {"holder": holder, "was": self.holder, "key": self.key, "new": self.is_new, "taken": self.taken}
        own["draws"] = self.draws
        own["needs one"] = bool(self.draws % self.source.repeats.times) and not (self._repeated or self.has_results)
        return own | {"gone": gone, "lengths": self._lengths, "ledger": self.ledger.plain()}

    def settle(self, holder: str, reports: Sequence[Mapping[str, Any]]) -> None:
        """Deal what is left among the processes that have reported. The eldest's account counts."""
        holders = {each["holder"]: each["key"] for each in reports}
        if list(holders) == list(self.ledger.holders) and not any(map(_is_news, reports)):
            epochs = {each["ledger"]["epoch"] for each in reports}
            if len(epochs) == 1 and len({each["taken"] for each in reports}) == 1:
                return
        eldest, ledger = reports[0], Ledger.of(reports[0]["ledger"])
        taken = {each: eldest["gone"].get(node_of(each), eldest["taken"]) for each in ledger.holders}
        self.draws = eldest["draws"] if self.ledger.epoch != ledger.epoch else self.draws
        for each in reports:
            theirs = Ledger.of(each["ledger"])
            deal = ledger.deals.setdefault(each["key"], theirs.deals[each["key"]])
            if theirs.epoch == ledger.epoch and theirs.layout == ledger.layout:
                deal.lengths |= each["lengths"]
                taken[each["was"]] = each["taken"]
        self._adopt(ledger)
        begun = self._collect(taken, eldest["taken"])
        self.holder, ledger.holders, self.is_new = holder, holders, False
        for deal in ledger.deals.values():  # a checkpoint may be of a run with another batch size
            deal.width = self.source.width
        self._deal(begun)
        if self.draws % self.source.repeats.times:  # amid the repeats of a batch, a newcomer takes one at once
            self._repeated, self.has_results = self._repeated or [self._next_batch()], False
            self._deal(self._collect({each["holder"]: each["needs one"] * self.deal.width for each in reports}, 0))

    @property
    def _rank(self) -> int:
        return list(self.ledger.holders).index(self.holder)

    @property
    def _behind(self) -> int:
        sharers = max(len(self.deal.hands) - self.ledger.layout.parts, 0)
        return (self.draws_per_step + 1) * self.deal.width * (sharers + 2)

    def _adopt(self, ledger: Ledger) -> None:
        before, self.ledger = self.ledger, ledger
        shuffled_alike = ledger.shuffler is None or (
            before.shuffler is not None and torch.equal(before.shuffler, ledger.shuffler)
        )
        if (before.epoch, before.seed, before.layout) != (
            ledger.epoch,
            ledger.seed,
            ledger.layout,
        ) or not shuffled_alike:
            self._enter_epoch()

    def _enter_epoch(self) -> None:
        ledger, shuffler = self.ledger, self.source.shuffler
        if shuffler is not None and ledger.shuffler is not None:
            shuffler.set_state(ledger.shuffler)
        self.source.start(ledger.epoch, ledger.seed, ledger.layout)
        self._lengths, self._next_shuffler = {}, None if shuffler is None else shuffler.get_state()

    def _fresh_deal(self, first: int = 0) -> Deal:
        return Deal.starting(self.source.width, self.ledger.layout.parts, self.source.length, first)

    def _collect(self, taken: Mapping[str, int], usual: int) -> dict[str, list[int]]:
        begun: dict[str, list[int]] = {}
        for deal in self.ledger.deals.values():
            begun |= deal.collect({each: taken.get(each, usual) for each in deal.hands})
        return begun

    def _deal(self, begun: Mapping[str, Sequence[int]]) -> None:
        for key, deal in self.ledger.deals.items():
            deal.deal([holder for holder, own in self.ledger.holders.items() if own == key], begun)
        self.taken, self._loading, self._lengths = 0, None, dict(self.deal.lengths)
        self._taken_by_step = deque([0], maxlen=8)
        if isinstance(self.source, Streamed):
            self.source.keep({piece[0] for piece in self.deal.hands.get(self.holder, ())})
        self.look_ahead()

    def _next_batch(self) -> Any:
        if isinstance(self.source, Indexed):
            if self._loading is None:
                self._loading = self.source.load(self._plan(), (self.draws, self._rank))
            return next(self._loading)
        (places, size), self.share = self._batch_after(self.taken), USUAL
        if self.least_rows and self._is_last(self.taken) and len(self.ledger.deals) == 1:
            shares = self.deal.last_shares(self.taken)
            places = own = shares[self.holder]
            self.share = Share(None, len(own), tuple(map(len, shares.values())))
            size = max(len(own), min(self.least_rows, self.deal.width))
        rows = list(islice(self.source.read(places, self._lengths, self._behind), size))
        self._last = rows if len(rows) == self.deal.width else self._last
        if len(rows) < size:
            parts = range(self.source.layout.parts)
            spare = self._last or next(filter(None, map(self.source.first_of, parts)))
            rows += islice(cycle(spare), size - len(rows))
        return self.source.collate(rows)

    def _batch_after(self, taken: int) -> tuple[Iterable[tuple[int, int]], int]:
        """The places of the next rows, and how many of them make the batch."""
        deal = self.deal
        if self._is_last(taken):
            places, size = deal.last_batch(self.holder, taken)
            return places, size or deal.width
        return deal.rows(self.holder, taken, self._lengths), deal.width

    def _is_last(self, taken: int) -> bool:
        """Whether the rows that are then left make one smaller batch for each process."""
        may_be_short = self.source.repeats.times == 1 and not self.source.drop_last
        return may_be_short and (sizes := self.deal.sizes()) is not None and max(sizes) <= taken + self.deal.width

    def _plan(self) -> Iterator[list[int]]:
        """A batch with too few rows is filled up with the epoch's first ones, as Accelerate does it."""
        deal = self.deal
        spare = count(deal.lengths[0] + self._rank * deal.width)
        for taken in range(self.taken, max(deal.sizes() or [0]) + 2 * deal.width, deal.width):
            places, size = self._batch_after(taken)
            own = [row for _, row in islice(places, size)]
            yield [*own, *islice(spare, size - len(own))]


def node_of(holder: str) -> str:
    return holder.rpartition(" ")[0]


def _is_news(report: Mapping[str, Any]) -> bool:
    return report["new"] or not report["lengths"].keys() <= report["ledger"]["deals"][report["key"]]["lengths"].keys()
