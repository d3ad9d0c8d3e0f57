"""The exchange, for both kinds of run: encode each bucket and send it over the link, then merge and update."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compression import inspection, stages, wire
from ...compression.buckets import Bucket
from ...compression.kernels.contract import Kernel, Shard, Shards
from ...compression.kernels.portable import scaled_gradient
from ...compression.streaming import encode_on_device
from ...compression.tiling import Shape
from ...compression.update_rules import TO_DIRECTION
from ...distributed.channel import Transfer, gather_bytes, on_host, sum_bytes
from ...distributed.link import Contents
from ...distributed.parameters import local
from ...distributed.topology import Topology
from ...replicators import BucketReplicator
from ..idle_weights.marks import Marks
from ..state.state_kinds import Deferred
from ..trained_params import TrainedParam
from .bands import Bands
from .layouts import CellLayout, Layout, ShardLayout
from .notes import News
from .staging import StagedBucket, Staging

# Each wait for a bucket before the next is sent costs a round trip, so all travel at once if the host can hold them.
# What comes back for those in flight may take this many bytes for each weight, a sixteenth of what the weights take.
_IN_FLIGHT_BYTES_PER_WEIGHT = 0.25
_LEAST_IN_FLIGHT = 3


def arriving_bytes(sent: int, merged: int | None, senders: int) -> int:
    """What comes back for a bucket: in stages an owner's parts and the `merged` results, and else every payload."""
    return sent * senders if merged is None else sent + merged


def buckets_in_flight(arriving: Sequence[int], weights: int) -> int:
    """How many buckets travel at a time, if so many bytes come back for each."""
    room = _IN_FLIGHT_BYTES_PER_WEIGHT * weights
    return max(_LEAST_IN_FLIGHT, int(len(arriving) * room / max(sum(arriving), room, 1)))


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
    """One bucket as it has come back from the link."""

    payloads: Tensor
    """On the host, with a row per replica, or one for their sum or for what was merged in stages."""
    report: wire.Report
    bucket: Bucket[Any]
    """What they are records of."""


class _Records(NamedTuple):
    """Payloads on the host, with what a replicator needs to merge them."""

    replicator: BucketReplicator
    bucket: Bucket[Any]
    payloads: Tensor
    replicas: int


@dataclass
class Sending:
    """An exchange in flight."""

    exchange_index: int
    unsent: Iterator[Transfer] = field(init=False)
    """Encodes and sends a bucket each time that the next is asked for."""
    transfers: deque[Transfer] = field(default_factory=deque)
    own: list[Tensor] = field(default_factory=list)
    """This replica's payloads, on the host, for looking ahead."""
    first: Arrived | None = None
    """The first payloads, once they are checked."""

    def send(self, buckets: int | None = None) -> None:
        """Encode and send so many more buckets, or all that are left."""
        self.transfers.extend(islice(self.unsent, buckets))

    def has_arrived(self, buckets: int) -> bool:
        """Whether so many `buckets` have arrived, and none has failed."""
        if len(self.transfers) + (self.first is not None) < buckets:
            return False
        try:
            return all(each.has_arrived() and each.wait() is not None for each in self.transfers)
        except RuntimeError:
            return False


class Exchange:
    """Sends some parameters' payloads over the link, bucket by bucket, and applies what comes back."""

    def __init__(
        self,
        params: Mapping[int, TrainedParam],
        kernel: Kernel,
        topology: Topology,
        staging: Staging,
        shard_sizes: Sequence[int] | None,
    ) -> None:
        """Every process must call this. Replicas have any of the `shard_sizes`, or with `None` this one's."""
        self.params, self.kernel, self.link, self._staging = params, kernel, topology.link, staging
        self._layout: Layout = ShardLayout(topology.replica) if shard_sizes is None else CellLayout(params, shard_sizes)
        self.device = local(next(iter(params.values())).tensor).device
        shapes: dict[BucketReplicator, dict[int, Shape]] = defaultdict(dict)
        for number, param in params.items():
            shapes[param.replicator] |= dict(zip((number, ~number), param.segments, strict=False))
        # The notes ride in the first, which must reach the others. They are smaller in one that is gathered.
        self.buckets: list[tuple[BucketReplicator, Bucket[Any]]] = [
            (replicator, bucket)
            for replicator in sorted(shapes, key=lambda each: (each.silent, each.summed))
            for bucket in self._layout.plan(replicator, shapes[replicator], kernel.piece_entries)
        ]
        self.bands, self.marks = Bands(params), Marks(params, self._is_summed(self.buckets[0][0]), topology.replica)
        self.looks_ahead = any(param.looks_ahead for param in params.values())
        self._weights = sum(part.entries for _, bucket in self.buckets for part in bucket.parts)
        self.wait_seconds = 0.0
        last = {self._layout.number_of(p): at for at, (_, bucket) in enumerate(self.buckets) for p in bucket.parts}
        self._completed: dict[int, list[int]] = defaultdict(list)
        """By index, the parameters whose update ends with that bucket. That of a straddling band comes after all."""
        for number in sorted(number for number in last if not params[number].ownership):
            self._completed[last[number]].append(number)
        self.before_waiting: Callable[[], None] = lambda: None
        wholes = [
            part
            for replicator in filter(self._can_stage, shapes)
            for bucket in replicator.plan({n: params[n].shape for n in shapes[replicator] if n >= 0}, 1 << 30)
            for part in bucket.parts
        ]
        self._whole_bytes = stages.bytes_of(wholes)
        gathered = {
            index: bucket
            for index, (replicator, bucket) in enumerate(self.buckets)
            if not (replicator.silent or self._is_summed(replicator))
        }
        self._merged = {
            index: Bucket(tuple(map(stages.as_merged, bucket.parts)))
            for index, bucket in gathered.items()
            if self._can_stage(self.buckets[index][0]) and self.in_stages(self.link.most_members)
        }
        sent, merged = self._contents_of(gathered), self._contents_of(self._merged)
        self.routes = {index: self.link.route(f"bucket {index}", sent[index], merged.get(index)) for index in gathered}
        """By index, for the buckets that cross the link as messages, and are not added up by it."""
        self._staged = {index: self._stage(index, sent[index]) for index in merged if self.link.member.index == 0}

    @property
    def mergers(self) -> list[stages.Merger]:
        return [each.merger for each in self._staged.values()]

    def in_stages(self, replicas: int) -> bool:
        """Whether so many replicas merge in stages. All processes find the same, for any `shard_size`."""
        return stages.stages_pay(*self._whole_bytes, replicas, self._staging.chosen)

    def predicted_bytes(self, replicas: int) -> int:
        """What this process would send in one exchange among `replicas`."""
        if self.link.member.index:
            return 0
        staged, total = self._staged if self.in_stages(replicas) else {}, 0
        for index, (replicator, bucket) in enumerate(self.buckets):
            if index in staged:
                total += staged[index].among(stages.Seats.full(replicas), self.link.index).bytes_sent
            elif index in self.routes:
                total += gather_bytes(self.routes[index].message_bytes, replicas)
            elif not replicator.silent:
                total += sum_bytes(bucket.payload_bytes + self.marks.notes.nbytes * (index == 0), replicas)
        return total

    def applied_bytes(self, replicas: int) -> int:
        """The size of the messages that a member applies in one exchange among `replicas`."""
        merged = self._merged if self.in_stages(replicas) else {}
        routes = self.routes.items()
        return sum(own.merged_bytes if index in merged else own.message_bytes * replicas for index, own in routes)

    def start(self, shards: Shards, header: Header) -> Sending:
        """Begin an exchange, and send as many buckets as may travel at a time. A collective of the node."""
        own = dict(shards)
        # What these sent now might never be applied.
        waiting = {n for n, param in self.params.items() if param.waits_for_gradient and n not in header.present}
        zeros = self._zero_momenta({number: shards[number] for number in waiting})
        for number, param in self.params.items():
            shard = shards[number]
            shard.dither = param.dither(shard.momentum, "momentum", number, header.exchange_index)
            if number in waiting:
                own[number] = replace(shard, momentum=zeros.get(number), scales=None)
            elif shard.scales is not None and "chunk" not in param.settings:
                own[number] = replace(shard, gradient=scaled_gradient(shard, param.chunk))
        sending = Sending(header.exchange_index)
        sending.unsent = self._send(self.bands.to_encode(own), header, header.notes, sending.own)
        sending.send(self._in_flight())
        return sending

    def read_notes(self, sending: Sending) -> News:
        """Wait for the first bucket, and give what the replicas' notes say together."""
        payloads, _, bucket = sending.first = sending.first or self._receive(0, sending.transfers.popleft())
        start = bucket.payload_bytes - wire.TRAILER_BYTES
        return self.marks.notes.read(payloads.numpy()[:, start : -wire.TRAILER_BYTES])

    def apply(self, sending: Sending, segments: Shards, is_last: bool) -> wire.Report:
        """Update `segments` with each bucket as it arrives, after `read_notes`.

        If this `is_last` to write to them before the passes, offloaded weights go to the device as they are completed.
        """
        reports = []
        assert sending.first is not None
        for index in range(len(self.buckets)):
            payloads, report, bucket = self._receive(index, sending.transfers.popleft()) if index else sending.first
            reports.append(report)
            self._apply(self.kernel, self._to_merge(index, bucket, payloads), segments, sending.exchange_index)
            self._upload(index, segments, is_last)
            sending.send(1)
        self.kernel.check_applied()
        return _joined(reports)

    def apply_own(self, sending: Sending, segments: Shards, is_last: bool) -> None:
        """Update `segments` with this replica's payloads, as if it were alone."""
        for index, records in enumerate(self._own_records(sending)):
            self._apply(self.kernel, records, segments, sending.exchange_index)
            self._upload(index, segments, is_last)

    def directions(self, sending: Sending) -> tuple[dict[int, Deferred], wire.Report]:
        """Wait for all buckets, after `read_notes`, and give what `apply` would go along. That may still follow."""
        assert sending.first is not None
        arrived = [sending.first, *starmap(self._receive, enumerate(sending.transfers, 1))]
        records = [self._to_merge(index, each.bucket, each.payloads) for index, each in enumerate(arrived)]
        return self._directions(records, sending.exchange_index), _joined(each.report for each in arrived)

    def own_directions(self, sending: Sending) -> dict[int, Deferred]:
        """Give what `apply_own` would go along."""
        return self._directions(self._own_records(sending), sending.exchange_index)

    def _directions(self, buckets: Iterable[_Records], exchange_index: int) -> dict[int, Deferred]:
        """The host decodes each parameter's by itself, with the same bits as any device."""
        by_number = defaultdict(list)
        for whole in buckets:
            for number, run in groupby(whole.bucket.placed, lambda placed: self._layout.number_of(placed[0])):
                parts, (start, *_) = zip(*run, strict=True)
                by_number[number].append(whole._replace(bucket=Bucket(parts), payloads=whole.payloads[:, start:]))

        def decode(number: int) -> Tensor:
            kernel = self.kernel if self.device.type == "cpu" else self._staging.kernel()
            owned = torch.zeros(self.params[number].owned_shape, dtype=torch.float32, device="cpu")
            split = self.bands.split({number: owned})
            segments = {key: Shard(each, None, None, (), *TO_DIRECTION) for key, each in split.items()}
            for records in by_number[number]:
                self._apply(kernel, records, segments, exchange_index)
            kernel.check_applied()
            return owned

        return {number: Deferred(param.owned_shape, partial(decode, number)) for number, param in self.params.items()}

    def _to_merge(self, index: int, bucket: Bucket[Any], payloads: Tensor) -> _Records:
        replicator, payloads = self.buckets[index][0], wire.without_abstaining(payloads)
        return _Records(replicator, bucket, payloads, self.link.size if self._is_summed(replicator) else len(payloads))

    def _own_records(self, sending: Sending) -> list[_Records]:
        return [_Records(*each, payload[None], 1) for each, payload in zip(self.buckets, sending.own, strict=True)]

    def _apply(self, kernel: Kernel, records: _Records, segments: Shards, exchange_index: int) -> None:
        replicator, bucket, payloads, replicas = records
        shards = self._layout.shards_for(replicator, bucket, segments)
        on_device = payloads.to(kernel.device, non_blocking=True)
        replicator.apply(kernel, bucket, shards, on_device, exchange_index, replicas)

    def _upload(self, index: int, segments: Shards, is_last: bool) -> None:
        for number in self._completed[index] if is_last else ():
            if upload := self.params[number].upload:
                upload.start(segments[number].weight)

    def _zero_momenta(self, shards: Shards) -> dict[int, Tensor]:
        """Without a gradient they stay zero, and so share their memory. A replayed step has one for every tensor."""
        momenta = {number: shard.momentum for number, shard in shards.items() if shard.momentum is not None}
        if not momenta:
            return {}
        common = torch.zeros_like(max(momenta.values(), key=len), device=self.device)
        views = {number: common[: len(momentum)] for number, momentum in momenta.items()}
        return {number: view if shards[number].gradient is None else view.clone() for number, view in views.items()}

    def _in_flight(self) -> int:
        """A node's processes may find other numbers. Each still sends a bucket before it waits for that one."""
        replicas, merged = self.link.size, self._merged if self.in_stages(self.link.size) else {}
        arriving = [
            arriving_bytes(
                bucket.payload_bytes,
                merged[index].payload_bytes if index in merged else None,
                replicas if index in self.routes else 1,
            )
            for index, (_, bucket) in enumerate(self.buckets)
        ]
        return buckets_in_flight(arriving, self._weights)

    def _is_summed(self, replicator: BucketReplicator) -> bool:
        return replicator.summed and (self.link.can_sum or replicator.silent)

    def _can_stage(self, replicator: BucketReplicator) -> bool:
        return replicator.merge is not None and not self._is_summed(replicator)

    def _contents_of(self, buckets: Mapping[int, Bucket[Any]]) -> dict[int, Contents]:
        """Describe the message that each bucket becomes. A collective of the link's member."""
        notes, own = self.marks.notes, []
        for index, bucket in buckets.items():
            parts = list(zip(self._layout.keys_of(bucket), bucket.parts, strict=True))
            records = [(key, part.nbytes) for key, part in parts]
            runs = [(key, inspection.runs_of(part)) for key, part in parts if part.nbytes]
            notes_runs, notes_bytes = ([], 0) if index else (notes.runs, notes.nbytes)
            own.append((records, notes_runs, notes_bytes, bucket.payload_bytes + notes_bytes, runs))
        contents = {}
        for index, *processes in zip(buckets, *self.link.member.gather_json(own), strict=True):
            *fields, all_runs = zip(*processes, strict=True)
            in_order = sorted({tuple(key): each for held in all_runs for key, each in held}.items())
            table = inspection.table_of(run for _, each in in_order for run in each)
            contents[index] = Contents._make([*fields, table])
        return contents

    def _stage(self, index: int, contents: Contents) -> StagedBucket:
        replicator, bucket = self.buckets[index]
        merger = self._staging.merger(replicator, self._layout.identity(bucket, contents))
        return StagedBucket(stages.runs_in(contents.table), self.routes[index], merger)

    def _start_transfer(self, index: int, payload: Tensor) -> Transfer:
        link, staged = self.link, self._staged.get(index)
        if index not in self.routes:
            return link.start_sum(payload.view(torch.float32))
        if staged and self.in_stages(link.size):
            return self.routes[index].start(payload, staged.among(stages.Seats(*link.seats()), link.index))
        if staged:
            staged.merger.forget()  # it would be stale by the next exchange in stages
        return self.routes[index].start(payload, None)

    def _send(self, segments: Shards, header: Header, notes: np.ndarray, own: list[Tensor]) -> Iterator[Transfer]:
        for index, (replicator, bucket) in enumerate(self.buckets):
            payload = wire.new_payload(bucket.payload_bytes, self.device, len(notes))
            shards, summed = self._layout.shards_for(replicator, bucket, segments), self._is_summed(replicator)
            encode = partial(replicator.encode, self.kernel, exchange_index=header.exchange_index)
            encode_on_device(encode, bucket, shards, payload)
            payload = on_host(payload)
            if self.looks_ahead:
                own.append(payload.clone() if summed else payload)  # a sum is taken in place
            dropped = wire.ABSTAINS if header.abstains else header.dropped
            wire.close(payload, dropped, header.fingerprint, summed, notes, self.link.checks_seals)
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
        self.routes[index].check(payloads)
        return Arrived(payloads, wire.read_trailers(payloads), bucket)


def _joined(reports: Iterable[wire.Report]) -> wire.Report:
    dropped, drifted = zip(*reports, strict=True)
    return wire.Report(max(dropped), any(drifted))
