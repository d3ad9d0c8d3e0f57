"""The rules of `update_rules.py`, fused."""

from functools import partial
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from .formats import FP32, emit_move, emit_read, emit_write
from .lanes import (
    FLOATS,
    I64,
    MASK_BITS,
    WIDE,
    Pointer,
    emit_call,
    emit_either,
    emit_load,
    emit_multiply_add,
    emit_runs,
    emit_splat,
    emit_store,
    jit,
    octets,
    primitive,
    shifted,
)
from .rows import clear
from .tables import SHARD_ROW, emit_fields

_ZERO = np.float32(0)


@jit
def clear_unmarked(shard: Any, corner: int, stride: int, tile: Pointer, step: int, height: int, width: int) -> None:
    """In a direction, given as to `update`."""
    marks, length = octets(shard.marks), shard.row_entries
    for row in range(height if shard.marks else 0):
        first = corner + row * stride
        if length == 1:
            direction = shifted(tile, row * step)
            for i in range(width):
                direction[i] = direction[i] if marks[first + i] else _ZERO
            continue
        for number in range(first // length, (first + width - 1) // length + 1):
            if not marks[number]:
                start, stop = max(number * length - first, 0), min((number + 1) * length - first, width)
                clear(shifted(tile, row * step + start), stop - start)


def _emit_update(builder: Any, shard: Any, place: Any, direction: Any) -> None:
    """Update the weights from `place` on, as many as `direction` has lanes."""
    lanes, zero, plain = direction.type.count, direction.type(None), I64(FP32)
    add, subtract, either = builder.fadd, builder.fsub, partial(emit_either, builder)
    u = add(direction, zero)

    def times(number: Any, vector: Any) -> Any:
        return builder.fmul(emit_splat(builder, number, lanes), vector)

    def kept(moment: Any, values: Any) -> Any:
        emit_write(builder, shard, moment, plain, place, values)
        return values

    def scaled(number: Any, vector: Any) -> Any:
        """Give `number` times the vector, or under a signed rule times its sign."""

        def by_sign() -> Any:
            size, (above, below) = (
                emit_splat(builder, number, lanes),
                (builder.fcmp_ordered(x, vector, zero) for x in "><"),
            )
            return builder.select(above, size, builder.select(below, builder.fneg(size), times(number, zero)))

        return either(shard.signed, by_sign, lambda: times(number, vector))

    def nesterov() -> Any:
        velocity = add(times(shard.beta1, emit_read(builder, shard.mean, plain, place, lanes)), u)
        return add(u, times(shard.beta1, kept(shard.mean, velocity)))

    def adam() -> Any:
        own = scaled(shard.lr.type(1), u)
        mean, square = (emit_read(builder, moment, plain, place, lanes) for moment in (shard.mean, shard.square))
        mean = kept(shard.mean, add(mean, times(shard.rest1, subtract(own, mean))))
        square = kept(shard.square, add(times(shard.beta2, square), times(shard.rest2, builder.fmul(own, own))))
        correction, eps = (emit_splat(builder, each, lanes) for each in (shard.root_correction, shard.eps))
        root = emit_multiply_add(builder, emit_call(builder, "sqrt", square), correction, eps)
        return times(shard.corrected_lr, builder.fdiv(mean, root))

    step = either(shard.adam, adam, lambda: scaled(shard.lr, either(shard.nesterov, nesterov, lambda: u)))
    weight = emit_read(builder, shard.weight, shard.weight_size, place, lanes)
    target = subtract(times(shard.shrink, weight), step)
    moved = either(shard.moves, lambda: emit_move(builder, shard, place, weight, target), lambda: target)
    emit_write(builder, shard, shard.weight, shard.weight_size, place, moved)


def _emit_rows(builder: Any, shard: Any, rectangle: Any, tile: Any, factor: Any, longest: int) -> None:
    corner, stride, step, height, width, clears = rectangle
    with cgutils.for_range(builder, height) as row:
        first = builder.add(corner, builder.mul(row.index, stride))
        line = builder.gep(tile, [builder.mul(row.index, step)])
        for index, lanes in emit_runs(builder, width, longest):
            direction = builder.fmul(emit_load(builder, line, index, lanes), emit_splat(builder, factor, lanes))
            _emit_update(builder, shard, builder.add(first, index), direction)
            with builder.if_then(cgutils.is_true(builder, clears)):
                emit_store(builder, line, index, direction.type(None))


@primitive(types.void(SHARD_ROW, types.UniTuple(types.int64, 6), FLOATS, types.float32))
def _update_rows(builder: Any, row: Any, rectangle: Any, tile: Any, factor: Any) -> None:
    """Branches would take half of the time. So LLVM is told where there are no moments and moves, and of full rows."""
    shard, (*place, width, clears) = emit_fields(builder, row), cgutils.unpack_tuple(builder, rectangle)
    has_more = cgutils.is_true(builder, builder.or_(shard.mean, shard.moves))
    is_full = builder.and_(builder.icmp_signed("==", width, I64(MASK_BITS)), cgutils.is_true(builder, clears))
    with builder.if_else(has_more) as (more, plain):
        with more:
            _emit_rows(builder, shard, (*place, width, clears), tile, factor, 2 * WIDE)
        with plain, builder.if_else(is_full) as sides:
            shard.adam = shard.nesterov = shard.moves = I64(0)
            for side, known in zip(sides, [(I64(MASK_BITS), I64(1)), (width, clears)], strict=True):
                with side:
                    _emit_rows(builder, shard, (*place, *known), tile, factor, MASK_BITS)


@jit
def update(
    shard: Any, corner: int, stride: int, tile: Pointer, step: int, height: int, width: int, factor: Any, clears: bool
) -> None:
    """Update a rectangle of the shard along `factor` times `tile`, whose rows are `step` apart.

    If it `clears` the tile as it goes, it is faster on a block. Rows that are a power of two apart share a few sets of
    the cache, and loads that run far ahead evict lines that are yet to be written. The added stores hold them back.
    """
    _update_rows(shard, (corner, stride, step, height, width, int(clears)), tile, factor)
