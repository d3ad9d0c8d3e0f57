"""Which replica owns which record.

A replica has a seat, a small number that it keeps while it is in the run. When a replica goes, only its own records get
another owner, and one that comes takes only those that it is to own. The other records stay with their error memory.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np


class Seats(NamedTuple):
    taken: tuple[int, ...]
    ever: int
    """How many the run has needed at its largest."""

    @classmethod
    def full(cls, replicas: int) -> "Seats":
        return cls(tuple(range(replicas)), replicas)


def owners_of(records: int, seats: Seats) -> np.ndarray:
    """For each record, its owner's place among the seats that are taken."""
    places = np.full(seats.ever, -1)
    places[list(seats.taken)] = range(len(seats.taken))
    owners = places[_dealt(records, len(places))]
    if len(orphans := np.flatnonzero(owners < 0)):
        owners[orphans] = _lots(orphans, np.array(seats.taken)).argmax(axis=1)
    return owners


@lru_cache(maxsize=16)
def _dealt(records: int, seats: int) -> np.ndarray:
    """If no seat is empty. Each takes from those before it, evenly spaced, what they hold beyond an equal share."""
    owners = np.zeros(records, np.uint16)
    for seat in range(1, seats):
        order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=seat)
        spare = counts - records // (seat + 1) - (np.arange(seat) < records % (seat + 1))
        own = owners[order]
        places = np.arange(records) - (counts.cumsum() - counts)[own] + seat * own.astype(np.int64)
        owners[order[places * spare[own] % counts[own] < spare[own]]] = seat
    return owners


def _lots(records: np.ndarray, seats: np.ndarray) -> np.ndarray:
    """A number that looks random, for each record and seat. The highest wins, whoever else draws."""
    lots = records.astype(np.uint64)[:, None] << np.uint64(16) | seats.astype(np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        lots *= np.uint64(factor)
        lots ^= lots >> np.uint64(29)
    return lots
