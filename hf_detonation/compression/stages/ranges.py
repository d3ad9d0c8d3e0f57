"""Cuts a payload into the owners' parts, and joins their results into the merged payload.

A part and a result both hold the range's records, kind after kind; then an equal share of the notes; and then a
trailer as in `wire.py`. In a result, the trailer's second word is 1 if the parts' fingerprints differed.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import inspection, wire
from .kinds import Kind, Runs
from .owners import Seats, owners_of


class _Places(NamedTuple):
    """Of the records of one kind, sorted by owner."""

    nbytes: int
    in_payload: np.ndarray
    in_parts: np.ndarray
    """Among the parts of all owners, laid end to end."""


class Ranges:
    """Of one bucket. An owner is known by its place among the seats. With `only`, the other records have no owner."""

    def __init__(self, runs: Runs, notes_bytes: int, seats: Seats, only: np.ndarray | None = None) -> None:
        self.runs, self.notes_bytes, self.seats = runs, notes_bytes, seats
        self.kinds = list(dict.fromkeys(kind for _, kind in runs))
        self._kind_of = np.repeat([self.kinds.index(kind) for _, kind in runs], [n for n, _ in runs]).astype(np.int16)
        self.owners = owners_of(len(self._kind_of), seats).astype(np.int16)
        """Of each record."""
        if only is not None:
            self.owners[~only] = -1
        self._records = [np.flatnonzero((self._kind_of == k) & (self.owners >= 0)) for k in range(len(self.kinds))]
        self._records = [own[np.argsort(self.owners[own], kind="stable")] for own in self._records]
        counts = [np.bincount(self.owners[own], minlength=len(seats.taken)) for own in self._records]
        self._counts = np.array(counts, np.int64).reshape(len(self.kinds), len(seats.taken))
        self._notes = np.arange(len(seats.taken) + 1) * notes_bytes // len(seats.taken)
        self.part_sizes, self._sent = self._lay_out(self.kinds)
        self.result_sizes, self._merged = self._lay_out([kind.merged for kind in self.kinds])

    @staticmethod
    def of(runs: Runs, notes_bytes: int, seats: Seats) -> "Ranges":
        """Buckets that are alike share one, for as long as any of them keeps it."""
        if (found := _KEPT.get(key := (runs, notes_bytes, seats))) is None:
            found = _KEPT[key] = Ranges(*key)
        return found

    def bytes_sent_by(self, owner: int) -> int:
        return sum(self.part_sizes) - self.part_sizes[owner] + self.result_sizes[owner] * (len(self.seats.taken) - 1)

    def runs_of(self, owner: int) -> Runs:
        return tuple((int(n), kind) for n, kind in zip(self._counts[:, owner], self.kinds, strict=True) if n)

    def table_of(self, owner: int, merged: bool) -> np.ndarray:
        """For `inspection`."""
        return table_of(self.runs_of(owner), merged)

    def records_of(self, owner: int) -> np.ndarray:
        """Their numbers in the payload, in the order of a part."""
        return np.concatenate([np.empty(0, np.int64), *(own[self.owners[own] == owner] for own in self._records)])

    def notes_in(self, parts: np.ndarray, owner: int) -> np.ndarray:
        """Of one part or result, or of rows of them."""
        return parts[..., -wire.TRAILER_BYTES - np.diff(self._notes)[owner] : -wire.TRAILER_BYTES]

    def cut(self, records: np.ndarray, notes: np.ndarray, trailer: np.ndarray) -> np.ndarray:
        """All parts, end to end. Each gets the whole `trailer`."""
        parts = np.empty(sum(self.part_sizes), np.uint8)
        for nbytes, in_payload, in_parts in self._sent:
            _windows(parts, nbytes)[in_parts] = sliding_window_view(records, nbytes)[in_payload]
        for owner, part in enumerate(apart(parts, self.part_sizes)):
            self.notes_in(part, owner)[:] = notes[self._notes[owner] : self._notes[owner + 1]]
            part[-wire.TRAILER_BYTES :] = trailer
        return parts

    def join(self, results: Mapping[int, np.ndarray], records: np.ndarray, notes: np.ndarray) -> wire.Report:
        """Copies the `results`, by owner, into the merged payload. `notes` gain their bits."""
        sizes = enumerate(self.result_sizes)
        whole = np.concatenate([results[owner] if owner in results else np.zeros(n, np.uint8) for owner, n in sizes])
        for nbytes, in_payload, in_parts in self._merged:
            _windows(records, nbytes)[in_payload] = sliding_window_view(whole, nbytes)[in_parts]
        for owner, result in results.items():
            notes[self._notes[owner] : self._notes[owner + 1]] |= self.notes_in(result, owner)
        told = [np.frombuffer(each[-wire.TRAILER_BYTES :].tobytes(), np.float32, 2) for each in results.values()]
        dropped, drifted = np.max([np.zeros(2, np.float32), *told], axis=0)
        return wire.Report(int(dropped), bool(drifted))

    def left_to(self, done: Collection[int]) -> "Ranges":
        """Deals the records of the other owners among those that are `done`."""
        seats = self.seats._replace(taken=tuple(self.seats.taken[owner] for owner in done))
        return Ranges(self.runs, self.notes_bytes, seats, (self.owners >= 0) & ~np.isin(self.owners, list(done)))

    def _lay_out(self, kinds: Sequence[Kind]) -> tuple[list[int], list[_Places]]:
        """The size of each owner's part, if the records were of these `kinds`."""
        nbytes = np.array([kind.record.nbytes for kind in kinds], np.int64)
        each = nbytes[self._kind_of]
        in_payload, filled = each.cumsum() - each, self._counts * nbytes[:, None]
        sizes = filled.sum(axis=0) + np.diff(self._notes) + wire.TRAILER_BYTES
        starts, places = sizes.cumsum() - sizes + filled.cumsum(axis=0) - filled, []
        for size, records, counts, own in zip(nbytes.tolist(), self._records, self._counts, starts, strict=True):
            if len(records):
                in_parts = np.repeat(own - size * (counts.cumsum() - counts), counts) + size * np.arange(len(records))
                places.append(_Places(size, in_payload[records], in_parts))
        return sizes.tolist(), places


_KEPT: WeakValueDictionary[tuple[Runs, int, Seats], Ranges] = WeakValueDictionary()


def table_of(runs: Runs, merged: bool) -> np.ndarray:
    kinds = ((count, kind.merged if merged else kind) for count, kind in runs)
    return inspection.table_of(inspection.run_of(count, kind.record, kind.entries) for count, kind in kinds)


def apart(whole: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return np.split(whole, np.cumsum(sizes)[:-1])


def _windows(array: np.ndarray, nbytes: int) -> np.ndarray:
    """A row for a record that starts at each byte."""
    return sliding_window_view(array, nbytes, writeable=True)
