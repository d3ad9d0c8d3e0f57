"""What every back end does, and the tensors that it works on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..buckets import Bucket, Piece, Span
from ..update_rules import Rates, Rule

# An entry this large counts as not finite: the momentum sums many entries, and AdamW squares the sum in fp32.
GRADIENT_LIMIT = 2.0**46


class Sampling(NamedTuple):
    """Which positions of a span are sent."""

    pattern: int
    """One of those in `positions.py`."""
    exchange_index: int


@dataclass(slots=True)
class Shard:
    """One parameter's local tensors for one step: contiguous, fp32, on one device, with equally many entries."""

    weight: Tensor
    gradient: Tensor | None
    """`None` counts as zero."""
    momentum: Tensor | None
    """Flat. For pieces it is laid out as they say, and lives in the DCT domain if they are transformed."""
    moments: Sequence[Tensor]
    rule: Rule
    rates: Rates


Shards = Mapping[int, Shard]
"""By the number of their parameter."""


class Kernel(ABC):
    """A back end. Given the same payloads, it changes equal weights by the same bits on every replica.

    Encoding reads a shard's gradient and changes its momentum: `m = decay * m + g`, and then `m -= subtract * q` for
    the values `q` as the wire rounds them. Applying changes its weight and moments. `payloads` has a row per
    replica, and they are added in that order. Applying raises `wire.malformed` at positions that do not ascend within
    their block, before it indexes with them, and at values that are not finite.
    """

    name: str
    piece_entries: int
    """The size of piece that it works on best."""

    @abstractmethod
    def all_finite(self, gradients: Sequence[Tensor]) -> bool:
        """Whether every entry is a number of magnitude below `GRADIENT_LIMIT`."""

    @abstractmethod
    def encode_blocks(
        self, bucket: Bucket[Piece], shards: Shards, payload: Tensor, dct: bool, decay: float, subtract: float
    ) -> None:
        """Send the largest coefficients of each block. Ties go to the lowest position."""

    @abstractmethod
    def apply_blocks(self, bucket: Bucket[Piece], shards: Shards, payloads: Tensor, dct: bool) -> None:
        """With `dct`, average each coefficient over the replicas that sent other than zero; otherwise over all."""

    @abstractmethod
    def encode_spans(
        self, bucket: Bucket[Span], shards: Shards, payload: Tensor, sampling: Sampling, decay: float, subtract: float
    ) -> None:
        """Send the values at the sampled positions. A shard without momentum sends its gradient."""

    @abstractmethod
    def apply_spans(
        self, bucket: Bucket[Span], shards: Shards, payloads: Tensor, sampling: Sampling, replicas: int
    ) -> None:
        """The direction is the sum of the rows over `replicas` at the sampled positions, and zero elsewhere."""

    @abstractmethod
    def descend(self, bucket: Bucket[Span], shards: Shards) -> None:
        """Update each shard along its own gradient."""

    def check_applied(self) -> None:  # noqa: B027
        """Call after the last bucket. A back end may put off raising `wire.malformed` until now, so as not to wait."""


@cache
def dct_basis(size: int) -> Tensor:
    """The orthonormal DCT-II matrix, a row per frequency. Computed on the host, so that all devices share its bits."""
    rows = [
        [math.sqrt((2 if frequency else 1) / size) * _cos(frequency * (2 * x + 1), 2 * size) for x in range(size)]
        for frequency in range(size)
    ]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


def _cos(numerator: int, denominator: int) -> float:
    """cos(pi * numerator / denominator), with exact zeros: `sign` would turn 1e-17 into a whole step."""
    return 0.0 if 2 * numerator % (2 * denominator) == denominator else math.cos(math.pi * numerator / denominator)
