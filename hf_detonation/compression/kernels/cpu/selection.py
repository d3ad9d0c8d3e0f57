"""The largest magnitudes of a block, found by counting instead of sorting.

Magnitudes are compared as the integers that `magnitude` gives. Arrays are padded with zeros to whole masks.

First the values that reach a **floor** are listed, and then the threshold is searched among those few. Neighbouring
blocks have similar thresholds, so each tries a floor just below the last one. That changes only the speed.

Meanwhile the memory would be idle, so the momentum at the address `following` is prefetched: half of a block in fp32
while listing, and the other half in eight parts, here and in `sending.py`. Larger bursts are slower.
"""

import numpy as np

from ..contract import SIDE
from .bit_lists import list_bits
from .formats import FP32
from .lanes import (
    LANES,
    MASK_BITS,
    Pointer,
    bits_of,
    count_bits,
    fetch,
    jit,
    lowest_bit,
    magnitude,
    mask_at_least,
    round_up,
    shifted,
    splat,
    store,
)
from .records import largest_of
from .rows import accumulate_one_row, column_maxima, sum_of

Listed = tuple[int, int]
"""A floor, and how many values reach it, or `UNLISTED`."""
NO_FLOOR, UNLISTED = 0x7F800000, -1  # the first is infinity
_A_SIXTEENTH = 4 << 23  # what dividing by 16 takes from the bits of a float
_MARGIN = 1 << 20  # takes 6% to 12% from a float
_INTERPOLATIONS = 8


@jit
def fetch_part(following: int, length: int, part: int) -> None:
    """Prefetch one of the eight parts."""
    nbytes = length * FP32 // 16
    fetch(following + (8 + part) * nbytes, nbytes)


@jit
def pad(values: Pointer, length: int) -> None:
    """Needs room for a mask's worth beyond `length`."""
    for i in range(length, length + MASK_BITS, LANES):
        store(values, i, splat(np.float32(0)))


@jit
def _count_at_least(sizes: Pointer, length: int, threshold: int) -> int:
    count = 0
    for start in range(0, length, MASK_BITS):
        count += count_bits(mask_at_least(sizes, start, threshold))
    return count


@jit
def _logarithm(count: int) -> int:
    """Roughly, and in no particular unit: the bits of a float grow like its logarithm."""
    return bits_of(np.float32(2 * count + 1))


@jit
def _either(condition: bool, one: int, other: int) -> int:
    """A branch here would be a coin toss."""
    return other + (one - other & -int(condition))


@jit
def _threshold(sizes: Pointer, length: int, low: int, guess: int, least: int, most: int) -> tuple[int, int]:
    """Give a threshold from `low` up that `least` to `most` sizes reach; failing that, the highest that `least` reach.

    Also give how many reach it. `low` counts as reached by all. The logarithm of the count falls about evenly, so the
    tries after the `guess` interpolate. Ties can defeat that, so later ones halve.
    """
    high, reached, middle, tries = largest_of(sizes, length) + 1, length, guess, 0
    wanted = _logarithm((least + most) >> 1)
    over, under = _logarithm(length) - wanted, wanted - _logarithm(0)
    while high - low > 1:
        middle = max(low + 1, min(middle, high - 1))
        count = _count_at_least(sizes, length, middle)
        if np.uint64(count - least) <= np.uint64(most - least):
            return middle, count
        miss, above, tries = _logarithm(count) - wanted, count > most, tries + 1
        low, over, reached = _either(above, middle, low), _either(above, miss, over), _either(above, count, reached)
        high, under = _either(above, high, middle), _either(above, under, -miss)
        if tries < _INTERPOLATIONS:
            middle = low + int(np.float32(high - low) * np.float32(over) / np.float32(over + under))
            middle = max(middle, high - _A_SIXTEENTH)  # most blocks span far less than floats can
        else:
            middle = (low + high) >> 1
    return low, reached


@jit
def _floor(values: Pointer, length: int, keep: int, maxima: Pointer) -> int:
    """A threshold above zero that the chosen values all reach, unless they are zero, and that few others do.

    If `keep` groups have a maximum that reaches it, so do `keep` values. The number of groups is odd, so that
    each group crosses the columns where a gradient's energy gathers. A few last values are in none.
    """
    groups = round_up(3 * keep, MASK_BITS) - 1
    if 2 * groups > length:
        return 1
    for group in range(0, groups, MASK_BITS):
        rows = np.uint32(length - group - MASK_BITS) // np.uint32(groups) + 1
        column_maxima(shifted(maxima, group), shifted(values, group), groups, rows)
    maxima[groups] = 0  # that would be the first group again
    guess = magnitude(sum_of(maxima, groups + 1) / np.float32(groups))
    return _threshold(maxima, groups + 1, 1, guess, keep, keep + keep // 4)[0]


@jit
def _drop_last_ties(sizes: Pointer, length: int, threshold: int, surplus: int) -> None:
    """Clear the last `surplus` sizes of those that equal the threshold."""
    start = round_up(length, MASK_BITS)
    while surplus:
        start -= MASK_BITS
        tied = mask_at_least(sizes, start, threshold) & ~mask_at_least(sizes, start, threshold + 1)
        for _ in range(count_bits(tied) - surplus):
            tied &= tied - 1
        while tied:
            sizes[start + lowest_bit(tied)] = 0
            tied, surplus = tied & tied - 1, surplus - 1


@jit
def _list_more(values: Pointer, start: int, listed: Listed, places: Pointer, following: int) -> Listed:
    fetch(following + start * FP32 // 2, MASK_BITS * FP32 // 2)
    return listed[0], list_bits(places, listed[1], mask_at_least(values, start, listed[0]), start)


@jit
def _list(values: Pointer, length: int, floor: int, places: Pointer, following: int) -> Listed:
    listed = floor, 0
    for start in range(0, length, MASK_BITS):
        listed = _list_more(values, start, listed, places, following)
    return listed


@jit
def accumulate_and_list(
    momentum: Pointer, decay: float, gradient: Pointer, floor: int, places: Pointer, following: int
) -> Listed:
    """Decay a full block's momentum and add its gradient. List the `places` that then reach the floor, for `select`."""
    listed = floor, 0
    for start in range(0, SIDE * SIDE, MASK_BITS):
        accumulate_one_row(shifted(momentum, start), decay, shifted(gradient, start))
        listed = _list_more(momentum, start, listed, places, following)
    return listed


@jit
def select(
    values: Pointer,
    length: int,
    keep: int,
    listed: Listed,
    chosen: Pointer,
    spare: Pointer,
    places: Pointer,
    following: int,
) -> int:
    """Write to `chosen` the ascending positions of the `keep` largest magnitudes. Ties go to the lowest position.

    `places` holds those that were `listed`, and `spare` is scratch. All three need room for a mask's worth more. Give
    a floor for the next block.
    """
    if listed[1] == UNLISTED:
        listed = _list(values, length, listed[0], places, following)
    if not keep <= listed[1] <= 4 * keep:
        listed = _list(values, length, _floor(values, length, keep, spare), places, following)

    floor, found = listed
    if found <= keep:  # all of them, and the first zeros to make up the number
        zeros, taken = keep - found, 0
        for i in range(keep):
            if zeros and (taken == found or places[taken] != i):
                chosen[i] = i
                zeros -= 1
            else:
                chosen[i] = places[taken]
                taken += 1
        return floor

    fetch_part(following, length, 0)
    for i in range(found):
        spare[i] = abs(values[places[i]])
    pad(spare, found)
    fetch_part(following, length, 1)
    (threshold, reached), taken = _threshold(spare, found, floor, floor + _MARGIN, keep, keep), 0
    fetch_part(following, length, 2)
    _drop_last_ties(spare, found, threshold, reached - keep)
    for start in range(0, found, MASK_BITS):
        taken = list_bits(chosen, taken, mask_at_least(spare, start, threshold), start)
    for i in range(keep):
        chosen[i] = places[chosen[i]]
    return max(threshold - _MARGIN, 1)
