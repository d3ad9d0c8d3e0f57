"""Which replica owns which record.

A replica has a seat, a small number that it keeps while it is in the run. When a replica goes, only its own records get
another owner, and one that comes takes only those that it is to own. The other records stay with their error memory.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np


def owners_of(records: int, seats: Sequence[int]) -> np.ndarray:
    """For each record, its owner's place in `seats`."""
    places = np.full(max(seats) + 1, -1)
    places[list(seats)] = range(len(seats))
    owners = places[_dealt(records, len(places))]
    if len(orphans := np.flatnonzero(owners < 0)):
        owners[orphans] = _lots(orphans, np.array(seats)).argmax(axis=1)
    return owners


@lru_cache(maxsize=16)
def _dealt(records: int, seats: int) -> np.ndarray:
    """If no seat is empty. Each takes an equal share from every one before it."""
    owners = np.zeros(records, np.uint16)
    for seat in range(1, seats):
        owners[np.argsort(owners, kind="stable")[seat // 2 :: seat + 1]] = seat
    return owners


def _lots(records: np.ndarray, seats: np.ndarray) -> np.ndarray:
    """A number that looks random, for each record and seat. The highest wins, whoever else draws."""
    lots = records.astype(np.uint64)[:, None] << np.uint64(16) | seats.astype(np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        lots *= np.uint64(factor)
        lots ^= lots >> np.uint64(29)
    return lots
