"""Finds a block's largest coefficients by counting against thresholds, without sorting."""

import triton
import triton.language as tl

from .bits import LANES, count_ones, nth_one
from .butterfly import SIDE

# Floats that are not negative sort as their bits do, and the bits are close to a logarithm. In those units:
_HALVING = tl.constexpr(2.0**20)  # about how far a threshold rises to halve the count
_GUESSES = tl.constexpr(14)  # after these, bisection bounds the search
_INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def _reaches(sizes: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """`threshold` is the bits of a float. A NaN reaches any, so that it is sent, and refused."""
    return ~(sizes < threshold.to(tl.float32, bitcast=True))


@triton.jit
def _threshold(sizes: tl.tensor, keep: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A threshold, and how many of the sizes that equal it are to be taken, or -1 for all."""
    low, high = tl.full((), 0, tl.int32), tl.full((), _INFINITY, tl.int32)
    from_low, from_high = low + SIDE * SIDE, low
    wanted = tl.log2(keep + 0.5)
    # About 44 entries lie above the typical maximum of a column. Guesses only steer: any would give the same result.
    guess, step = tl.sum(tl.max(sizes, 0).to(tl.int32, bitcast=True) >> 6), (5.5 - wanted) * _HALVING
    passes, reach = low, tl.full((), 1.5 * _HALVING, tl.float32)
    while (from_low != keep) & (high - low > 1):
        move = tl.minimum(tl.maximum(step, -1e9), 1e9).to(tl.int32)
        guess += tl.minimum(tl.maximum(move, low + 1 - guess), high - 1 - guess)
        guess = tl.where(passes < _GUESSES, guess, low + (high - low) // 2)
        # Counted in floats, of which a GPU adds twice as many per cycle.
        count = tl.sum(tl.sum(_reaches(sizes, guess).to(tl.float32), 0)).to(tl.int32)
        enough = count >= keep
        low, from_low = tl.where(enough, guess, low), tl.where(enough, count, from_low)
        high, from_high = tl.where(enough, high, guess), tl.where(enough, from_high, count)
        # Interpolate in the logarithm of the count; until both ends come from counts, stride ever further.
        slope = (high - low) / tl.log2((from_low + 0.5) / (from_high + 0.5))
        step = (tl.log2(count + 0.5) - wanted) * tl.where((low > 0) & (high < _INFINITY), slope, reach)
        passes, reach = passes + 1, 2 * reach
    return low, tl.where(from_low == keep, -1, keep - from_high)


@triton.jit
def _bitmap(sizes: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Of the sizes from `threshold` up. A thread packs its column, and warps transpose squares of 32 x 32 bits."""
    bit = tl.full((), 1, tl.uint32) << tl.arange(0, 32).to(tl.uint32)
    words = tl.sum(tl.where(tl.reshape(_reaches(sizes, threshold), (2, 32, SIDE)), bit[None, :, None], 0), 1)
    words, lane = tl.reshape(words, (2, 2, 32)), tl.broadcast_to(tl.arange(0, 32)[None, None, :], (2, 2, 32))
    for level in tl.static_range(5):
        other = tl.gather(words, lane ^ (1 << level), 2)
        even = tl.full((), 0xFFFFFFFF // ((1 << (1 << level)) + 1), tl.uint32)  # 0x55555555, 0x33333333, ...
        words = tl.where(
            lane & (1 << level) == 0,
            (words & even) | ((other & even) << (1 << level)),
            ((other >> (1 << level)) & even) | (words & (even << (1 << level))),
        )
    return tl.reshape(tl.permute(words, (0, 2, 1)), (LANES,))


@triton.jit
def select(tile: tl.tensor, keep: tl.tensor, positions: tl.tensor) -> None:
    """Store the ascending positions of the `keep` largest magnitudes. Ties go to the lowest position.

    A smaller block lies flat at the start of `tile`. The zeros after it lose every tie.
    """
    sizes = tl.abs(tile)
    threshold, ties = _threshold(sizes, keep)
    words = _bitmap(sizes, threshold)
    if ties >= 0:
        above = _bitmap(sizes, threshold + 1)
        tied = words ^ above
        room = ties - tl.cumsum(count_ones(tied)) + count_ones(tied)
        last = nth_one(tied, room).to(tl.uint32)
        first_few = tied & ((tl.full((), 1, tl.uint32) << last) - 1)
        words = above | tl.where(room >= count_ones(tied), tied, tl.where(room > 0, first_few, 0))
    ones = count_ones(words)
    params = positions + (tl.cumsum(ones) - ones)
    for taken in range(tl.max(ones)):
        rest = words & (words - 1)
        tl.store(params + taken, 32 * tl.arange(0, LANES) + count_ones((words ^ rest) - 1), taken < ones)
        words = rest
