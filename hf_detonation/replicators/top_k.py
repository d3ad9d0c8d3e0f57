"""`demo` and `topk`: the largest coefficients of each block, with their positions."""

from dataclasses import dataclass

from torch import Tensor

from ..compression.buckets import Block, Bucket, Piece, Shapes, plan_blocks
from ..compression.kernels.contract import Kernel, Merge, Shards
from .contract import BucketReplicator


@dataclass(frozen=True)
class TopK(BucketReplicator):
    dct: bool
    chunk: int
    topk: int
    value_bits: int
    momentum_decay: float
    subtract: float
    merge_rule: str

    @property
    def merge(self) -> Merge:
        return Merge[self.merge_rule.upper()]

    def plan(self, shapes: Shapes, piece_entries: int) -> list[Bucket[Piece]]:
        # DeMo keeps `topk` of each run of a vector, as its published code does.
        vector_topk = min(self.topk, self.chunk) * self.chunk if self.dct else self.topk
        return plan_blocks(
            shapes, Block(self.chunk, self.chunk, self.topk, self.value_bits), vector_topk, piece_entries
        )

    def encode(
        self, kernel: Kernel, bucket: Bucket[Piece], shards: Shards, payload: Tensor, exchange_index: int
    ) -> None:
        kernel.encode_blocks(bucket, shards, payload, self.dct, self.momentum_decay, self.subtract)

    def apply(
        self,
        kernel: Kernel,
        bucket: Bucket[Piece],
        shards: Shards,
        payloads: Tensor,
        exchange_index: int,
        replicas: int,
    ) -> None:
        kernel.apply_blocks(bucket, shards, payloads, self.dct, self.merge)
