"""Divides a block of the gradient by the running RMS of its rows and columns, as `contract.py` defines."""

from typing import Any

import numpy as np

from .lanes import Pointer, jit, shifted
from .rows import add_squares, clear, divide, sum_of, sum_of_squares
from .tables import FADED

_ZERO, _ONE = np.float32(0), np.float32(1)


@jit
def scale(tile: Pointer, step: int, height: int, width: int, scales: Pointer, shard: Any, spare: Pointer) -> None:
    """In place. The rows of `tile` are `step` apart, and `spare` is scratch."""
    keep, rest = shard.beta2, shard.rest2
    rows, columns = shifted(scales, 1), shifted(scales, 1 + height)
    row_sizes, inverses, sums = spare, shifted(spare, height), shifted(spare, 2 * height)
    seen = scales[0] = keep * scales[0] + rest
    for row in range(height):
        inverses[row] = sum_of_squares(shifted(tile, row * step), width)
    for row in range(height):
        mean = keep * rows[row] + rest * (inverses[row] / np.float32(width))
        mean = rows[row] = mean if mean >= FADED else _ZERO
        row_sizes[row] = np.sqrt(mean / seen)
        inverses[row] = _ONE / row_sizes[row] if mean > _ZERO else _ZERO

    clear(sums, width)
    for row in range(height):
        add_squares(sums, 0, shifted(tile, row * step), 0, 1, width, inverses[row], _ZERO)
    for column in range(width):
        mean = keep * columns[column] + rest * (sums[column] / np.float32(height))
        columns[column] = mean if mean >= FADED else _ZERO
    typical = max(sum_of(columns, width) / np.float32(width), FADED)
    for column in range(width):
        sums[column] = np.sqrt(columns[column] / typical)
    for row in range(height):
        divide(
            shifted(tile, row * step), 0, sums, 0, 1, width, row_sizes[row] * shard.damping, shard.eps * shard.damping
        )
