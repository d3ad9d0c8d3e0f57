"""The DCT of one block: butterflies along a side of 64, matrix products along any other.

A tile is scratch memory for a block, with its rows `tile_stride(width)` apart. `basis` points to the DCT matrix
of a side, followed by its transpose, both with their rows padded with zeros to whole vectors.
"""

import numpy as np

from .butterfly import SIDE, WIDE, forward_columns, forward_eight_rows, forward_rows, inverse_columns, inverse_rows
from .lanes import LANES, Pointer, fma, jit, load, prefetch, round_up, shifted, splat, store
from .rows import add_multiple, copy_rows

_LINE = 16  # floats in a cache line
_FEW = 448
_ZERO = np.float32(0)
STRIP = 12  # blocks; their tiles stay in the second-level cache


@jit
def tile_stride(width: int) -> int:
    return max(SIDE, round_up(width, LANES))


@jit
def fetch_rows(start: Pointer, stride: int, rows: int, width: int) -> None:
    """Memory is read while the butterflies run; the processor cannot foresee a walk down 64 rows."""
    for row in range(rows):
        for column in range(0, width, _LINE):
            prefetch(start, row * stride + column)


@jit
def _multiply(
    out: Pointer, out_stride: int, a: Pointer, a_stride: int, b: Pointer, b_stride: int, shape: tuple[int, int, int]
) -> None:
    """`out = a @ b`, for `shape` = (rows, depth, columns). Rows of `b` and `out` are padded to whole vectors."""
    rows, depth, columns = shape
    zero = splat(np.float32(0))
    # Four sums at once hide the latency of each. Past the last row, they repeat it.
    for first in range(0, rows, 4):
        r0, r1, r2, r3 = first, min(first + 1, rows - 1), min(first + 2, rows - 1), min(first + 3, rows - 1)
        for column in range(0, columns, LANES):
            s0 = s1 = s2 = s3 = zero
            for i in range(depth):
                factors = load(b, i * b_stride + column)
                s0 = fma(splat(a[r0 * a_stride + i]), factors, s0)
                s1 = fma(splat(a[r1 * a_stride + i]), factors, s1)
                s2 = fma(splat(a[r2 * a_stride + i]), factors, s2)
                s3 = fma(splat(a[r3 * a_stride + i]), factors, s3)
            store(out, r0 * out_stride + column, s0)
            store(out, r1 * out_stride + column, s1)
            store(out, r2 * out_stride + column, s2)
            store(out, r3 * out_stride + column, s3)


@jit
def forward(
    source: Pointer,
    stride: int,
    size: tuple[int, int],
    bases: tuple[Pointer, Pointer],
    tiles: tuple[Pointer, Pointer],
    momentum: Pointer,
) -> Pointer:
    """The tile that holds the DCT of the block at `source`. Meanwhile fetches `momentum` and the next block."""
    (height, width), (down, along), (tile, spare) = size, bases, tiles
    step, padded = tile_stride(width), round_up(width, LANES)
    done = height // LANES * LANES if width == SIDE else 0
    for row in range(0, done - WIDE + 1, WIDE):
        fetch_rows(shifted(momentum, row * SIDE), SIDE, WIDE, SIDE)
        forward_rows(shifted(tile, row * SIDE), shifted(source, row * stride), stride)
    if WIDE > LANES and done % WIDE:
        forward_eight_rows(shifted(tile, (done - LANES) * SIDE), shifted(source, (done - LANES) * stride), stride)
    rest, transposed = shifted(source, done * stride), shifted(along, width * padded)
    _multiply(shifted(tile, done * step), step, rest, stride, transposed, padded, (height - done, width, width))
    if height == SIDE and step == SIDE:
        for column in range(0, width, WIDE):
            fetch_rows(shifted(source, column * stride + width), stride, WIDE, width)
            forward_columns(shifted(tile, column))
        return tile
    _multiply(spare, step, down, round_up(height, LANES), tile, step, (height, height, width))
    return spare


@jit
def begin_strip(tiles: Pointer, gap: int, source: Pointer, stride: int, blocks: int, transform: bool) -> None:
    """Read neighbouring full blocks into tiles `gap` apart; with `transform`, as the DCT along their rows.

    The processor fetches a few rows ahead by itself, while the butterflies run, if they are read far enough along.
    """
    if not transform:
        for row in range(SIDE):
            copy_rows(shifted(tiles, row * SIDE), gap, shifted(source, row * stride), SIDE, blocks, SIDE, _ZERO, _ZERO)
        return
    for row in range(0, SIDE, WIDE):
        for block in range(blocks):
            forward_rows(shifted(tiles, block * gap + row * SIDE), shifted(source, row * stride + block * SIDE), stride)


@jit
def finish_forward(tile: Pointer, momentum: Pointer, rows_too: bool) -> None:
    """The DCT down the columns of one of a strip's tiles. Meanwhile fetches its `momentum`."""
    for row in range(0, SIDE * rows_too, WIDE):
        forward_rows(shifted(tile, row * SIDE), shifted(tile, row * SIDE), SIDE)
    for column in range(0, SIDE, WIDE):
        fetch_rows(shifted(momentum, column * SIDE), SIDE, WIDE, SIDE)
        forward_columns(shifted(tile, column))


@jit
def add_coefficient(tile: Pointer, row: int, column: int, value: float, width: int, along: Pointer) -> None:
    """The inverse along the rows, for one coefficient: few are sent, so this beats a whole transform."""
    step, padded, factor = tile_stride(width), round_up(width, LANES), splat(value)
    for i in range(0, padded, LANES):
        store(tile, row * step + i, fma(factor, load(along, column * padded + i), load(tile, row * step + i)))


@jit
def invert_sent(tile: Pointer, positions: Pointer, values: Pointer, count: int, along: Pointer) -> None:
    """The inverse along the rows of a zeroed 64 x 64 tile. From many replicas, a whole transform is quicker."""
    if count <= _FEW:
        for i in range(count):
            column = positions[i] & (SIDE - 1)
            add_multiple(shifted(tile, positions[i] - column), shifted(along, column * SIDE), values[i])
        return
    for i in range(count):
        tile[positions[i]] = values[i]
    for row in range(0, SIDE, WIDE):
        inverse_rows(shifted(tile, row * SIDE), shifted(tile, row * SIDE), SIDE)


@jit
def finish_inverse(
    tiles: tuple[Pointer, Pointer], size: tuple[int, int], down: Pointer, weight: Pointer, stride: int
) -> Pointer:
    """The tile that holds the inverse down the columns of the first. Meanwhile fetches the block at `weight`."""
    (height, width), (tile, spare) = size, tiles
    step, padded = tile_stride(width), round_up(height, LANES)
    if height == SIDE and step == SIDE:
        for column in range(0, width, WIDE):
            fetch_rows(shifted(weight, column * stride), stride, WIDE, width)
            inverse_columns(shifted(tile, column))
        return tile
    _multiply(spare, step, shifted(down, height * padded), padded, tile, step, (height, height, width))
    return spare
