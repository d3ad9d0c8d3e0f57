"""Who reads which rows of an epoch. Nothing here reads data or talks to another process.

The data has parts, such as a stream's files, whose rows are numbered. Each process holds a hand of pieces of those
parts. It takes the rows of its hand in order, so one number says how far it has come.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, cycle, islice

ENDLESS = 1 << 62
"""Where a part stops until some process has read its end."""
Piece = tuple[int, int, int, int]
"""A part, a start, a stop, and a number n. From the start on, the piece has every n-th block of `width` rows."""
Ranges = list[tuple[int, int]]


@dataclass
class Deal:
    """The fields' names are part of the checkpoint format."""

    width: int
    """The rows of one batch."""
    rests: dict[int, Ranges]
    """By part, the rows that are neither taken nor in a hand."""
    lengths: dict[int, int] = field(default_factory=dict)
    """Of the parts whose end is known."""
    hands: dict[str, list[Piece]] = field(default_factory=dict)
    done: int = 0
    """The rows that were taken before these hands were dealt."""

    @classmethod
    def starting(cls, width: int, parts: int, length: int | None, first: int = 0) -> "Deal":
        """The `first` rows of each part count as taken. Only data of one part has a `length` from the start."""
        rests = {part: [(first, ENDLESS)] for part in range(parts)}
        return cls(width, rests, {} if length is None else {0: length}, done=first * parts)

    def rows(self, holder: str, first: int, lengths: Mapping[int, int]) -> Iterator[tuple[int, int]]:
        """The part and the number of each row of a hand, from its `first` on. `lengths` may grow meanwhile."""
        for piece in self.hands[holder]:
            for place in count(first):
                if (row := self.row(piece, place)) >= min(piece[2], lengths.get(piece[0], ENDLESS)):
                    break
                yield piece[0], row
            first = max(first - self._size(piece, lengths), 0)

    def row(self, piece: Piece, place: int) -> int:
        _, start, _, every = piece
        return start + place // self.width * every * self.width + place % self.width

    def sizes(self) -> list[int] | None:
        """The rows in each hand, once the end of every part is known."""
        if any(piece[0] not in self.lengths for hand in self.hands.values() for piece in hand):
            return None
        return [sum(self._size(piece, self.lengths) for piece in hand) for hand in self.hands.values()]

    def last_batch(self, holder: str, taken: int) -> tuple[list[tuple[int, int]], int]:
        """All that is left once each process has `taken` so many rows makes smaller batches, of one size.

        Gives this holder's rows, and that size. The last holders may have too few rows for it.
        """
        rows = [row for each in self.hands for row in self.rows(each, taken, self.lengths)]
        size = self._last_width(len(rows))
        return rows[list(self.hands).index(holder) * size :][:size], size

    def last_shares(self, taken: int) -> dict[str, list[tuple[int, int]]]:
        """As `last_batch`, by holder, where the batches may differ in size. Of several parts, each keeps to its own."""
        if len({piece[0] for hand in self.hands.values() for piece in hand}) > 1:
            return {holder: self.last_batch(holder, taken)[0] for holder in self.hands}
        rows = [row for each in self.hands for row in self.rows(each, taken, self.lengths)]
        return {holder: rows[place :: len(self.hands)] for place, holder in enumerate(self.hands)}

    def collect(self, taken: Mapping[str, int]) -> dict[str, list[int]]:
        """Take back what is left of the hands. Gives, for each holder, the parts that it has begun to read."""
        sharers: dict[tuple[int, int], list[tuple[Piece, int]]] = defaultdict(list)
        begun: dict[str, list[int]] = defaultdict(list)
        for holder, hand in self.hands.items():
            left = taken[holder]
            for piece in hand:
                used = min(left, self._size(piece, self.lengths))
                left, self.done = left - used, self.done + used
                sharers[piece[0], piece[2]].append((piece, used))
                if piece[0] not in begun[holder] and all(part in self.lengths for part in begun[holder]):
                    begun[holder].append(piece[0])
        for (part, stop), pieces in sharers.items():
            top = min(max(self.row(*each) for each in pieces), stop, self.lengths.get(part, ENDLESS))
            holes = [hole for piece, used in pieces for hole in self._blocks(piece, used, top)]
            self.rests[part] = [*self.rests.get(part, ()), *holes, (top, stop)]
        self.hands = {}
        return begun

    def deal(self, holders: Sequence[str], begun: Mapping[str, Sequence[int]]) -> None:
        """Give out all rests. A process keeps the parts that it has `begun`, since another would read them anew."""
        rests = {part: _joined(own, self.lengths.get(part, ENDLESS)) for part, own in sorted(self.rests.items())}
        rests, self.rests = {part: own for part, own in rests.items() if own}, {}
        if not holders:
            self.rests = rests
            return
        parts = {holder: [part for part in begun.get(holder, ()) if part in rests] for holder in holders}
        self.hands = {holder: [] for holder in holders}
        if len(rests) > 1 and rests.keys() <= self.lengths.keys():
            self._cut_evenly(rests, [part for own in parts.values() for part in own])
            return
        self._give_parts(rests, parts)
        for holder, own in parts.items():
            for part in own:
                sharers = [each for each in holders if part in parts[each]]
                turn = sharers.index(holder)
                for start, stop in rests[part]:
                    self.hands[holder].append((part, start + turn * self.width, stop, len(sharers)))
                    turn = (turn + (start - stop) // self.width) % len(sharers)

    def _give_parts(self, rests: Mapping[int, Ranges], parts: dict[str, list[int]]) -> None:
        """Processes share a part only if there are too few, since each of them must then read all its rows."""
        lasting = [part for part in rests if part not in self.lengths] or list(rests)
        held = {part for own in parts.values() for part in own}
        free = sorted(rests.keys() - held, key=lambda part: (part not in lasting, rests[part][0][0] > 0, part))
        for own in (own for own in parts.values() if lasting and set(own).isdisjoint(lasting)):
            if free and free[0] in lasting:
                own.append(free.pop(0))
            else:
                own.append(min(lasting, key=lambda part: sum(part in theirs for theirs in parts.values())))
        for own, part in zip(cycle(parts.values()), free):
            own.append(part)

    def _cut_evenly(self, rests: Mapping[int, Ranges], order: Sequence[int]) -> None:
        """The last rows of an epoch. Each hand gets its rows of the `last_batch`."""
        rows = [(p, row) for p in dict.fromkeys([*order, *rests]) for each in rests[p] for row in range(*each)]
        draws, over = divmod(len(rows), self.width * len(self.hands))
        left, each = iter(rows), self._last_width(over)
        for place, hand in enumerate(self.hands.values()):
            own = islice(left, draws * self.width + min(max(over - place * each, 0), each))
            hand += [(part, row, row + 1, 1) for part, row in own]

    def _last_width(self, rows: int) -> int:
        """BatchNorm cannot take a single row."""
        return min(max(-(-rows // len(self.hands)), min(rows, 2)), self.width)

    def _size(self, piece: Piece, lengths: Mapping[int, int]) -> int:
        part, start, stop, every = piece
        blocks, over = divmod(max(min(stop, lengths.get(part, ENDLESS)) - start, 0), every * self.width)
        return blocks * self.width + min(over, self.width)

    def _blocks(self, piece: Piece, place: int, top: int) -> Iterator[tuple[int, int]]:
        """The rows of a piece from a place on, below `top`."""
        while (row := self.row(piece, place)) < top:
            rows = self.width - place % self.width
            yield row, min(row + rows, top)
            place += rows


def _joined(ranges: Ranges, length: int) -> Ranges:
    joined: Ranges = []
    for start, stop in sorted((start, min(stop, length)) for start, stop in ranges):
        if start < stop:
            joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
    return joined
