"""Moves the largest coefficients of a block into its record."""

from typing import Any

import numpy as np

from .lanes import MASK_BITS, Pointer, floats, ints, jit
from .record_positions import write_positions
from .records import largest_of, write_values
from .rows import clear
from .selection import Listed, fetch_part, pad, select
from .tables import FADED, Array, scratch_row

_FADED = int(FADED.view(np.int32))


@jit
def send_largest(
    block: Pointer, piece: Any, at: int, decay: float, subtract: float, scratch: Array, listed: Listed, following: int
) -> int:
    """Write the record to the address `at`. `listed`, `following` and the result are as for `select`.

    Scratch rows 0 to 3 are used, and row 2 holds the listed places.
    """
    values, places, chosen = floats(scratch_row(scratch, 0)), scratch_row(scratch, 2), scratch_row(scratch, 3)
    padded, entries, keep, positions = block, piece.height * piece.width, piece.keep, ints(chosen)
    if entries % MASK_BITS:
        padded = floats(scratch_row(scratch, 1))
        for i in range(entries):
            padded[i] = block[i]
        pad(padded, entries)
    floor = select(padded, entries, keep, listed, positions, values, ints(places), following)

    fetch_part(following, entries, 3)
    for i in range(keep):
        values[i] = block[positions[i]]
    fetch_part(following, entries, 4)
    largest = largest_of(values, keep)
    at = write_values(at, values, keep, piece.bits, ints(places))
    fetch_part(following, entries, 5)
    write_positions(at, chosen, piece, places)
    fetch_part(following, entries, 6)
    for i in range(keep):
        block[positions[i]] -= subtract * values[i]
    fetch_part(following, entries, 7)
    if 0 < largest < _FADED and decay < 1:
        clear(block, entries)
    return floor
