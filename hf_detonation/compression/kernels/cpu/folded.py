"""The inverse DCT along the rows of a 64 x 64 block, one coefficient at a time.

A cosine of even frequency is the same in both halves of a row, mirrored, and one of odd frequency is the opposite. So
half of each is enough: in a **folded** tile, a row holds the left half of its even part, and then that of its odd part.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from .butterfly import SIDE
from .lanes import (
    FLOATS,
    LINE,
    LINE_OF_ZEROS,
    Pointer,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
    jit,
    prefetch,
    primitive,
    shifted,
)
from .rows import clear, sum_of

HALF, _TURNS = SIDE // 2, 4
_index = ir.IntType(64)


@primitive(types.void(FLOATS, FLOATS, types.float32))
def _add_multiple(builder: Any, target: Any, source: Any, factor: Any) -> None:
    old, new = (emit_load(builder, pointer, _index(0), HALF) for pointer in (target, source))
    emit_store(builder, target, _index(0), emit_fma(builder, emit_splat(builder, factor, HALF), new, old))


@primitive(types.void(FLOATS, FLOATS))
def _unfold_row(builder: Any, row: Any, squares: Any) -> None:
    """A line of `squares` gains, all told, half the sum of the row's."""
    starts, total = range(0, HALF, LINE), LINE_OF_ZEROS
    even, odd = ([emit_load(builder, row, _index(half + at), LINE) for at in starts] for half in (0, HALF))
    for at, a, b in zip(starts, even, odd, strict=True):
        total, right = emit_fma(builder, b, b, emit_fma(builder, a, a, total)), builder.fsub(a, b)
        emit_store(builder, row, _index(at), builder.fadd(a, b))
        emit_store(builder, row, _index(SIDE - LINE - at), emit_shuffle(builder, right, right, [*range(LINE)][::-1]))
    emit_store(builder, squares, _index(0), builder.fadd(emit_load(builder, squares, _index(0), LINE), total))


@jit
def add_to_folded(tile: Pointer, sent: tuple[Pointer, Pointer, int], halves: Pointer) -> None:
    """Positions and values. `halves` holds the left half of each row of the DCT matrix."""
    positions, values, count = sent
    share = count // _TURNS
    for i in range(share):
        for turn in range(_TURNS):  # neighbours are often in one row, and each would wait for the other's store
            _add_one(tile, positions[i + turn * share], values[i + turn * share], halves)
    for i in range(_TURNS * share, count):
        _add_one(tile, positions[i], values[i], halves)


@jit
def _add_one(tile: Pointer, position: int, value: float, halves: Pointer) -> None:
    column = position & SIDE - 1
    _add_multiple(shifted(tile, position - column + (column & 1) * HALF), shifted(halves, column * HALF), value)


@jit
def unfold(tile: Pointer, spare: Pointer, ahead: Pointer, stride: int) -> Any:
    """Gives the sum of the squares of the coefficients. Prefetches 8 runs of 256 floats, which are `stride` apart."""
    clear(spare, _TURNS * LINE)
    for row in range(SIDE):
        at = (row >> 3) * stride + (row & 7) * 2 * LINE
        prefetch(ahead, at)
        prefetch(ahead, at + LINE)
        _unfold_row(shifted(tile, row * SIDE), shifted(spare, row % _TURNS * LINE))
    return np.float32(2) * sum_of(spare, _TURNS * LINE)
