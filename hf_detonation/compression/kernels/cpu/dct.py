"""The DCT of one block: butterflies along a side of 64, matrix products along any other.

A tile is scratch memory for a block, with its rows `tile_stride(width)` apart. `basis` points to the DCT matrix
of a side, followed by its transpose, both with their rows padded with zeros to whole vectors.
"""

import numpy as np

from ..contract import SIDE
from .lanes import (
    LANES,
    MASK_BITS,
    Pointer,
    fetch,
    jit,
    load,
    lowest_bit,
    mask_at_least,
    multiply_add,
    round_up,
    shifted,
    splat,
    store,
)
from .passes import COLUMNS, ROWS, Ahead, forward_pass, turn
from .rows import clear


@jit
def tile_stride(width: int) -> int:
    return max(SIDE, round_up(width, LANES))


@jit
def fetch_rows(address: int, size: int, stride: int, rows: int, width: int) -> None:
    """Prefetch a rectangle of a tensor, since the processor cannot foresee a walk down its rows."""
    for row in range(rows):
        fetch(address + row * stride * size, width * size)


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
                s0 = multiply_add(splat(a[r0 * a_stride + i]), factors, s0)
                s1 = multiply_add(splat(a[r1 * a_stride + i]), factors, s1)
                s2 = multiply_add(splat(a[r2 * a_stride + i]), factors, s2)
                s3 = multiply_add(splat(a[r3 * a_stride + i]), factors, s3)
            store(out, r0 * out_stride + column, s0)
            store(out, r1 * out_stride + column, s1)
            store(out, r2 * out_stride + column, s2)
            store(out, r3 * out_stride + column, s3)


@jit
def forward(
    tile: Pointer, size: tuple[int, int], bases: tuple[Pointer, Pointer], spare: Pointer, ahead: Ahead
) -> Pointer:
    """Give the DCT of the block in `tile`, which is then either there or in `spare`."""
    (height, width), (down, along) = size, bases
    step, padded = tile_stride(width), round_up(width, LANES)
    done = height // LANES * LANES if width == SIDE else 0
    rest, transposed = shifted(tile, done * step), shifted(along, width * padded)
    _multiply(shifted(spare, done * step), step, rest, step, transposed, padded, (height - done, width, width))
    if done:
        turn(tile, done)
        ahead = forward_pass(tile, ROWS, done, ahead)
        turn(tile, done)
        for i in range(done * step, height * step):
            tile[i] = spare[i]
    else:
        tile, spare = spare, tile
    if height == SIDE and step == SIDE:
        forward_pass(tile, COLUMNS, width, ahead)
        return tile
    _multiply(spare, step, down, round_up(height, LANES), tile, step, (height, height, width))
    return spare


@jit
def invert_rows(tile: Pointer, sums: Pointer, height: int, width: int, along: Pointer) -> None:
    """From flat `sums`, which zeros pad to whole masks. Few are not zero, so each is inverted by itself."""
    step, padded = tile_stride(width), round_up(width, LANES)
    clear(tile, height * step)
    for first in range(0, height * width, MASK_BITS):
        sent = mask_at_least(sums, first, 1)
        while sent:
            position, sent = first + lowest_bit(sent), sent & sent - 1
            row = np.int64(np.uint32(position) // np.uint32(width))
            line, cosines = shifted(tile, row * step), shifted(along, (position - row * width) * padded)
            value = splat(sums[position])
            for i in range(0, padded, LANES):
                store(line, i, multiply_add(value, load(cosines, i), load(line, i)))


@jit
def multiply_columns(tiles: tuple[Pointer, Pointer], height: int, width: int, down: Pointer) -> Pointer:
    """The tile that holds the inverse down the columns of the first."""
    step, padded = tile_stride(width), round_up(height, LANES)
    _multiply(tiles[1], step, shifted(down, height * padded), padded, tiles[0], step, (height, height, width))
    return tiles[1]
