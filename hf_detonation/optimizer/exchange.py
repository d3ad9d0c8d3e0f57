"""One exchange over the buckets of some parameters: encode and send, then merge and update."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from ..compression import wire
from ..compression.buckets import Bucket, Shapes
from ..compression.kernels.contract import Kernel, Shards
from ..distributed.channel import Channel, Transfer, gather_bytes, on_host, sum_bytes
from ..replicators import BucketReplicator

# Buckets travel while later ones are encoded. This many at most, so that temporaries do not grow with the model.
IN_FLIGHT = 3


class Exchange:
    """`exchange_index` counts its runs. `dropped` and `fingerprint` ride along in each payload's trailer."""

    def __init__(
        self, shapes: Mapping[BucketReplicator, Shapes], kernel: Kernel, link: Channel, device: torch.device
    ) -> None:
        self.kernel = kernel
        self.link = link
        self.device = device
        self.numbers = sorted(number for own in shapes.values() for number in own)
        self.buckets: list[tuple[BucketReplicator, Bucket[Any]]] = [
            (replicator, bucket)
            for replicator, own in shapes.items()
            for bucket in replicator.plan(own, kernel.piece_entries)
        ]
        self.wait_seconds = 0.0
        self.before_waiting: Callable[[], None] = lambda: None

    def predicted_bytes(self, replicas: int) -> int:
        """What this process would send in one exchange among `replicas`."""
        return sum(
            (sum_bytes if replicator.summed else gather_bytes)(bucket.payload_bytes, replicas)
            for replicator, bucket in self.buckets
            if not replicator.silent
        )

    def run(self, shards: Shards, exchange_index: int, dropped: int, fingerprint: int) -> wire.Report:
        """`start` and `apply`, interleaved."""
        unsent = self.start(shards, exchange_index, dropped, fingerprint)

        def a_few_ahead() -> Iterator[Transfer]:
            in_flight = deque(islice(unsent, IN_FLIGHT))
            while in_flight:
                yield in_flight.popleft()
                in_flight.extend(islice(unsent, 1))

        return self.apply(a_few_ahead(), shards, exchange_index)

    def start(self, shards: Shards, exchange_index: int, dropped: int, fingerprint: int) -> Iterator[Transfer]:
        """Encode and send a bucket each time that the next is asked for."""
        for replicator, bucket in self.buckets:
            payload = wire.new_payload(bucket.payload_bytes, self.device)
            replicator.encode(self.kernel, bucket, shards, payload, exchange_index)
            payload = on_host(payload)
            wire.close(payload, dropped, fingerprint, replicator.summed)
            if replicator.silent:
                yield Transfer.arrived(payload)
            elif replicator.summed:
                yield self.link.start_sum(payload.view(torch.float32))
            else:
                yield self.link.start_gather(payload)

    def apply(self, transfers: Iterable[Transfer], shards: Shards, exchange_index: int) -> wire.Report:
        report = wire.Report(0, False)
        for (replicator, bucket), transfer in zip(self.buckets, transfers, strict=True):
            began = time.perf_counter()
            if transfer.work is not None:
                self.before_waiting()
            payloads = transfer.wait().view(torch.uint8)
            self.wait_seconds += time.perf_counter() - began
            if replicator.summed:
                own = wire.read_summed(payloads, 1 if replicator.silent else self.link.size)
            else:
                own = wire.read_gathered(payloads)
            report = wire.Report(max(report.dropped, own.dropped), report.drifted or own.drifted)
            payloads = torch.atleast_2d(payloads).to(self.device, non_blocking=True)
            replicator.apply(self.kernel, bucket, shards, payloads, exchange_index, self.link.size)
        self.kernel.check_applied()
        return report
