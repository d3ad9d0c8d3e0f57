"""How blocks tile a whole tensor, and which of a replica's processes owns each.

A band is a row of blocks. It belongs to the process whose shard holds its first row, so each process owns one run of
the tensor's first axis, and the replica sends the same blocks for any shard size. Checkpoints depend on this.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Shape = Sequence[int]
# A tensor of three axes whose last two are this long is a stack of matrices, such as experts. A convolution's are not.
_LEAST_STACKED_SIDE = 16


def is_stack(shape: Shape) -> bool:
    return len(shape) == 3 and min(shape[1:]) >= _LEAST_STACKED_SIDE


def fold(shape: Shape) -> tuple[int, int]:
    """A tensor of any rank as a matrix. A vector or a scalar is one row. A stack's matrices lie below each other."""
    if is_stack(shape):
        return shape[0] * shape[1], shape[2]
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def marked_rows(shape: Shape) -> tuple[int, int]:
    """As `fold`, for the rows that stay put until they get a gradient. Each entry of a vector is one."""
    return fold(shape) if len(shape) > 1 else (math.prod(shape), 1)


def count_blocks(shape: Shape, chunk: int) -> int:
    stacked, (rows, columns) = (shape[0], shape[1:]) if is_stack(shape) else (1, fold(shape))
    return stacked * -(-rows // chunk) * -(-columns // chunk)


def rows_of(rows: int, shard: int, shards: int) -> range:
    """As FSDP cuts them."""
    each = -(-rows // shards)
    return range(min(rows, shard * each), min(rows, (shard + 1) * each))


def held_rows(shard: Any) -> range:
    """The rows of a `DTensor` that this process holds."""
    return rows_of(len(shard), shard.device_mesh.get_local_rank(), shard.device_mesh.size())


class Ownership(NamedTuple):
    """One process's runs of a tensor's first axis."""

    held: range
    """Its shard."""
    inside: range
    """The bands that lie within its shard."""
    straddling: range
    """The band that begins in its shard and ends in a later one, if there is one."""

    @property
    def lent(self) -> range:
        """The start of its shard, which lies in a band of an earlier process."""
        return range(self.held.start, min(self.inside.start, self.held.stop))

    @property
    def kept(self) -> range:
        """The end of its shard, which lies in its straddling band."""
        return range(self.straddling.start, max(self.straddling.start, self.held.stop))

    @classmethod
    def of(cls, shape: Shape, chunk: int, shard: int, shards: int) -> "Ownership":
        """With a `chunk` of 1, each process owns its shard."""
        held, band = rows_of(shape[0], shard, shards), 1 if is_stack(shape) else chunk
        start, stop = (min(shape[0], row + -row % band) for row in (held.start, held.stop))
        middle = stop if stop == held.stop else max(start, held.stop - held.stop % band)
        return cls(held, range(start, middle), range(middle, stop))
