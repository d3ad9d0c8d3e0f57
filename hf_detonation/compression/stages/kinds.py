"""The records of a merged payload, and when it pays to make one."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from .. import wire
from ..buckets import Piece

# A sum has more large coefficients than its terms.
_WIDER = 2
# Values without positions have no error memory, since the next exchange may send other positions.
_LEAST_BITS = 4
# The second stage is one more trip over the link. This many bytes take 20 ms at 100 Mbit/s.
_LEAST_SAVED_BYTES, _LEAST_SAVED_SHARE = 1 << 18, 0.25
# From here on even a small model gains, since a replica no longer decodes the payload of every other.
_MANY_REPLICAS = 8


class Kind(NamedTuple):
    """Of record: `keep` values of so many `bits`."""

    entries: int
    """Of its block, or 0 for values without positions."""
    keep: int
    bits: int

    @property
    def record(self) -> wire.Record:
        return wire.block_record(self.keep, self.bits, self.entries) if self.entries else wire.Record(*self[1:])

    @property
    def merged(self) -> "Kind":
        """What an owner makes of such records."""
        if self.entries:
            return self._replace(keep=min(_WIDER * self.keep, self.entries))
        return self._replace(bits=max(self.bits, _LEAST_BITS))


Runs = tuple[tuple[int, Kind], ...]
"""A payload's records in their order: how many of a kind lie together."""


def runs_in(table: Iterable[Sequence[int]]) -> Runs:
    """From the rows that `inspection.runs_of` gives."""
    grouped = groupby(table, lambda row: Kind(*map(int, row[2:5])))
    return tuple((sum(int(row[0]) for row in rows), kind) for kind, rows in grouped)


def as_merged(part: Any) -> Any:
    """A piece or a span as it is in the merged payload."""
    if not isinstance(part, Piece):
        return part._replace(bits=Kind(0, part.keep, part.bits).merged.bits)
    block = part.block
    return part._replace(block=block._replace(keep=Kind(block.height * block.width, *block[2:]).merged.keep))


def bytes_of(parts: Sequence[Any]) -> tuple[int, int]:
    """Of their records: as a replica sends them, and merged."""
    return sum(part.nbytes for part in parts), sum(as_merged(part).nbytes for part in parts)


def bytes_in_stages(payload_bytes: int, merged_bytes: int, replicas: int) -> int:
    """What a replica sends: all of its payload but its own range, and that range merged to each of the others."""
    return (payload_bytes + merged_bytes) * (replicas - 1) // replicas


def stages_pay(payload_bytes: int, merged_bytes: int, replicas: int, chosen: bool | None = None) -> bool:
    """For a whole replica's bytes. No clock has a say, so that a run is repeatable. `chosen` is the user's wish."""
    if replicas == 1 or not payload_bytes or chosen is not None:
        return replicas > 1 and payload_bytes > 0 and bool(chosen)
    direct = payload_bytes * (replicas - 1)
    saved = direct - bytes_in_stages(payload_bytes, merged_bytes, replicas)
    return saved >= _LEAST_SAVED_SHARE * direct and (saved >= _LEAST_SAVED_BYTES or replicas >= _MANY_REPLICAS)
