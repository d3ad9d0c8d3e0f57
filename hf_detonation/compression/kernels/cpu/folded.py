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
    LANES,
    VECTOR,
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
from .rows import sum_of

HALF, _LINE = SIDE // 2, 16
_index = ir.IntType(64)


@primitive(types.void(FLOATS, FLOATS, types.float32))
def _add_multiple(builder: Any, target: Any, source: Any, factor: Any) -> None:
    old, new = (emit_load(builder, pointer, _index(0), HALF) for pointer in (target, source))
    emit_store(builder, target, _index(0), emit_fma(builder, emit_splat(builder, factor, HALF), new, old))


@primitive(types.void(FLOATS, FLOATS))
def _unfold_row(builder: Any, row: Any, squares: Any) -> None:
    """`squares` gets a vector that adds up to half the sum of the row's."""
    starts, total = range(0, HALF, LANES), ir.Constant(VECTOR, None)
    even, odd = ([emit_load(builder, row, _index(half + at)) for at in starts] for half in (0, HALF))
    for at, a, b in zip(starts, even, odd, strict=True):
        total, right = emit_fma(builder, b, b, emit_fma(builder, a, a, total)), builder.fsub(a, b)
        emit_store(builder, row, _index(at), builder.fadd(a, b))
        emit_store(builder, row, _index(SIDE - LANES - at), emit_shuffle(builder, right, right, [*range(LANES)][::-1]))
    emit_store(builder, squares, _index(0), total)


@jit
def add_to_folded(tile: Pointer, sent: tuple[Pointer, Pointer, int], halves: Pointer) -> None:
    """Positions and values. `halves` holds the left half of each row of the DCT matrix."""
    positions, values, count = sent
    for i in range(count):
        column = positions[i] & SIDE - 1
        target = shifted(tile, positions[i] - column + (column & 1) * HALF)
        _add_multiple(target, shifted(halves, column * HALF), values[i])


@jit
def unfold(tile: Pointer, spare: Pointer, ahead: Pointer, stride: int) -> Any:
    """Gives the sum of the squares of the coefficients. Prefetches 8 runs of 256 floats, which are `stride` apart."""
    for row in range(SIDE):
        at = (row >> 3) * stride + (row & 7) * 2 * _LINE
        prefetch(ahead, at)
        prefetch(ahead, at + _LINE)
        _unfold_row(shifted(tile, row * SIDE), shifted(spare, row * LANES))
    return np.float32(2) * sum_of(spare, SIDE * LANES)
