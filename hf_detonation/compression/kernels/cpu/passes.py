"""The passes of the DCT over a 64 x 64 tile, `WIDE` lines at a time.

All work in place: a second tile would not fit in the first-level cache. A pass over rows needs them as lanes, so the
tile is **turned** before it and after it: each square of `WIDE` x `WIDE` is transposed where it lies.

Rows and columns share one copy of the butterfly in each direction, since a processor keeps only a few thousand decoded
instructions.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from ..contract import SIDE
from .butterfly import Step, by_frequency, emit_steps, mirrored, transformed
from .formats import BF16
from .lanes import (
    FLOATS,
    I64,
    LANES,
    LINE,
    WIDE,
    Pointer,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
    jit,
    primitive,
    shifted,
)

RUN = 4 * SIDE
Ahead = tuple[int, int, int]
"""A pass prefetches a run of `RUN` entries of a tensor for each `LANES` lines. This has the address of the first run,
the bytes from one to the next, and those of an entry."""
ROWS, COLUMNS = WIDE, WIDE * SIDE
"""What a pass transforms, as the distance from one square to the next along a line."""
_AHEAD = types.UniTuple(types.int64, 3)
Vectors = list[Any]


def _transposed_fours(builder: Any, rows: Sequence[Any]) -> Vectors:
    """Transposes each 4 x 4 square of four vectors. No lane leaves its 128 bits, so each shuffle is a cheap one."""
    lanes = rows[0].type.count
    for gap, low in ((1, (0, lanes, 1, lanes + 1)), (2, (0, 1, lanes, lanes + 1))):
        picks = [[start + i + 2 * half for start in range(0, lanes, 4) for i in low] for half in (0, 1)]
        rows = [emit_shuffle(builder, rows[i & ~gap], rows[i | gap], picks[bool(i & gap)]) for i in range(4)]
    return [rows[i] for i in (0, 2, 1, 3)]


def _half_of_the_columns(builder: Any, square: Any, first: int) -> Vectors:
    """Loading by halves does a part of the transposing at no cost."""
    half = WIDE // 2
    halves = [emit_load(builder, square, I64(row * SIDE + first), half) for row in range(WIDE)]
    rows = [emit_shuffle(builder, halves[row], halves[row + half], [*range(WIDE)]) for row in range(half)]
    if half == 4:
        return _transposed_fours(builder, rows)
    columns = []
    for start in (0, 4):
        picks = [start + at + i for at in (0, WIDE, half, WIDE + half) for i in range(4)]
        columns += _transposed_fours(builder, [emit_shuffle(builder, rows[i], rows[i + 4], picks) for i in range(4)])
    return columns


def _emit_turn(builder: Any, square: Any, change: Callable[[int, Any], Any]) -> None:
    columns = [column for first in (0, WIDE // 2) for column in _half_of_the_columns(builder, square, first)]
    for number, column in enumerate(columns):
        emit_store(builder, square, I64(number * SIDE), change(number, column))


@primitive(types.void(FLOATS))
def _turn_square(builder: Any, square: Any) -> None:
    _emit_turn(builder, square, lambda _, column: column)


@primitive(types.void(FLOATS, FLOATS, FLOATS, types.float32))
def _turn_and_divide_square(builder: Any, square: Any, rows: Any, columns: Any, eps: Any) -> None:
    sizes, least = emit_load(builder, rows, I64(0), WIDE), emit_splat(builder, eps, WIDE)

    def divided(number: int, column: Any) -> Any:
        size = emit_splat(builder, builder.load(builder.gep(columns, [I64(number)])), WIDE)
        return builder.fdiv(column, emit_fma(builder, size, sizes, least))

    _emit_turn(builder, square, divided)


@jit
def turn(tile: Pointer, height: int) -> None:
    for row in range(0, height, WIDE):
        for column in range(0, SIDE, WIDE):
            _turn_square(shifted(tile, row * SIDE + column))


@jit
def turn_and_divide(tile: Pointer, rows: Pointer, columns: Pointer, eps: float) -> None:
    """Divide each entry by its row's size times its column's, plus `eps`. Turning is free beside the division."""
    for square in range((SIDE // WIDE) ** 2):
        row, column = square * WIDE // SIDE * WIDE, square * WIDE % SIDE
        _turn_and_divide_square(shifted(tile, row * SIDE + column), shifted(rows, row), shifted(columns, column), eps)


def _lines(builder: Any, ahead: Any) -> list[tuple[Any, int]]:
    """A run is fetched as two halves of fp32 entries. In bf16 it is only as long as one, so both are the same."""
    start, gap, size = (builder.extract_value(ahead, field) for field in range(3))
    firsts = [builder.add(start, builder.mul(gap, I64(run))) for run in range(WIDE // LANES)]
    further = builder.mul(builder.sub(size, I64(BF16)), I64(RUN))
    halves = [half for first in firsts for half in (first, builder.add(first, further))]
    pointers = [builder.inttoptr(half, ir.FloatType().as_pointer()) for half in halves]
    return [(pointer, at) for pointer in pointers for at in range(0, RUN // 2, LINE)]


def _pass(inverse: bool) -> Any:
    @primitive(types.void(FLOATS, types.int64, _AHEAD))
    def on_lines(builder: Any, first: Any, gap: Any, ahead: Any) -> None:
        squares = [builder.gep(first, [builder.mul(gap, I64(number))]) for number in range(SIDE // WIDE)]

        def load(builder: Any, place: int) -> Vectors:
            return [emit_load(builder, squares[place // WIDE], I64(place % WIDE * SIDE), WIDE)]

        def store(builder: Any, vector: Any, place: int) -> Vectors:
            emit_store(builder, squares[place // WIDE], I64(place % WIDE * SIDE), vector)
            return []

        loads = [Step(partial(load, place=place)) for place in range(SIDE)]
        for place, value in enumerate(transformed([each[0] for each in loads], inverse)):
            Step(partial(store, place=place), value)
        emit_steps(builder, [loads[i] for i in (by_frequency if inverse else mirrored)(SIDE)], _lines(builder, ahead))

    def on_tile(tile: Pointer, what: int, lines: int, ahead: Ahead) -> Ahead:
        """Transform so many `ROWS` of a turned tile, or `COLUMNS` of a plain one. Give what is still ahead."""
        for line in range(0, lines, WIDE):
            on_lines(shifted(tile, line * (SIDE if what == ROWS else 1)), what, ahead)
            ahead = ahead[0] + WIDE // LANES * ahead[1], ahead[1], ahead[2]
        return ahead

    on_tile.__name__ = on_tile.__qualname__ = "inverse_pass" if inverse else "forward_pass"
    return jit(on_tile)


forward_pass, inverse_pass = _pass(inverse=False), _pass(inverse=True)
