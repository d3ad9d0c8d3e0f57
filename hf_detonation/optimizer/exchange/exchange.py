"""One exchange over the buckets of some parameters: encode and send, then merge and update."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compression import stages, wire
from ...compression.buckets import Bucket
from ...compression.kernels.contract import Kernel, Shards
from ...compression.kernels.portable import scaled_gradient
from ...compression.tiling import Shape
from ...distributed.channel import Channel, Transfer, gather_bytes, on_host, sum_bytes
from ...distributed.parameters import local
from ...distributed.topology import Topology
from ...replicators import BucketReplicator
from ..idle_weights.marks import Marks
from ..trained_params import TrainedParam
from .bands import Bands
from .notes import News
from .staging import StagedBucket, Staging

# Buckets travel while later ones are encoded. This many at most, so that temporaries do not grow with the model.
IN_FLIGHT = 3


class Header(NamedTuple):
    """What a replica says beside its values."""

    exchange_index: int
    dropped: int
    fingerprint: int
    present: Collection[int]
    """The parameters for which it had a gradient."""
    notes: np.ndarray
    abstains: bool = False
    """Whether it had no rows, so that its values are left out of the merge."""


class Arrived(NamedTuple):
    payloads: Tensor
    """On the host, with a row per replica, or one for their sum or for what was merged in stages."""
    report: wire.Report
    bucket: Bucket[Any]
    """What they are records of."""


@dataclass
class Sending:
    """An exchange in flight."""

    exchange_index: int
    unsent: Iterator[Transfer] = field(init=False)
    """Encodes and sends a bucket each time that the next is asked for."""
    transfers: deque[Transfer] = field(default_factory=deque)
    own: list[Tensor] = field(default_factory=list)
    """This replica's payloads, for looking ahead."""
    first: Arrived | None = None
    """The first payloads, once they are checked."""

    def send(self, buckets: int | None = None) -> None:
        self.transfers.extend(islice(self.unsent, buckets))

    def has_arrived(self, buckets: int) -> bool:
        """Whether all its `buckets` have, and none has failed."""
        if len(self.transfers) + (self.first is not None) < buckets:
            return False
        try:
            return all(each.has_arrived() and each.wait() is not None for each in self.transfers)
        except RuntimeError:
            return False


class Exchange:
    def __init__(self, params: Mapping[int, TrainedParam], kernel: Kernel, topology: Topology, staging: Staging):
        """Every process must call this."""
        self.params, self.kernel, self.link, self._staging = params, kernel, topology.link, staging
        self.device = local(next(iter(params.values())).tensor).device
        shapes: dict[BucketReplicator, dict[int, Shape]] = defaultdict(dict)
        for number, param in params.items():
            shapes[param.replicator] |= dict(zip((number, ~number), param.segments, strict=False))
        # The notes ride in the first, which must reach the others. They are smaller in one that is gathered.
        self.buckets: list[tuple[BucketReplicator, Bucket[Any]]] = [
            (replicator, bucket)
            for replicator in sorted(shapes, key=lambda each: (each.silent, each.summed))
            for bucket in self._plan(replicator, shapes[replicator])
        ]
        self.bands, self.marks = Bands(params), Marks(params, self._is_summed(self.buckets[0][0]), topology.replica)
        self.looks_ahead = any(param.looks_ahead for param in params.values())
        self.wait_seconds = 0.0
        self.before_waiting: Callable[[], None] = lambda: None
        self._merged = {
            index: Bucket(tuple(map(stages.as_merged, bucket.parts)))
            for index, (replicator, bucket) in enumerate(self.buckets)
            if self._can_stage(replicator)
        }
        wholes = [
            part
            for replicator in filter(self._can_stage, shapes)
            for bucket in replicator.plan({n: params[n].shape for n in shapes[replicator] if n >= 0}, 1 << 30)
            for part in bucket.parts
        ]
        self._whole_bytes = stages.bytes_of(wholes)
        self._staged = self._stage_buckets(topology.replica)

    @property
    def mergers(self) -> list[stages.Merger]:
        return [each.merger for each in self._staged.values()]

    def in_stages(self, replicas: int) -> bool:
        """The same on all processes, and for any `shard_size`."""
        return stages.stages_pay(*self._whole_bytes, replicas, self._staging.chosen)

    def predicted_bytes(self, replicas: int) -> int:
        """What this process would send in one exchange among `replicas`."""
        notes = self.marks.notes.nbytes
        return sum(
            self._staged[index].bytes_sent
            if index in self._staged and replicas == self.link.size
            else (sum_bytes if replicator.summed else gather_bytes)(
                bucket.payload_bytes + notes * (index == 0), replicas
            )
            for index, (replicator, bucket) in enumerate(self.buckets)
            if not replicator.silent
        )

    def start(self, shards: Shards, header: Header) -> Sending:
        """A collective of the node. It sends the first few buckets."""
        own = dict(shards)
        for number, param in self.params.items():
            shard = shards[number]
            if param.waits_for_gradient and number not in header.present:  # what it sent now might never be applied
                momentum = None if shard.momentum is None else torch.zeros_like(shard.momentum)
                own[number] = replace(shard, momentum=momentum, scales=None)
            elif shard.scales is not None and "chunk" not in param.settings:
                own[number] = replace(shard, gradient=scaled_gradient(shard, param.chunk))
        sending = Sending(header.exchange_index)
        sending.unsent = self._send(self.bands.to_encode(own), header, header.notes, sending.own)
        sending.send(IN_FLIGHT)
        return sending

    def read_notes(self, sending: Sending) -> News:
        """Waits for the first bucket."""
        payloads, _, bucket = sending.first = sending.first or self._receive(0, sending.transfers.popleft())
        start = bucket.payload_bytes - wire.TRAILER_BYTES
        return self.marks.notes.read(payloads.numpy()[:, start : -wire.TRAILER_BYTES])

    def apply(self, sending: Sending, segments: Shards, again: bool = False) -> wire.Report:
        """After `read_notes`. With `again`, the payloads are kept for another call."""
        report, transfers = wire.Report(0, False), sending.transfers.copy() if again else sending.transfers
        assert sending.first is not None
        for index, (replicator, _) in enumerate(self.buckets):
            payloads, own, bucket = self._receive(index, transfers.popleft()) if index else sending.first
            report = wire.Report(max(report.dropped, own.dropped), report.drifted or own.drifted)
            payloads = wire.without_abstaining(payloads)
            on_device = payloads.to(self.device, non_blocking=True)
            shards = self._shards_for(replicator, bucket, segments)
            replicas = self.link.size if self._is_summed(replicator) else len(payloads)
            replicator.apply(self.kernel, bucket, shards, on_device, sending.exchange_index, replicas)
            sending.send(1)
        self.kernel.check_applied()
        return report

    def apply_own(self, sending: Sending, segments: Shards) -> None:
        """As if this replica were alone."""
        for (replicator, bucket), payload in zip(self.buckets, sending.own, strict=True):
            shards = self._shards_for(replicator, bucket, segments)
            replicator.apply(self.kernel, bucket, shards, payload[None], sending.exchange_index, 1)

    def _plan(self, replicator: BucketReplicator, shapes: Mapping[int, Shape]) -> Iterable[Bucket[Any]]:
        return replicator.plan(shapes, self.kernel.piece_entries)

    def _shards_for(self, replicator: BucketReplicator, bucket: Bucket[Any], segments: Shards) -> Shards:
        return segments

    def _is_summed(self, replicator: BucketReplicator) -> bool:
        return replicator.summed

    def _can_stage(self, replicator: BucketReplicator) -> bool:
        return replicator.merge is not None and not self._is_summed(replicator)

    def _stage_buckets(self, replica: Channel) -> dict[int, StagedBucket]:
        """In an open run the gateway does that, whenever the members are many enough."""
        if self.link.whole_nodes or not self.in_stages(self.link.size):
            return {}
        second_link, staged = self._staging.second_link(), {}
        for index in self._merged:
            replicator, bucket = self.buckets[index]
            merger = self._staging.merger(replicator, (replica.index, replica.size, bucket.parts))
            staged[index] = StagedBucket(bucket, self.marks.notes.nbytes * (not index), self.link, second_link, merger)
        return staged

    def _start_transfer(self, index: int, payload: Tensor) -> Transfer:
        if index in self._staged:
            return self._staged[index].start(payload)
        if self.buckets[index][0].summed:
            return self.link.start_sum(payload.view(torch.float32))
        return self.link.start_exchange_of(payload)

    def _read_gathered(self, payloads: Tensor) -> wire.Report:
        return wire.read_gathered(payloads)

    def _send(self, segments: Shards, header: Header, notes: np.ndarray, own: list[Tensor]) -> Iterator[Transfer]:
        for index, (replicator, bucket) in enumerate(self.buckets):
            payload = wire.new_payload(bucket.payload_bytes, self.device, len(notes))
            shards, summed = self._shards_for(replicator, bucket, segments), self._is_summed(replicator)
            replicator.encode(self.kernel, bucket, shards, payload, header.exchange_index)
            if self.looks_ahead:
                own.append(payload.clone() if summed else payload)  # a sum is taken in place
            payload = on_host(payload)
            wire.close(payload, wire.ABSTAINS if header.abstains else header.dropped, header.fingerprint, summed, notes)
            notes = notes[:0]
            yield Transfer.arrived(payload) if replicator.silent else self._start_transfer(index, payload)

    def _receive(self, index: int, transfer: Transfer) -> Arrived:
        (replicator, bucket), began = self.buckets[index], time.perf_counter()
        if transfer.work is not None:
            self.before_waiting()
        payloads = transfer.wait().view(torch.uint8)
        self.wait_seconds += time.perf_counter() - began
        if transfer.is_merged():
            return Arrived(payloads, wire.read_merged(payloads), self._merged[index])
        if self._is_summed(replicator):
            report = wire.read_summed(payloads, 1 if replicator.silent else self.link.size)
            return Arrived(payloads[None], report, bucket)
        return Arrived(payloads, self._read_gathered(payloads), bucket)
