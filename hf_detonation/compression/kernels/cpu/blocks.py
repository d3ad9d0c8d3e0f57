"""The fused steps on pieces. Each visits every block once, while it is in the cache."""

from typing import Any

from ..contract import SIDE
from .dct import fetch_rows, forward, invert_rows, multiply_columns, tile_stride
from .formats import FP32, in_fp32, keep_momentum, read_rows
from .full_blocks import TOGETHER, transform
from .lanes import MASK_BITS, Pointer, fetch, floats, ints, jit, round_up, shifted
from .merging import add_up
from .passes import COLUMNS, ROWS, Ahead, inverse_pass, turn
from .rows import accumulate_rows, clear, sum_of_squares
from .rules import clear_unmarked, update
from .scaling import scale
from .selection import NO_FLOOR, UNLISTED, Listed, accumulate_and_list
from .sending import send_largest
from .tables import Array, scratch_row

SCRATCH_ROWS = 7


@jit
def _corner(piece: Any, block: int) -> int:
    """The index in its shard of a block's first entry."""
    return piece.first + block // piece.across * piece.height * piece.stride + block % piece.across * piece.width


@jit
def _ahead(tensor: int, size: int, piece: Any, block: int) -> Ahead:
    """As `full_blocks.py` wants it. If a piece ends before its band does, the next one goes on there."""
    place, left = block % TOGETHER, piece.first % piece.stride // SIDE
    bands, number = divmod(left + block - place + TOGETHER, max(piece.stride // SIDE, 1))
    first = piece.first + (bands * SIDE + place * SIDE // TOGETHER) * piece.stride + (number - left) * SIDE
    return tensor + first * size, piece.stride * size, size


@jit
def _scales_of(shard: Any, piece: Any, block: int) -> Pointer:
    """Also prefetch those that follow."""
    number = piece.first_block + block // piece.across * piece.blocks_per_band + block % piece.across
    nbytes = shard.scales_length * FP32
    fetch(shard.scales + (number + 1) * nbytes, nbytes)
    return floats(shard.scales + number * nbytes)


@jit
def _take_in(
    piece: Any,
    block: int,
    shard: Any,
    scratch: Array,
    momentum: Pointer,
    dct: int,
    decay: float,
    floor: int,
    following: int,
) -> Listed:
    """Decay a block's momentum, and add its gradient. A full block also lists what reaches the `floor`."""
    height, width, stride, step = piece.height, piece.width, piece.stride, tile_stride(piece.width)
    tiles = floats(scratch_row(scratch, 0)), floats(scratch_row(scratch, 1))
    size = shard.gradient_size
    source, ahead = shard.gradient + _corner(piece, block) * size, _ahead(shard.gradient, size, piece, block)
    if not shard.gradient:
        if shard.scales:
            clear(tiles[0], height * step)
            clear(tiles[1], height)
            scale(tiles[0], step, height, width, _scales_of(shard, piece, block), shard, tiles[1])
        for i in range(height * width):
            momentum[i] *= decay
    elif dct and height == SIDE and width == SIDE:
        transform((source, stride, ahead), _scales_of(shard, piece, block), shard, tiles)
        return accumulate_and_list(momentum, decay, tiles[0], floor, ints(scratch_row(scratch, 2)), following)
    else:
        tile = tiles[0]
        read_rows(tile, step, source, size, stride, height, width)
        fetch_rows(source + width * size, size, stride, height, width)
        if shard.scales:
            for row in range(height):
                tiles[1][row] = sum_of_squares(shifted(tile, row * step), width)
            scale(tile, step, height, width, _scales_of(shard, piece, block), shard, tiles[1])
        if dct:
            tile = forward(
                tile, (height, width), (floats(piece.basis_down), floats(piece.basis_along)), tiles[1], ahead
            )
        accumulate_rows(momentum, decay, tile, step, height, width)
    return floor, UNLISTED


def encode_blocks(
    pieces: Array, scratch: Array, shards: Array, payload: int, dct: int, decay: float, subtract: float
) -> int:
    floor = NO_FLOOR
    for piece in pieces:
        shard, entries = shards[piece.shard], piece.height * piece.width
        for block in range(piece.down * piece.across):
            first, size = piece.momentum + block * entries, shard.momentum_size
            momentum = in_fp32(shard.momentum, size, first, entries, floats(scratch_row(scratch, 5)))
            at, following = payload + piece.at + block * piece.record_bytes, shard.momentum + (first + entries) * size
            fetch(at + piece.record_bytes, piece.record_bytes)
            listed = _take_in(piece, block, shard, scratch, momentum, dct, decay, floor, following)
            floor = send_largest(momentum, piece, at, decay, subtract, scratch, listed, following)
            keep_momentum(shard, first, momentum, entries)
    return 0


def apply_blocks(
    pieces: Array, scratch: Array, shards: Array, payloads: int, replicas: int, gap: int, dct: int, merge: int
) -> int:
    """Payloads lie `gap` bytes apart. Returns 1, and stops, at a record that is not well formed."""
    tiles = floats(scratch_row(scratch, 0)), floats(scratch_row(scratch, 1))
    for piece in pieces:
        shard, height, width = shards[piece.shard], piece.height, piece.width
        size = shard.weight_size
        step, full = tile_stride(width) if dct else width, dct != 0 and height == SIDE and width == SIDE
        sums = tiles[1] if dct and not full else tiles[0]
        for block in range(piece.down * piece.across):
            tile, corner, ahead = tiles[0], _corner(piece, block), _ahead(shard.weight, size, piece, block)
            records = payloads + piece.at + block * piece.record_bytes, replicas, gap
            if not (full and block):  # else the last update has cleared them
                clear(sums, round_up(height * width, MASK_BITS))
            well_formed, factor = add_up(sums, records, piece, merge, full, scratch)
            if not well_formed:
                return 1
            if full:
                ahead = inverse_pass(tile, ROWS, height, ahead)
                turn(tile, height)
            else:
                fetch_rows(shard.weight + (corner + width) * size, size, piece.stride, height, width)
                if dct:
                    invert_rows(tile, sums, height, width, floats(piece.basis_along))
            if dct and height == SIDE and step == SIDE:
                inverse_pass(tile, COLUMNS, width, ahead)
            elif dct:
                tile = multiply_columns(tiles, height, width, floats(piece.basis_down))
            clear_unmarked(shard, corner, piece.stride, tile, step, height, width)
            update(shard, corner, piece.stride, tile, step, height, width, factor, True)
    return 0
