"""Reads records as `wire.py` lays them out, to tell before any is applied whether all of them could be."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

from . import wire
from .buckets import Piece, Span
from .kernels.cpu.compiled import compile_step
from .kernels.cpu.lanes import MASK_BITS, ints, read_word
from .kernels.cpu.record_positions import read_positions
from .kernels.cpu.records import whole_bytes

_INFINITE, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF
_COLUMNS = 8


class _Block(NamedTuple):
    """What `read_positions` needs of a piece."""

    height: int
    width: int
    keep: int
    low_bits: int
    spread: int
    mark_bytes: int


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
    assert int((table[:, 0] * table[:, 1]).sum()) + wire.TRAILER_BYTES <= len(message)
    bits = compiled()(table, message, np.empty(table[:, 3].max(initial=0) + MASK_BITS, np.int32))
    return math.nan if bits < 0 else float(np.array(min(bits, _INFINITE), np.uint32).view(np.float32))


@cache
def compiled() -> Any:
    message = numba.types.Array(numba.uint8, 1, "C", readonly=True)
    return compile_step(_inspect, numba.int64[:, ::1], message, numba.int32[::1])


def _inspect(table: np.ndarray, raw: np.ndarray, scratch: np.ndarray) -> int:
    """Magnitudes compare as their bits do. Gives -1 for a misplaced position. A trailer follows the last word read."""
    largest, at, positions = 0, np.int64(raw.ctypes.data), ints(scratch.ctypes.data)
    for row in range(len(table)):
        records, nbytes, entries, count, bits, low_bits, spread, mark_bytes = table[row]
        values, width = (count, bits // 8) if bits >= 16 else (min(count, 1), 2)
        block = _Block(1, entries, count, low_bits, spread, mark_bytes)
        position_bytes = whole_bytes(count * low_bits) + mark_bytes
        for _ in range(records):
            for value in range(values):
                largest = max(largest, read_word(at + value * width) << 32 - 8 * width & _MAGNITUDE)
            at += nbytes
            if mark_bytes and not read_positions(at - position_bytes, positions, block):
                return -1
    return int(largest)
