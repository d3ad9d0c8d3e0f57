"""An exchange between whole nodes, which may have unequal numbers of processes.

Blocks tile the whole tensor, so a node's records are the same however it is sharded: the gateway only sorts them. Other
replicators work on a shard. For them a tensor is cut into cells wherever any node's shards end, and each cell takes the
place of a shard. A message holds the records of a run of tensors or cells, then the notes if it is the first, and
then the first two words of the trailer.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compression import inspection, stages, wire
from ...compression.buckets import Bucket, Piece, Whole, fill
from ...compression.kernels.contract import Kernel, Shard, Shards
from ...compression.splice import Runs, Splice
from ...compression.tiling import Shape, rows_of
from ...distributed.channel import Transfer, rows_per_part
from ...distributed.topology import Topology
from ...elastic.gateway.channels import Link
from ...elastic.gateway.lanes import Route
from ...elastic.gateway.screening import Screening
from ...elastic.gateway.staged_rounds import is_merged
from ...replicators import BucketReplicator
from ...replicators.index_free import IndexFree
from ...replicators.top_k import TopK
from ..trained_params import TrainedParam
from .exchange import Exchange
from .node_staging import TOLD_BYTES, NodeStages
from .staging import Staging

# A message is never cut inside a cell, so this bounds the dense ones.
_CELL_ENTRIES = 1 << 21


class _Cell(NamedTuple):
    number: int
    rows: slice | None
    """Of this process's shard; `None` for a scalar."""


class _Message:
    """How the processes' payloads of one bucket become the node's message, and the nodes' messages their rows."""

    def __init__(self, records: Sequence[Runs], notes: Sequence[Runs], payload_sizes: Sequence[int]) -> None:
        self._records, self._notes, self.payload_sizes = Splice(records), Splice(notes), payload_sizes
        self.notes_bytes = wire.whole_bytes(self._notes.size)
        self.size = self._records.size + self.notes_bytes + TOLD_BYTES

    def join(self, payloads: list[Tensor]) -> Tensor:
        arrays, message = [payload.numpy() for payload in payloads], np.empty(self.size, np.uint8)
        self._records.join(arrays, message)
        bits = np.empty(self._notes.size, np.uint8)
        notes = [np.unpackbits(self._notes_in(own, process), bitorder="little") for process, own in enumerate(arrays)]
        self._notes.join(notes, bits)
        message[self._records.size : -TOLD_BYTES] = np.packbits(bits, bitorder="little")
        message[-TOLD_BYTES:] = arrays[0][-wire.TRAILER_BYTES :][:TOLD_BYTES]
        return torch.from_numpy(message)

    def split(self, messages: Mapping[str, Tensor], process: int) -> Tensor:
        rows = np.zeros((len(messages), self.payload_sizes[process]), np.uint8)
        bits = np.empty(self._notes.sizes[process], np.uint8)
        for row, message in zip(rows, map(Tensor.numpy, messages.values()), strict=True):
            self._records.split(message, process, row)
            notes = np.unpackbits(message[self._records.size : -TOLD_BYTES], bitorder="little")
            self._notes.split(notes, process, bits)
            self._notes_in(row, process)[: wire.whole_bytes(len(bits))] = np.packbits(bits, bitorder="little")
            row[-wire.TRAILER_BYTES :][:TOLD_BYTES] = message[-TOLD_BYTES:]
        return torch.from_numpy(rows).view(-1)

    def _notes_in(self, payload: np.ndarray, process: int) -> np.ndarray:
        return payload[wire.payload_bytes(self._records.sizes[process]) - wire.TRAILER_BYTES : -wire.TRAILER_BYTES]


class NodeExchange(Exchange):
    """Building it is a collective of the node."""

    link: Link

    def __init__(
        self,
        params: Mapping[int, TrainedParam],
        kernel: Kernel,
        topology: Topology,
        staging: Staging,
        sizes: Sequence[int],
    ) -> None:
        """`sizes` are those of `Terms`."""
        self._topology, self._sizes = topology, sizes
        self._layouts: list[list[Any]] = []
        self._cells: dict[int, _Cell] = {}
        self._cells_so_far = 0
        super().__init__(params, kernel, topology, staging)
        self._messages = self._describe(dict(enumerate(bucket for _, bucket in self.buckets)))
        self._merged_messages = self._describe(self._merged)
        layouts = list(zip(*topology.replica.gather_json(self._layouts), strict=True))
        tables = list(map(_table_of, layouts))
        self.screenings = list(map(Screening, tables * 2))
        """For each bucket's messages, and then for each one's parts in stages."""
        self._stages: dict[int, NodeStages] = {}
        for index in () if topology.replica.index else self._merged:
            identity = sorted({key[0] for own in layouts[index] for key, _ in own}), stages.runs_in(tables[index])
            merger = staging.merger(self.buckets[index][0], identity)
            self._stages[index] = NodeStages(
                tables[index], self._messages[index].notes_bytes, merger, self.screenings[len(tables) + index]
            )
        self._sent = [index for index, (replicator, _) in enumerate(self.buckets) if not replicator.silent]
        self.rounds = len(self._sent)

    @property
    def mergers(self) -> list[stages.Merger]:
        return [each.merger for each in self._stages.values()]

    def predicted_bytes(self, replicas: int) -> int:
        if self._topology.replica.index:
            return 0
        staged = self._stages if self.in_stages(replicas) else {}
        return sum(
            staged[index].ranges_among(stages.Seats.full(replicas)).bytes_sent_by(self.link.index)
            if index in staged
            else self._messages[index].size * (replicas - 1)
            for index in self._sent
        )

    def history_bytes(self, replicas: int) -> int:
        """What a node that follows the run must get of one exchange."""
        merged = self._merged_messages if self.in_stages(replicas) else {}
        return sum(merged[at].size if at in merged else self._messages[at].size * replicas for at in self._sent)

    def _describe(self, buckets: Mapping[int, Bucket[Any]]) -> dict[int, _Message]:
        """A collective of the node."""
        notes = self.marks.notes
        own = [
            (
                [(self._key_of(part), part.nbytes) for part in bucket.parts],
                [] if index else notes.runs,
                bucket.payload_bytes + notes.nbytes * (not index),
            )
            for index, bucket in buckets.items()
        ]
        everyone = zip(*self._topology.replica.gather_json(own), strict=True)
        return {index: _Message(*zip(*each, strict=True)) for index, each in zip(buckets, everyone, strict=True)}

    def _plan(self, replicator: BucketReplicator, shapes: Mapping[int, Shape]) -> Iterator[Bucket[Any]]:
        numbers = [number for number in shapes if number >= 0]
        if isinstance(replicator, TopK):
            wholes: dict[int, Shape] = {number: tuple(self.params[number].shape) for number in numbers}
            units = {number: {key: shapes[key] for key in (number, ~number) if key in shapes} for number in numbers}
        else:
            wholes, units = self._cut_into_cells(numbers, isinstance(replicator, IndexFree))
        sizes = [
            Whole(unit, math.prod(shape), sum(part.nbytes for part in self._parts(replicator, {unit: shape}, 1 << 30)))
            for unit, shape in wholes.items()
        ]
        for message in fill(sizes):
            own = {key: shape for unit in message.parts for key, shape in units[unit.shard].items()}
            parts = self._parts(replicator, own, self.kernel.piece_entries)
            parts.sort(key=lambda part: part.block if isinstance(part, Piece) else ())
            self._layouts.append([(self._key_of(part), inspection.runs_of(part)) for part in parts if part.nbytes])
            yield Bucket(tuple(parts))

    def _parts(self, replicator: BucketReplicator, shapes: Mapping[int, Shape], piece_entries: int) -> list[Any]:
        return [part for bucket in replicator.plan(shapes, piece_entries) for part in bucket.parts]

    def _key_of(self, part: Any) -> tuple[int, ...]:
        """Blocks go by tensor and size, and then row by row. A piece is always one run of that order."""
        if not isinstance(part, Piece):
            return part.shard, getattr(part, "start", 0)
        param = self.params[number := max(part.shard, ~part.shard)]
        own = param.ownership
        rows = param.held if own is None else own.straddling if part.shard < 0 else own.inside
        return number, part.block.height, part.block.width, rows.start, part.row, part.column

    def _cut_into_cells(
        self, numbers: Sequence[int], bounded: bool
    ) -> tuple[dict[int, Shape], dict[int, dict[int, Shape]]]:
        """The shape of every cell, and for each, itself if this process holds it."""
        shapes: dict[int, Shape] = {}
        for number in numbers:
            param = self.params[number]
            whole, held = torch.empty(param.shape, device="meta"), param.held
            length = len(whole) if whole.ndim else 1
            sizes = self._sizes if whole.ndim else {1}
            cuts = {length, *(rows_of(length, shard, size).start for size in sizes for shard in range(size))}
            cuts.update(range(0, length, rows_per_part(whole, _CELL_ENTRIES)) if bounded else ())
            for start, stop in pairwise(sorted(cuts)):
                cell, self._cells_so_far = self._cells_so_far, self._cells_so_far + 1
                shapes[cell] = (stop - start, *whole.shape[1:]) if whole.ndim else ()
                if start in held:
                    rows = slice(start - held.start, stop - held.start)
                    self._cells[cell] = _Cell(number, rows if whole.ndim else None)
        return shapes, {cell: {cell: shape} if cell in self._cells else {} for cell, shape in shapes.items()}

    def _shards_for(self, replicator: BucketReplicator, bucket: Bucket[Any], segments: Shards) -> Shards:
        if isinstance(replicator, TopK):
            return segments
        cells = {part.shard: self._cells[part.shard] for part in bucket.parts}
        return {key: _narrowed(segments[cell.number], cell.rows) for key, cell in cells.items()}

    def _is_summed(self, replicator: BucketReplicator) -> bool:
        return replicator.summed and replicator.silent

    def _start_transfer(self, index: int, payload: Tensor) -> Transfer:
        message, merged, link = self._messages[index], self._merged_messages.get(index), self.link
        own, members, bytes_sent = self._stages.get(index), list(link.members), message.size * len(link.others)
        in_stages = None
        if own and self.in_stages(len(members)):
            ranges = own.ranges_among(stages.Seats(tuple(each.seat for each in members), link.roster.seats))
            in_stages = partial(own.stages, members=members, own=link.roster.own.id, ranges=ranges)
            bytes_sent = ranges.bytes_sent_by(link.index)
        elif own:
            own.merger.forget()  # it would be stale by the next exchange in stages

        def split(messages: Mapping[str, Tensor], process: int) -> Tensor:
            return (merged if merged and is_merged(messages) else message).split(messages, process)

        def screen(messages: Mapping[str, np.ndarray], trusted: bool) -> Mapping[str, str]:
            return (own.merged_screening if own and is_merged(messages) else self.screenings[index])(messages, trusted)

        route = Route(
            members,
            f"bucket {index}",
            message.payload_sizes,
            message.join,
            message.size,
            link.others,
            dict.fromkeys(link.others, message.size),
            split,
            screen,
            merged.size if merged else -1,
            in_stages,
        )
        return link.start_exchange(payload, route, bytes_sent)

    def _read_gathered(self, payloads: Tensor) -> wire.Report:
        return wire.read_trailers(payloads)  # the seal has done what the checksum would


def _table_of(layouts: Sequence[Sequence[Any]]) -> np.ndarray:
    """From those of the node's processes, in the order in which `Splice` joins their records."""
    parts = sorted({tuple(key): runs for own in layouts for key, runs in own}.items())
    return inspection.table_of(run for _, runs in parts for run in runs)


def _narrowed(shard: Shard, rows: slice | None) -> Shard:
    if rows is None:
        return shard
    part = partial(_rows_in, rows=rows, length=len(shard.weight))
    return replace(
        shard,
        weight=shard.weight[rows],
        gradient=part(shard.gradient),
        momentum=part(shard.momentum),
        marks=part(shard.marks),
        moments=[moment[rows] for moment in shard.moments],
        scales=None,
    )


def _rows_in(tensor: Tensor | None, rows: slice, length: int) -> Tensor | None:
    """Of a tensor that is shaped like a shard of so many rows, or is flat."""
    if tensor is None:
        return None
    each = len(tensor) // length
    return tensor[rows.start * each : rows.stop * each]
