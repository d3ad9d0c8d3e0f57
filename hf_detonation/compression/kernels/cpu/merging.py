"""Adds up the replicas' records of one block, as `contract.py` defines."""

from typing import Any

import numpy as np

from ..contract import TOTALS, Merge
from .full_blocks import place_turned
from .lanes import MASK_BITS, Pointer, fetch, floats, ints, jit, shifted
from .record_positions import read_positions
from .records import all_finite, read_values
from .rows import clear, sum_of
from .tables import FADED, Array, scratch_row

_ALL, _SENDERS, _AGREEMENT = int(Merge.ALL), int(Merge.SENDERS), int(Merge.AGREEMENT)
_ONE = np.float32(1)
assert TOTALS == 2 * MASK_BITS


@jit
def _add_products(totals: Pointer, a: Pointer, b: Pointer, count: int) -> None:
    for first in range(0, count, TOTALS):
        own, other = shifted(a, first), shifted(b, first)
        for i in range(min(TOTALS, count - first)):
            totals[i] += own[i] * other[i]


@jit
def _total(totals: Pointer) -> Any:
    for i in range(MASK_BITS):
        totals[i] += totals[MASK_BITS + i]
    return sum_of(totals, MASK_BITS)


@jit
def add_up(
    sums: Pointer, records: tuple[int, int, int], piece: Any, merge: int, turned: bool, scratch: Array
) -> tuple[bool, Any]:
    """Gives whether all are well formed, and the block's factor. `sums` must come zeroed.

    `records` has the address of the first, their number, and the bytes from one to the next. Scratch rows 2 to 6 are
    used. That of the senders comes zeroed, and is left so.
    """
    (first, replicas, gap), keep, found = records, piece.keep, 0
    values, places = floats(scratch_row(scratch, 2)), ints(scratch_row(scratch, 3))
    before, touched = floats(scratch_row(scratch, 4)), ints(scratch_row(scratch, 4))  # no merge needs both
    senders = ints(scratch_row(scratch, 5))
    squares, overlap = floats(scratch_row(scratch, 6)), shifted(floats(scratch_row(scratch, 6)), TOTALS)
    counting, weighing = merge == _SENDERS and replicas > 1, merge == _AGREEMENT and replicas > 1
    clear(squares, 2 * TOTALS if weighing else 0)
    for replica in range(replicas):
        fetch(first + replica * gap + 2 * piece.record_bytes, piece.record_bytes)
        at = read_values(first + replica * gap, values, keep, piece.bits)
        if not (all_finite(values, keep) and read_positions(at, places, piece)):
            return False, _ONE
        if turned:
            place_turned(places, keep)
        if counting:
            for i in range(keep):
                if values[i] != 0:
                    place = touched[found] = places[i]
                    found += senders[place] == 0
                    senders[place] += 1
                    sums[place] += values[i]
            continue
        for i in range(keep):
            place = places[i]
            before[i] = old = sums[place]
            sums[place] = old + values[i]
        if weighing:
            _add_products(squares, values, values, keep)
            _add_products(overlap, values, before, keep)
    for i in range(found):
        place = touched[i]
        sums[place], senders[place] = sums[place] / np.float32(senders[place]), 0
    if not weighing:
        return True, _ONE / np.float32(replicas if merge == _ALL else 1)
    own = _total(squares)
    ratio = (own + np.float32(2) * _total(overlap)) / max(own, FADED)
    return True, _ONE / np.sqrt((ratio if ratio > _ONE else _ONE) * np.float32(replicas))
