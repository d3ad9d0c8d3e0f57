"""The fused steps on pieces. Each visits every block once, while it is in the cache."""

from typing import Any

import numpy as np

from ..contract import Merge
from .butterfly import SIDE
from .dct import (
    STRIP,
    add_coefficient,
    begin_strip,
    fetch_rows,
    finish_forward,
    finish_inverse,
    forward,
    invert_sent,
    tile_stride,
)
from .lanes import MASK_BITS, Pointer, floats, ints, jit, magnitude, shifted
from .records import all_finite, read_positions, read_values, write_positions, write_values
from .rows import accumulate_rows, clear, copy_rows, sum_of_squares
from .rules import clear_unmarked, update
from .scaling import scale
from .selection import pad, select
from .tables import FADED, Array, scratch_row

# Scratch memory has this many rows, and then, unless a block is larger, a tile for each block of a strip.
OWN_ROWS = 6
_SENDERS, _AGREEMENT = int(Merge.SENDERS), int(Merge.AGREEMENT)
_FADED = int(FADED.view(np.int32))


@jit
def _corner(piece: Any, block: int) -> int:
    """The index in its shard of a block's first entry."""
    return piece.first + block // piece.across * piece.height * piece.stride + block % piece.across * piece.width


@jit
def _scales_of(shard: Any, piece: Any, block: int) -> Pointer:
    number = piece.first_block + block // piece.across * piece.blocks_per_band + block % piece.across
    return shifted(floats(shard.scales), number * shard.scales_length)


@jit
def _take_in(piece: Any, block: int, shard: Any, scratch: Array, momentum: Pointer, dct: int, decay: float) -> None:
    """Decay a block's momentum, and add its gradient."""
    height, width, stride, step = piece.height, piece.width, piece.stride, tile_stride(piece.width)
    tiles = floats(scratch_row(scratch, 0)), floats(scratch_row(scratch, 1))
    source = shifted(floats(shard.gradient), _corner(piece, block))
    if not shard.gradient:
        if shard.scales:
            clear(tiles[0], height * step)
            scale(tiles[0], step, height, width, _scales_of(shard, piece, block), shard, tiles[1])
        for i in range(height * width):
            momentum[i] *= decay
    elif dct and height == SIDE and width == SIDE and len(scratch) > OWN_ROWS:
        column = block % piece.across
        tile = floats(scratch_row(scratch, OWN_ROWS + column % STRIP))
        if column % STRIP == 0:
            begin_strip(tile, scratch.shape[1], source, stride, min(STRIP, piece.across - column), not shard.scales)
        if shard.scales:
            scale(tile, SIDE, SIDE, SIDE, _scales_of(shard, piece, block), shard, tiles[1])
        finish_forward(tile, momentum, shard.scales != 0)
        accumulate_rows(momentum, decay, tile, SIDE, SIDE, SIDE)
    else:
        if shard.scales:
            scaled = floats(scratch_row(scratch, 4))
            copy_rows(scaled, step, source, stride, height, width, decay, decay)
            fetch_rows(shifted(source, width), stride, height, width)
            scale(scaled, step, height, width, _scales_of(shard, piece, block), shard, tiles[1])
            source, stride = scaled, step
        if dct:
            bases = floats(piece.basis_down), floats(piece.basis_along)
            source, stride = forward(source, stride, (height, width), bases, tiles, momentum), step
        else:
            fetch_rows(shifted(source, width), stride, height, width)
        accumulate_rows(momentum, decay, source, stride, height, width)


def encode_blocks(
    pieces: Array, scratch: Array, shards: Array, payload: int, dct: int, decay: float, subtract: float
) -> int:
    tiles = floats(scratch_row(scratch, 0)), floats(scratch_row(scratch, 1))
    places, chosen, values = ints(scratch_row(scratch, 2)), ints(scratch_row(scratch, 3)), tiles[0]
    for piece in pieces:
        shard, entries = shards[piece.shard], piece.height * piece.width
        for block in range(piece.down * piece.across):
            momentum = shifted(floats(shard.momentum), piece.momentum + block * entries)
            _take_in(piece, block, shard, scratch, momentum, dct, decay)

            padded = momentum
            if entries % MASK_BITS:
                padded = tiles[1]
                for i in range(entries):
                    padded[i] = momentum[i]
                pad(padded, entries)
            select(padded, entries, piece.keep, chosen, tiles[0], places)

            largest = 0
            for i in range(piece.keep):
                values[i] = momentum[chosen[i]]
                largest = max(largest, magnitude(values[i]))
            at = payload + piece.at + block * piece.record_bytes
            write_positions(write_values(at, values, piece.keep, piece.bits, places), chosen, piece)
            for i in range(piece.keep):
                momentum[chosen[i]] -= subtract * values[i]
            if 0 < largest < _FADED and decay < 1:
                clear(momentum, entries)
    return 0


def apply_blocks(
    pieces: Array, scratch: Array, shards: Array, payloads: int, replicas: int, gap: int, dct: int, merge: int
) -> int:
    """Payloads lie `gap` bytes apart. Returns 1, and stops, at a record that is not well formed."""
    tiles = floats(scratch_row(scratch, 0)), floats(scratch_row(scratch, 1))
    values, positions, touched = tiles[1], ints(scratch_row(scratch, 2)), ints(scratch_row(scratch, 3))
    # These two rows come zeroed, and every block leaves them so.
    senders, sums = ints(scratch_row(scratch, 4)), floats(scratch_row(scratch, 5))
    agreeing = merge == _AGREEMENT and replicas > 1
    for piece in pieces:
        shard, height, width, step = shards[piece.shard], piece.height, piece.width, tile_stride(piece.width)
        for block in range(piece.down * piece.across):
            found, squares = 0, np.float32(0)
            for replica in range(replicas):
                at = payloads + replica * gap + piece.at + block * piece.record_bytes
                at = read_values(at, values, piece.keep, piece.bits)
                if not (all_finite(values, piece.keep) and read_positions(at, positions, piece)):
                    return 1
                if agreeing:
                    squares += sum_of_squares(values, piece.keep)
                for i in range(piece.keep):
                    if values[i] != 0:
                        position = touched[found] = positions[i]
                        found += senders[position] == 0
                        senders[position] += 1
                        sums[position] += values[i]

            for i in range(found):
                position = touched[i]
                values[i] = sums[position] / np.float32(senders[position]) if merge == _SENDERS else sums[position]
                sums[position], senders[position] = 0, 0
            if merge != _SENDERS:
                divisor = np.float32(replicas)
                if agreeing:
                    divisor = np.sqrt(divisor * max(np.float32(1), sum_of_squares(values, found) / max(squares, FADED)))
                for i in range(found):
                    values[i] /= divisor

            tile = tiles[0]
            clear(tile, height * step)
            if dct and height == SIDE and width == SIDE:
                invert_sent(tile, touched, values, found, floats(piece.basis_along))
            else:
                for i in range(found):
                    row = touched[i] // SIDE if width == SIDE else np.int64(np.uint32(touched[i]) // np.uint32(width))
                    if dct:
                        add_coefficient(
                            tile, row, touched[i] - row * width, values[i], width, floats(piece.basis_along)
                        )
                    else:
                        tile[touched[i] + row * (step - width)] = values[i]

            corner = _corner(piece, block)
            weight = shifted(floats(shard.weight), corner)
            if dct:
                tile = finish_inverse(tiles, (height, width), floats(piece.basis_down), weight, piece.stride)
            else:
                fetch_rows(shifted(weight, width), piece.stride, height, width)
            clear_unmarked(shard, corner, piece.stride, tile, step, height, width)
            update(shard, corner, piece.stride, tile, step, height, width)
    return 0
