"""The DCT for blocks of 64 x 64, which hold nearly all entries of a large model.

A block's rows lie far apart, and no processor foresees a walk down them. So the blocks go by fours, and while one is
transformed, a quarter of the rows of the next four is prefetched. `ahead` is the start of that quarter. The next
block's momentum is prefetched by `selection.py`, so that the memory is not idle then.
"""

from typing import Any

from ..contract import SIDE
from .lanes import LANES, WIDE, Pointer, jit, shifted
from .passes import COLUMNS, ROWS, RUN, Ahead, forward_pass, turn, turn_and_divide
from .rows import copy_eight_rows
from .scaling import measure

TOGETHER = RUN // SIDE


@jit
def transform(gradient: tuple[int, int, Ahead], scales: Pointer, shard: Any, scratch: tuple[Pointer, Pointer]) -> None:
    """Scale and transform a block of the `gradient` into the first tile. That has its address, stride and `ahead`."""
    (source, stride, ahead), (tile, sizes), size = gradient, scratch, shard.gradient_size
    for row in range(0, SIDE, LANES):
        copy_eight_rows(shifted(tile, row * SIDE), source + row * stride * size, size, stride, shifted(sizes, row))
    if shard.scales:
        turn_and_divide(tile, sizes, shifted(sizes, SIDE), measure(tile, SIDE, SIDE, SIDE, scales, shard, sizes))
    else:
        turn(tile, SIDE)
    ahead = forward_pass(tile, ROWS, SIDE, ahead)
    turn(tile, SIDE)
    forward_pass(tile, COLUMNS, SIDE, ahead)


@jit
def place_turned(positions: Pointer, count: int) -> None:
    """Give positions in a block the places that they have in a turned tile."""
    for i in range(count):
        swap = (positions[i] >> 6 ^ positions[i]) & WIDE - 1
        positions[i] ^= swap << 6 | swap
