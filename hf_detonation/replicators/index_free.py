"""`random`, `striding`, `slicing`, `full` and `none`: values at positions that every replica knows."""

from dataclasses import dataclass

from torch import Tensor

from ..compression.buckets import Bucket, Shapes, Span, plan_spans
from ..compression.kernels.contract import Kernel, Merge, Sampling, Shards
from .contract import BucketReplicator


@dataclass(frozen=True)
class IndexFree(BucketReplicator):
    pattern: int
    rate: float
    seed: int = 0
    value_bits: int = 32
    momentum_decay: float = 0.0
    subtract: float = 1.0

    @property
    def keeps_momentum(self) -> bool:
        return (self.rate, self.subtract, self.value_bits) != (1, 1, 32)

    @property
    def summed(self) -> bool:
        return self.value_bits == 32

    @property
    def silent(self) -> bool:
        return self.rate == 0

    @property
    def merge(self) -> Merge | None:
        return None if self.silent else Merge.ALL

    def plan(self, shapes: Shapes, piece_entries: int) -> list[Bucket[Span]]:
        return plan_spans(shapes, self.rate, self.value_bits, self.seed)

    def encode(
        self, kernel: Kernel, bucket: Bucket[Span], shards: Shards, payload: Tensor, exchange_index: int
    ) -> None:
        kernel.encode_spans(
            bucket, shards, payload, Sampling(self.pattern, exchange_index), self.momentum_decay, self.subtract
        )

    def apply(
        self, kernel: Kernel, bucket: Bucket[Span], shards: Shards, payloads: Tensor, exchange_index: int, replicas: int
    ) -> None:
        kernel.apply_spans(bucket, shards, payloads, Sampling(self.pattern, exchange_index), replicas)
