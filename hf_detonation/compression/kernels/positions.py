"""Where the index-free replicators sample a span. The CPU kernel and the torch back end run this very code.

Every pattern sends each position within `ceil(entries / keep)` exchanges.
"""

from typing import Any

SLICING, STRIDING, RANDOM = range(3)
_LOW_31 = (1 << 31) - 1


def phase_of(pattern: int, entries: int, keep: int, key: int, exchange_index: int) -> tuple[int, int, int]:
    """The numbers that `position` needs in one exchange: the mean gap times 2^32, an offset, and a salt."""
    period = (entries + keep - 1) // keep
    offset = exchange_index % entries * keep % entries if pattern == SLICING else exchange_index % period
    return (
        ((entries << 32) + keep - 1) // keep,
        offset,
        (key + exchange_index // period % _LOW_31 * 0x3C6EF372) & _LOW_31,
    )


def position(pattern: int, i: Any, entries: int, gap: int, offset: int, salt: Any) -> Any:
    """The position of the `i`-th value. The span is divided into `keep` cells, as evenly as can be."""
    cell = i if pattern == SLICING else i * gap >> 32
    if pattern != RANDOM:
        return cell + offset - entries * (cell + offset >= entries)
    # One position per cell. It starts each period at a random place, and goes round the cell from there.
    size = ((i + 1) * gap >> 32) - cell
    mixed = (i + salt) * 0x2C1B3C6D & _LOW_31
    mixed = (mixed ^ mixed >> 15) * 0x297A2D39 & _LOW_31
    mixed = (mixed ^ mixed >> 12) * 0x2C1B3C6D & _LOW_31
    place = (mixed * size >> 31) + offset
    return cell + place - size * (place >= size)
