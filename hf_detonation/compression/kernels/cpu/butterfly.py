"""The 64-point DCT as straight-line vector code: a transform in each lane, in about 700 operations.

The recursions below run once, at compile time, and write the instructions. Every stage is a sum and difference or
a rotation, so rounding errors do not grow as they do in the factorisations that divide by cosines.
"""

import math
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core.codegen import get_host_cpu_features

from .lanes import FLOATS, LANES, emit_fma, emit_load, emit_shuffle, emit_store, primitive

SIDE = 64
# Lanes do not mix, so this changes no bit. Without AVX-512, 16 of them would only overflow the registers.
WIDE = 16 if "+avx512f" in (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES) else LANES
Vectors = list[Any]


def _times(builder: Any, a: Any, weight: float) -> Any:
    return builder.fmul(a, ir.Constant(a.type, [weight] * a.type.count))


def _mix(builder: Any, a: Any, weight_a: float, b: Any, weight_b: float) -> Any:
    return emit_fma(builder, a, ir.Constant(a.type, [weight_a] * a.type.count), _times(builder, b, weight_b))


def _dct2(builder: Any, x: Vectors, scale: float, first_scale: float) -> Vectors:
    """y[k] = scale * sum(x[i] * cos(pi * k * (2i + 1) / 2n)), with `first_scale` for y[0]."""
    half = len(x) // 2
    if not half:
        return [_times(builder, x[0], first_scale)]
    pairs = [(builder.fadd(x[i], x[-1 - i]), builder.fsub(x[i], x[-1 - i])) for i in range(half)]
    even = _dct2(builder, [total for total, _ in pairs], scale, first_scale)
    odd = _dct4(builder, [difference for _, difference in pairs], scale)
    return [value for pair in zip(even, odd, strict=True) for value in pair]


def _dct3(builder: Any, y: Vectors, scale: float, first_scale: float) -> Vectors:
    """The transpose of `_dct2`."""
    if len(y) == 1:
        return [_times(builder, y[0], first_scale)]
    pairs = list(zip(_dct3(builder, y[::2], scale, first_scale), _dct4(builder, y[1::2], scale), strict=True))
    return [builder.fadd(*pair) for pair in pairs] + [builder.fsub(*pair) for pair in reversed(pairs)]


def _dct4(builder: Any, x: Vectors, scale: float) -> Vectors:
    """y[k] = scale * sum(x[i] * cos(pi * (2k + 1) * (2i + 1) / 4n)), which is its own transpose."""
    half = len(x) // 2
    if not half:
        return [_times(builder, x[0], scale * math.sqrt(0.5))]
    left, right = [], []
    for i in range(half):
        angle = math.pi * (2 * i + 1) / (4 * len(x))
        cos, sin = scale * math.cos(angle), scale * math.sin(angle)
        left.append(_mix(builder, x[i], cos, x[-1 - i], sin))
        right.append(_mix(builder, x[i], -sin * (-1) ** i, x[-1 - i], cos * (-1) ** i))
    left, right = _dct2(builder, left, 1, 1), _dct2(builder, right, 1, 1)
    y = [left[0]]
    for i in range(1, half):
        y += [builder.fsub(left[i], right[half - i]), builder.fadd(left[i], right[half - i])]
    return [*y, builder.fneg(right[0])]


def _transposed_fours(builder: Any, rows: Vectors) -> Vectors:
    """Transposes each 4 x 4 square of four vectors. No lane leaves its 128 bits, so each shuffle is a cheap one."""
    lanes = rows[0].type.count
    for gap, low in ((1, (0, lanes, 1, lanes + 1)), (2, (0, 1, lanes, lanes + 1))):
        picks = [[start + i + 2 * half for start in range(0, lanes, 4) for i in low] for half in (0, 1)]
        rows = [emit_shuffle(builder, rows[i & ~gap], rows[i | gap], picks[bool(i & gap)]) for i in range(4)]
    return [rows[i] for i in (0, 2, 1, 3)]


def _transposed(builder: Any, rows: Vectors) -> Vectors:
    """The columns of the square matrix of `rows`."""
    lanes = len(rows)
    rows = [row for start in range(0, lanes, 4) for row in _transposed_fours(builder, rows[start : start + 4])]
    # What is left is to transpose the matrix of those squares: by taking even and odd ones, once or twice.
    picks = [[start + 4 * odd + i for start in range(0, 2 * lanes, 8) for i in range(4)] for odd in (0, 1)]
    for gap in (4, 8)[: lanes // 8]:
        rows = [emit_shuffle(builder, rows[i & ~gap], rows[i | gap], picks[bool(i & gap)]) for i in range(lanes)]
    return rows


_ORTHONORMAL = (math.sqrt(2 / SIDE), math.sqrt(1 / SIDE))
_index = ir.IntType(64)


def _in_columns(transform: Any) -> Any:
    @primitive(types.void(FLOATS))
    def in_columns(builder: Any, tile: Any) -> None:
        """Transform, in place, the first `WIDE` columns of a 64 x 64 tile."""
        x = [emit_load(builder, tile, _index(row * SIDE), WIDE) for row in range(SIDE)]
        for row, y in enumerate(transform(builder, x, *_ORTHONORMAL)):
            emit_store(builder, tile, _index(row * SIDE), y)

    return in_columns


def _in_rows(transform: Any, lanes: int) -> Any:
    @primitive(types.void(FLOATS, FLOATS, types.int64))
    def in_rows(builder: Any, tile: Any, source: Any, stride: Any) -> None:
        """Transform `lanes` rows of 64 entries, `stride` apart in `source`, into the first rows of a 64 x 64 tile."""
        starts = [builder.gep(source, [builder.mul(stride, _index(row))]) for row in range(lanes)]
        x: Vectors = []
        for column in range(0, SIDE, lanes):
            x += _transposed(builder, [emit_load(builder, start, _index(column), lanes) for start in starts])
        y = transform(builder, x, *_ORTHONORMAL)
        for column in range(0, SIDE, lanes):
            for row, vector in enumerate(_transposed(builder, y[column : column + lanes])):
                emit_store(builder, tile, _index(row * SIDE + column), vector)

    return in_rows


forward_columns, inverse_columns = _in_columns(_dct2), _in_columns(_dct3)
forward_rows, inverse_rows = _in_rows(_dct2, WIDE), _in_rows(_dct3, WIDE)
forward_eight_rows = _in_rows(_dct2, LANES)
