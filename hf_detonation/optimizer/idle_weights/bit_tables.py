"""Tables with a bit for each entry of a shard, and what the processes of a node find out about them together.

A table has the `marked_rows` of its shard. Each row is packed from the lowest bit up, and padded to whole bytes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...distributed.channel import Channel

# A word of 64 bits holds eight flags, a byte each. Multiplying by these two leaves, in its top byte, their bits or
# their sum. The second also copies a byte to all eight places, of each of which the third keeps another bit.
_TO_BITS, _EVERY_BYTE, _OWN_BIT = 0x0102040810204080, 0x0101010101010101, 0x8040201008040201 - (1 << 64)
# The bytes of a table that are unpacked at once. A CPU keeps them in its cache, and a GPU needs few launches.
_CPU_BYTES, _GPU_BYTES = 1 << 15, 1 << 22


class Extent(NamedTuple):
    """Where a tensor has had a gradient, or where a table has its bits."""

    rows: np.ndarray
    """For each row of this process, whether it has any."""
    columns: np.ndarray
    """The same for each column of the whole tensor."""
    entries: int
    area: int
    """The entries where those rows and columns cross. Both counts are sums over the node's processes."""

    @property
    def holes(self) -> float:
        """The share of the area that is left out."""
        return 1 - self.entries / self.area if self.entries < self.area else 0.0


def add_entries(table: Tensor, matrix: Tensor) -> None:
    """Set the bits of the entries that are not zero."""
    for bits, values in _in_parts(table, matrix):
        flags, padding = values.bool(), -values.shape[1] % 8
        words = _words(torch.nn.functional.pad(flags, (0, padding)) if padding else flags)
        bits.bitwise_or_(words.mul_(_TO_BITS).bitwise_right_shift_(56).to(torch.uint8).view(bits.shape))


def to_flags(table: Tensor, columns: int) -> Tensor:
    flags = table.new_empty((len(table), columns))
    for bits, own in _in_parts(table, flags):
        own.copy_(_unpack(bits)[:, :columns])
    return flags.view(torch.bool)


def crossing(rows: Tensor, columns: np.ndarray) -> Tensor:
    """Gives the table of the entries that lie in one of the rows and in one of the columns."""
    return rows.view(torch.uint8)[:, None] * to_device(np.packbits(columns, bitorder="little"), rows.device)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Copy the tensors to the host, which waits once for all of them."""
    return [each.numpy() for each in torch.cat(tuple(tensors)).cpu().split(list(map(len, tensors)))] if tensors else []


def survey(tables: Iterable[tuple[Tensor, int]], replica: Channel) -> list[Extent]:
    """Give the extent of each table, which comes with its number of columns. A collective of the node, if any."""
    counts, columns = [], []
    for table, length in tables:
        own, anywhere = [], table.new_zeros(length)
        for (bits,) in _in_parts(table):
            flags = _unpack(bits)
            anywhere |= flags.amax(0)[:length] if len(flags) else 0
            own.append(_words(flags).mul_(_EVERY_BYTE).bitwise_right_shift_(56).view(bits.shape).sum(1))
        counts.append(torch.cat(own))
        columns.append(anywhere)
    return extents(to_host(counts), to_host(columns), replica)


def extents(counts: Sequence[np.ndarray], columns: Sequence[np.ndarray], replica: Channel) -> list[Extent]:
    """Joins the processes' findings for some tensors: the entries in each row, and whether each column has any."""
    if not counts:
        return []
    numbers = np.array([(own.sum(dtype=np.int64), np.count_nonzero(own)) for own in counts], np.int64)
    columns, totals = join(columns, replica, numbers)
    return [
        Extent(own > 0, anywhere, entries, rows * int(anywhere.sum()))
        for own, anywhere, (entries, rows) in zip(counts, columns, totals.tolist(), strict=True)
    ]


def join(
    flags: Sequence[np.ndarray], replica: Channel, numbers: np.ndarray | None = None
) -> tuple[list[np.ndarray], np.ndarray]:
    """Gives the flags that any process of the node has set, and the sums of the processes' numbers."""
    numbers = np.zeros(0, np.int64) if numbers is None else numbers
    own = np.concatenate([numbers.ravel().view(np.uint8), np.packbits(np.concatenate(flags))])
    theirs, bits = np.split(replica.start_gather(torch.from_numpy(own)).wait().numpy(), [numbers.nbytes], axis=1)
    totals = np.frombuffer(theirs.tobytes(), np.int64).reshape(len(theirs), math.prod(numbers.shape)).sum(0)
    anywhere = np.unpackbits(np.bitwise_or.reduce(bits)).view(bool)
    return np.split(anywhere, np.cumsum(list(map(len, flags))))[:-1], totals.reshape(numbers.shape)


def _in_parts(table: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, (_CPU_BYTES if table.is_cpu else _GPU_BYTES) // table.shape[1])
    return zip(*(each.split(rows) for each in (table, *others)), strict=True)


def _unpack(table: Tensor) -> Tensor:
    """Gives a byte of 0 or 1 for each bit, those of the padding included."""
    spread = table.flatten().long().mul_(_EVERY_BYTE).bitwise_and_(_OWN_BIT)
    return spread.view(torch.uint8).view(len(table), 8 * table.shape[1]).clamp_(max=1)


def _words(flags: Tensor) -> Tensor:
    return flags.flatten().view(torch.int64) if flags.numel() else flags.new_empty(0, dtype=torch.int64)
