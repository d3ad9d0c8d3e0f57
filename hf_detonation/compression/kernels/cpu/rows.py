"""Loops over a row, 64 entries at a time where it is long enough. LLVM splits such vectors to fit the processor."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from .formats import emit_read
from .lanes import (
    FLOATS,
    LANES,
    LINE,
    LINE_OF_ZEROS,
    MASK_BITS,
    Pointer,
    emit_fma,
    emit_load,
    emit_magnitudes,
    emit_shuffle,
    emit_splat,
    emit_store,
    jit,
    primitive,
    shifted,
)

_START = ir.IntType(64)(0)


def _entry_by_entry(emit: Callable[..., Any]) -> Any:
    """`emit(builder, target, source, a, b)` gives the new target. All are vectors; the last two are constant."""

    def of_width(width: int) -> Any:
        @primitive(types.void(FLOATS, FLOATS, types.float32, types.float32))
        def on_vector(builder: Any, target: Any, source: Any, *numbers: Any) -> None:
            loaded = (emit_load(builder, pointer, _START, width) for pointer in (target, source))
            factors = (emit_splat(builder, factor, width) for factor in numbers)
            emit_store(builder, target, _START, emit(builder, *loaded, *factors))

        return on_vector

    long, short, single = of_width(MASK_BITS), of_width(LANES), of_width(1)

    def on_rows(
        target: Pointer, stride: int, source: Pointer, step: int, height: int, width: int, a: float, b: float
    ) -> None:
        if width == MASK_BITS:
            for row in range(height):
                long(shifted(target, row * stride), shifted(source, row * step), a, b)
            return
        for row in range(height):
            to, of, i = shifted(target, row * stride), shifted(source, row * step), 0
            while i + MASK_BITS <= width:
                long(shifted(to, i), shifted(of, i), a, b)
                i += MASK_BITS
            while i + LANES <= width:
                short(shifted(to, i), shifted(of, i), a, b)
                i += LANES
            while i < width:
                single(shifted(to, i), shifted(of, i), a, b)
                i += 1

    on_rows.__name__ = on_rows.__qualname__ = emit.__name__
    return jit(on_rows)


@_entry_by_entry
def _decay_and_add(builder: Any, momentum: Any, gradient: Any, decay: Any, unused: Any) -> Any:
    return builder.fadd(builder.fmul(decay, momentum), gradient)


@_entry_by_entry
def add_squares(builder: Any, sums: Any, source: Any, factor: Any, unused: Any) -> Any:
    product = builder.fmul(source, factor)
    return emit_fma(builder, product, product, sums)


@_entry_by_entry
def divide(builder: Any, target: Any, sizes: Any, factor: Any, eps: Any) -> Any:
    return builder.fdiv(target, emit_fma(builder, sizes, factor, eps))


def _summing(term: Callable[..., Any]) -> Any:
    """The sum of `term(builder, vector)` over a row. A vector is folded in halves, which fixes the order."""

    def of_width(width: int) -> Any:
        @primitive(types.float32(FLOATS))
        def of_vector(builder: Any, source: Any) -> Any:
            terms = term(builder, emit_load(builder, source, _START, width))
            while half := terms.type.count // 2:
                halves = (emit_shuffle(builder, terms, terms, [*range(first, first + half)]) for first in (0, half))
                terms = builder.fadd(*halves)
            return builder.extract_element(terms, _START)

        return of_vector

    long, short, single = of_width(MASK_BITS), of_width(LANES), of_width(1)

    def of_row(source: Pointer, width: int) -> Any:
        total, i = np.float32(0), 0
        while i + MASK_BITS <= width:
            total, i = total + long(shifted(source, i)), i + MASK_BITS
        while i + LANES <= width:
            total, i = total + short(shifted(source, i)), i + LANES
        while i < width:
            total, i = total + single(shifted(source, i)), i + 1
        return total

    of_row.__name__ = of_row.__qualname__ = term.__name__
    return jit(of_row)


@_summing
def sum_of(builder: Any, values: Any) -> Any:
    return values


@_summing
def sum_of_squares(builder: Any, values: Any) -> Any:
    return builder.fmul(values, values)


@_summing
def sum_of_magnitudes(builder: Any, values: Any) -> Any:
    return builder.bitcast(emit_magnitudes(builder, values), values.type)


@primitive(types.void(FLOATS, types.int64, types.int64, types.int64, FLOATS))
def copy_eight_rows(builder: Any, tile: Any, address: Any, size: Any, stride: Any, squares: Any) -> None:
    """Of a tensor, with 64 entries each. `squares` gets the sum of each row's."""
    sums = []
    for row in range(LANES):
        own, total = emit_read(builder, address, size, builder.mul(stride, stride.type(row)), MASK_BITS), LINE_OF_ZEROS
        for column in range(0, MASK_BITS, LINE):
            vector = emit_shuffle(builder, own, own, [*range(column, column + LINE)])
            emit_store(builder, tile, stride.type(row * MASK_BITS + column), vector)
            total = emit_fma(builder, vector, vector, total)
        sums.append(builder.fadd(*(emit_shuffle(builder, total, total, [*range(at, at + LANES)]) for at in (0, LANES))))
    for picks in ([0, 2, 8, 10, 4, 6, 12, 14], [0, 2, 8, 10, 4, 6, 12, 14], [0, 1, 2, 3, 8, 9, 10, 11]):
        halves = picks, [pick + (1 if len(sums) > 2 else 4) for pick in picks]
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [builder.fadd(*(emit_shuffle(builder, *pair, half) for half in halves)) for pair in pairs]
    emit_store(builder, squares, _START, sums[0])


@primitive(types.void(FLOATS, FLOATS, FLOATS))
def add_squares_of_eight_rows(builder: Any, sums: Any, tile: Any, factors: Any) -> None:
    """As `add_squares` for each row of 64 entries, with its own factor."""
    total = emit_load(builder, sums, _START, MASK_BITS)
    for row in range(LANES):
        factor = emit_splat(builder, builder.load(builder.gep(factors, [_START.type(row)])), MASK_BITS)
        product = builder.fmul(emit_load(builder, tile, _START.type(row * MASK_BITS), MASK_BITS), factor)
        total = emit_fma(builder, product, product, total)
    emit_store(builder, sums, _START, total)


@primitive(types.void(FLOATS, FLOATS, types.int64, types.int64))
def column_maxima(builder: Any, maxima: Any, values: Any, stride: Any, rows: Any) -> None:
    """The largest magnitude in each of 64 columns, over one row or more. A loop, so that they stay in registers."""
    entry, loop, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    row, best = builder.phi(rows.type), builder.phi(ir.VectorType(ir.IntType(32), MASK_BITS))
    own = emit_magnitudes(builder, emit_load(builder, values, builder.mul(row, stride), MASK_BITS))
    larger, following = builder.select(builder.icmp_signed(">", own, best), own, best), builder.add(row, row.type(1))
    for variable, first, later in ((row, _START, following), (best, ir.Constant(best.type, None), larger)):
        variable.add_incoming(first, entry)
        variable.add_incoming(later, loop)
    builder.cbranch(builder.icmp_signed("<", following, rows), loop, end)
    builder.position_at_end(end)
    emit_store(builder, maxima, _START, larger)


@primitive(types.void(FLOATS, types.float32, FLOATS))
def accumulate_one_row(builder: Any, momentum: Any, decay: Any, gradient: Any) -> None:
    """Of 64 entries."""
    old, new = (emit_load(builder, each, _START, MASK_BITS) for each in (momentum, gradient))
    emit_store(builder, momentum, _START, emit_fma(builder, old, emit_splat(builder, decay, MASK_BITS), new))


@jit
def accumulate(momentum: Pointer, decay: float, gradient: Pointer, length: int) -> None:
    _decay_and_add(momentum, 0, gradient, 0, 1, length, decay, decay)


@jit
def accumulate_rows(momentum: Pointer, decay: float, gradient: Pointer, stride: int, height: int, width: int) -> None:
    """`momentum` is contiguous, and the rows of `gradient` are `stride` apart."""
    if stride == width:
        accumulate(momentum, decay, gradient, height * width)
    else:
        _decay_and_add(momentum, width, gradient, stride, height, width, decay, decay)


@jit
def clear(values: Pointer, length: int) -> None:
    for i in range(length):
        values[i] = 0
