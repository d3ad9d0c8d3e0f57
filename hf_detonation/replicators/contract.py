"""What every replicator does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compression.buckets import Bucket, Shapes
from ..compression.kernels.contract import Kernel, Merge, Shards


class Replicator(ABC):
    """A rule of your own for what crosses the link. Pass an instance as `replicator=`.

    It works on one local shard at a time, in fp32, and holds settings only. `exchange_index` counts from 0.
    FlexDeMo keeps the momentum, and takes `merge` of a replica's own payload as what that replica sent.
    """

    @abstractmethod
    def payload_bytes(self, shape: torch.Size) -> int:
        """The size of every payload for a shard of this shape."""

    @abstractmethod
    def encode(self, momentum: Tensor, exchange_index: int) -> Tensor:
        """The payload: a tensor of any type with exactly `payload_bytes` bytes. Must not change `momentum`."""

    @abstractmethod
    def merge(self, payloads: Sequence[Tensor], shape: torch.Size, exchange_index: int) -> Tensor:
        """The direction, from each replica's payload as flat `uint8`. Must give the same bits on every replica."""


class BucketReplicator(ABC):
    """The private form of the same contract, on whole buckets, which lets a kernel fuse it with the update.

    It holds settings, never tensors or groups.
    """

    @property
    def keeps_momentum(self) -> bool:
        return True

    @property
    def summed(self) -> bool:
        """Whether payloads are fp32 values that the link adds up; otherwise every replica gets every payload."""
        return False

    @property
    def silent(self) -> bool:
        """Whether nothing at all crosses the link."""
        return False

    @property
    def merge(self) -> Merge | None:
        """How an owner merges its records, if they are those of `wire.py` and so can go through stages."""
        return None

    @abstractmethod
    def plan(self, shapes: Shapes, piece_entries: int) -> list[Bucket[Any]]:
        """The buckets for local shards of these shapes."""

    @abstractmethod
    def encode(self, kernel: Kernel, bucket: Bucket[Any], shards: Shards, payload: Tensor, exchange_index: int) -> None:
        """Take in the gradients, and move what is to be sent into `payload`."""

    @abstractmethod
    def apply(
        self, kernel: Kernel, bucket: Bucket[Any], shards: Shards, payloads: Tensor, exchange_index: int, replicas: int
    ) -> None:
        """Merge the rows of `payloads`, which are one if summed, and update the weights along the result."""
