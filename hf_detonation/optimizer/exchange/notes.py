"""The notes that ride in the first payload of an exchange. The replicas' notes are merged by OR.

They hold a bit for each tensor that had a gradient, two flags, and a bit for each row. What concerns whole matrices
follows: for each a bit per column, and then a `Verdict`. The processes of a node have that part alike, so each sends an
equal share of it. Where the link adds payloads up, each bit is a float.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ...compression.splice import Runs
from ...compression.tiling import rows_of
from ...distributed.channel import Channel
from ..state.state_kinds import VERDICT_BITS
from ..trained_params import TrainedParam

# Whether the part on matrices can be skipped, and whether a node is catching up with the sender.
_FLAGS = 2


class News(NamedTuple):
    """What the notes of all replicas say together."""

    idle: list[int]
    rows: Mapping[int, np.ndarray]
    columns: Mapping[int, np.ndarray]
    """With the verdicts, and with zeros in the shares of the node's other processes. It is empty in most exchanges."""


class Notes:
    def __init__(self, params: Mapping[int, TrainedParam], summed: bool, replica: Channel) -> None:
        self._params, self._summed = params, summed
        marked = {number: param for number, param in params.items() if "marks" in param.state}
        rows = {number: len(param.state["marks"]) for number, param in marked.items()}
        self._rows, self._first_shared = _places(rows, len(params) + _FLAGS)
        lengths = {number: param.columns + VERDICT_BITS for number, param in marked.items() if param.columns}
        self._columns, self._whole = _places(lengths, 0)
        share = rows_of(self._whole, replica.index, replica.size)
        self._share, self._bits = slice(share.start, share.stop), self._first_shared + len(share)
        self.nbytes = _bytes_of(self._bits, summed)

    @property
    def runs(self) -> Runs:
        """Tells the link where this process's bits lie among those of its node."""
        rows = [((n, self._params[n].first_row), own.stop - own.start) for n, own in self._rows.items()]
        share = (-2, self._share.start), self._bits - self._first_shared
        return [((-1,), len(self._params) + _FLAGS), *rows, share]

    def write(
        self,
        present: Collection[int],
        rows: Mapping[int, np.ndarray],
        columns: Mapping[int, np.ndarray],
        is_followed: bool,
    ) -> np.ndarray:
        """`columns` has all matrices or none."""
        bits = np.zeros(self._bits, dtype=bool)
        bits[: len(self._params) + _FLAGS] = [*(number in present for number in self._params), not columns, is_followed]
        for number, own in rows.items():
            bits[self._rows[number]] = own
        if columns:
            bits[self._first_shared :] = np.concatenate([columns[number] for number in self._columns])[self._share]
        notes = bits.astype(np.float32).view(np.uint8) if self._summed else np.packbits(bits, bitorder="little")
        return np.pad(notes, (0, self.nbytes - len(notes)))

    def read(self, notes: np.ndarray) -> News:
        """`notes` has a row per replica, or is their sum."""
        if self._summed:
            bits = notes[0].view(np.float32) != 0
        else:
            bits = np.unpackbits(np.bitwise_or.reduce(notes), bitorder="little") != 0
        *present, skips_matrices, is_followed = bits[: len(self._params) + _FLAGS].tolist()
        idle, columns = [number for number, flag in zip(self._params, present, strict=True) if not flag], {}
        if not skips_matrices:
            whole = np.zeros(self._whole, dtype=bool)
            whole[self._share] = bits[self._first_shared : self._bits]
            whole[[own.stop - 1 for own in self._columns.values()]] = is_followed  # a verdict's last flag
            columns = {number: whole[own] for number, own in self._columns.items()}
        return News(idle, {number: bits[own] for number, own in self._rows.items()}, columns)


def notes_bytes(tensors: int, rows: int, columns: Iterable[int], shard: int, shards: int, summed: bool) -> int:
    """Those of a process that has so many marked `rows`, if the matrices with marks have so many `columns`."""
    share = rows_of(sum(each + VERDICT_BITS for each in columns), shard, shards)
    return _bytes_of(tensors + _FLAGS + rows + len(share), summed)


def _bytes_of(bits: int, summed: bool) -> int:
    return 4 * (bits if summed else -(-bits // 32))


def _places(lengths: Mapping[int, int], start: int) -> tuple[dict[int, slice], int]:
    """Lays runs end to end, and gives where the last one stops."""
    return {number: slice(start, start := start + length) for number, length in lengths.items()}, start
