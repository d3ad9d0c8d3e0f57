"""The fused steps on pieces. Each visits every block once, while it is in the cache."""

from typing import Any

import numpy as np

from ..contract import Merge
from .butterfly import SIDE
from .dct import add_coefficient, fetch_rows, forward, multiply_columns, tile_stride
from .folded import add_to_folded, unfold
from .full_blocks import TOGETHER, add_to_slabs, invert_columns, invert_slabs, take_in
from .lanes import MASK_BITS, Pointer, floats, ints, jit, shifted
from .record_positions import read_positions, write_positions
from .records import all_finite, largest_of, read_values, write_values
from .rows import accumulate_rows, clear, copy_rows, sum_of_squares
from .rules import clear_unmarked, update
from .scaling import scale
from .selection import pad, select
from .tables import FADED, Array, scratch_row

SCRATCH_ROWS = 6
# Up to so many coefficients, inverting each by itself is quicker than a whole transform.
_FEW = 800
_SENDERS, _AGREEMENT = int(Merge.SENDERS), int(Merge.AGREEMENT)
_FADED = int(FADED.view(np.int32))


@jit
def _corner(piece: Any, block: int) -> int:
    """The index in its shard of a block's first entry."""
    return piece.first + block // piece.across * piece.height * piece.stride + block % piece.across * piece.width


@jit
def _ahead(tensor: int, piece: Any, block: int) -> Pointer:
    """As `full_blocks.py` wants it."""
    place = block % TOGETHER
    return shifted(floats(tensor), _corner(piece, block - place + TOGETHER) + place * SIDE // TOGETHER * piece.stride)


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
            clear(tiles[1], height)
            scale(tiles[0], step, height, width, _scales_of(shard, piece, block), shard, tiles[1])
        for i in range(height * width):
            momentum[i] *= decay
    elif dct and height == SIDE and width == SIDE:
        gradient = source, stride, _ahead(shard.gradient, piece, block)
        take_in(momentum, decay, gradient, _scales_of(shard, piece, block), shard, tiles)
    else:
        if shard.scales:
            scaled = floats(scratch_row(scratch, 4))
            copy_rows(scaled, step, source, stride, height, width, decay, decay)
            fetch_rows(shifted(source, width), stride, height, width)
            for row in range(height):
                tiles[1][row] = sum_of_squares(shifted(scaled, row * step), width)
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

            for i in range(piece.keep):
                values[i] = momentum[chosen[i]]
            largest = largest_of(values, piece.keep)
            at = payload + piece.at + block * piece.record_bytes
            write_positions(write_values(at, values, piece.keep, piece.bits, places), scratch_row(scratch, 3), piece)
            for i in range(piece.keep):
                momentum[chosen[i]] -= subtract * values[i]
            if 0 < largest < _FADED and decay < 1:
                clear(momentum, entries)
    return 0


@jit
def _divisor(replicas: int, merge: int, of_sum: Any, of_each: Any) -> Any:
    """From the squares of the summed coefficients, and those of each replica's."""
    if merge == _AGREEMENT and replicas > 1:
        return np.sqrt(np.float32(replicas) * max(np.float32(1), of_sum / max(of_each, FADED)))
    return np.float32(replicas)


@jit
def _add(tile: Pointer, sent: tuple[Pointer, Pointer, int], dense: bool, halves: Pointer) -> None:
    if dense:
        add_to_slabs(tile, *sent)
    else:
        add_to_folded(tile, sent, halves)


def apply_blocks(
    pieces: Array, scratch: Array, shards: Array, payloads: int, replicas: int, gap: int, dct: int, merge: int
) -> int:
    """Payloads lie `gap` bytes apart. Returns 1, and stops, at a record that is not well formed."""
    tiles = floats(scratch_row(scratch, 0)), floats(scratch_row(scratch, 1))
    values, positions, touched = tiles[1], ints(scratch_row(scratch, 2)), ints(scratch_row(scratch, 3))
    # These two rows come zeroed, and every block leaves them so.
    senders, sums = ints(scratch_row(scratch, 4)), floats(scratch_row(scratch, 5))
    for piece in pieces:
        shard, height, width, step = shards[piece.shard], piece.height, piece.width, tile_stride(piece.width)
        keep, full = piece.keep, dct and height == SIDE and width == SIDE
        dense = full and replicas * keep > _FEW
        # Then the coefficients are added up in the tile, and divided once they are inverted.
        # Under `sign`, which goes with the other merges, coefficients that cancel must leave an exact zero.
        in_tile = full and (replicas == 1 or merge == _AGREEMENT or (dense and merge != _SENDERS))
        halves = shifted(floats(piece.basis_along), 2 * SIDE * SIDE)
        for block in range(piece.down * piece.across):
            tile, corner, found, squares = tiles[0], _corner(piece, block), 0, np.float32(0)
            ahead = _ahead(shard.weight, piece, block)
            clear(tile, height * step)
            for replica in range(replicas):
                at = payloads + replica * gap + piece.at + block * piece.record_bytes
                at = read_values(at, values, keep, piece.bits)
                if not (all_finite(values, keep) and read_positions(at, positions, piece)):
                    return 1
                if merge == _AGREEMENT:
                    squares += sum_of_squares(values, keep)
                if in_tile:
                    _add(tile, (positions, values, keep), dense, halves)
                    continue
                for i in range(keep):
                    if values[i] != 0:
                        position = touched[found] = positions[i]
                        found += senders[position] == 0
                        senders[position] += 1
                        sums[position] += values[i]

            for i in range(found):
                position = touched[i]
                values[i] = sums[position] / np.float32(senders[position]) if merge == _SENDERS else sums[position]
                sums[position], senders[position] = 0, 0
            if merge != _SENDERS and found:
                divisor = _divisor(replicas, merge, sum_of_squares(values, found), squares)
                for i in range(found):
                    values[i] /= divisor

            divisor = np.float32(1)
            if full:
                _add(tile, (touched, values, found), dense, halves)
                rest = tile, tiles[1], ahead, piece.stride
                of_sum = invert_slabs(*rest) if dense else unfold(*rest)
                divisor = _divisor(replicas, merge, of_sum, squares) if in_tile else divisor
            else:
                fetch_rows(shifted(floats(shard.weight), corner + width), piece.stride, height, width)
                for i in range(found):
                    row = touched[i] // SIDE if width == SIDE else np.int64(np.uint32(touched[i]) // np.uint32(width))
                    if dct:
                        add_coefficient(
                            tile, row, touched[i] - row * width, values[i], width, floats(piece.basis_along)
                        )
                    else:
                        tile[touched[i] + row * (step - width)] = values[i]
            if dct and height == SIDE and step == SIDE:
                invert_columns(tile, width, np.float32(1) / divisor, ahead, piece.stride)
            elif dct:
                tile = multiply_columns(tiles, height, width, floats(piece.basis_down))
            clear_unmarked(shard, corner, piece.stride, tile, step, height, width)
            update(shard, corner, piece.stride, tile, step, height, width)
    return 0
