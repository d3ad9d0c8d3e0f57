"""Reads records as `wire.py` lays them out, to tell before any is applied whether all of them could be."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np

from . import wire
from .buckets import Piece, Span

_INFINITE = 0x7F800000
_COLUMNS = 8


def runs_of(part: Any) -> list[list[int]]:
    """Its runs of equal records, each as the number of records, their bytes, the block's entries and a `Record`."""
    if isinstance(part, Piece):
        runs, entries = [(part.blocks, part.block.record)], part.block.height * part.block.width
    elif isinstance(part, Span):
        runs, entries = wire.group_records(part.keep, part.bits), 0
    else:  # only its own replicator can read it
        return [[1, part.nbytes, *[0] * (_COLUMNS - 2)]]
    return [run_of(records, own, entries) for records, own in runs]


def run_of(records: int, record: wire.Record, entries: int) -> list[int]:
    return [records, record.nbytes, entries, *vars(record).values()]


def table_of(runs: Iterable[Sequence[int]]) -> np.ndarray:
    return np.array(list(runs), np.int64).reshape(-1, _COLUMNS)


def largest_value(table: np.ndarray, message: np.ndarray) -> float:
    """Of all values or scales. Infinite if one is not finite, and NaN if a block's positions are not its own."""
    assert int((table[:, 0] * table[:, 1]).sum()) <= len(message)
    bits = compiled()(table, message)
    return math.nan if bits < 0 else float(np.array(min(bits, _INFINITE), np.uint32).view(np.float32))


@cache
def compiled() -> Any:
    kinds = numba.int64[:, ::1], numba.types.Array(numba.uint8, 1, "C", readonly=True)
    return numba.njit(numba.int64(*kinds), cache=True, nogil=True)(_inspect)


def _inspect(table: np.ndarray, raw: np.ndarray) -> int:
    """Magnitudes compare as their bits do. Gives -1 for a misplaced position."""
    largest = at = 0
    for row in range(len(table)):
        records, nbytes, entries, count, bits, low_bits, spread, mark_bytes = table[row]
        values, width = (count, bits // 8) if bits >= 16 else (min(count, 1), 2)
        for _ in range(records):
            for place in range(at + width - 2, at + values * width, width):
                below = np.int64(raw[place - 2]) | np.int64(raw[place - 1]) << 8 if width == 4 else 0
                above = np.int64(raw[place]) | (np.int64(raw[place + 1]) & 0x7F) << 8
                largest = max(largest, int(above << 16 | below))
            marks = at + nbytes - mark_bytes
            lows, seen, last = 8 * (marks - (count * low_bits + 7) // 8), 0, -1
            for byte in range(mark_bytes):
                rest = np.int64(raw[marks + byte])
                while rest:
                    if seen == count:
                        return -1
                    lowest = rest & -rest
                    mark = 8 * byte + (lowest & 0xF0 != 0) * 4 + (lowest & 0xCC != 0) * 2 + (lowest & 0xAA != 0)
                    position, rest = (mark - spread * seen) << low_bits, rest ^ lowest
                    if low_bits:  # a trailer follows, so these reads stay inside
                        first = lows >> 3
                        word = np.int64(raw[first]) | np.int64(raw[first + 1]) << 8 | np.int64(raw[first + 2]) << 16
                        position |= word >> (lows & 7) & (1 << low_bits) - 1
                    if position <= last:
                        return -1
                    lows, seen, last = lows + low_bits, seen + 1, position
            if mark_bytes and (seen != count or last >= entries):
                return -1
            at += nbytes
    return largest
