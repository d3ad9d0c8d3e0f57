"""Merges and updates with the same bits on any device, for nodes whose own back ends round differently.

Entry by entry, it uses only operations that IEEE 754 defines to the last bit. Every sum whose order a device chooses
is a sum of whole numbers that float64 holds exactly, so neither that order nor a fused multiply-add can matter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...buckets import Bucket, Piece, Span
from ...update_rules import exact_root
from ..contract import FADED, Kernel, Merge, Sampling, Shards, dct_basis
from .backend import TorchKernel
from .sparse import merged

# Both factors of a product have this many steps, and an orthonormal transform of 256 x 256 adds 8 bits: 52 in all.
_STEPS = 2.0**22
# Of a value that is squared, which leaves 21 bits for adding up such squares.
_COARSE_STEPS = 2.0**16


class ExactKernel(TorchKernel):
    """What is a replica's own affair is left to `fast`."""

    name = "exact"

    def __init__(self, device: torch.device, fast: Kernel) -> None:
        super().__init__(device)
        self._fast, self.piece_entries = fast, min(self.piece_entries, fast.piece_entries)
        self._whole_bases: dict[int, Tensor] = {}

    @property
    def private(self) -> Kernel:
        return self._fast

    def all_finite(self, gradients: Sequence[Tensor]) -> bool:
        return self._fast.all_finite(gradients)

    def encode_blocks(
        self, bucket: Bucket[Piece], shards: Shards, payload: Tensor, dct: bool, decay: float, subtract: float
    ) -> None:
        self._fast.encode_blocks(bucket, shards, payload, dct, decay, subtract)

    def encode_spans(
        self, bucket: Bucket[Span], shards: Shards, payload: Tensor, sampling: Sampling, decay: float, subtract: float
    ) -> None:
        self._fast.encode_spans(bucket, shards, payload, sampling, decay, subtract)

    def _root(self, squares: Tensor, out: Tensor) -> Tensor:
        return out.copy_(exact_root(squares))

    def _directions(self, values: Tensor, positions: Tensor, merge: Merge, dct: bool, tiles: Tensor) -> None:
        sums, sent = merged(values, positions, Merge.ALL if merge == Merge.AGREEMENT else merge)
        if merge == Merge.AGREEMENT and len(values) > 1:
            largest = values.abs().amax((0, 2)).clamp_(min=FADED)[:, None]
            of_mean = _whole(sums, largest, _COARSE_STEPS).square_().sum(1)
            of_each = _whole(values, largest, _COARSE_STEPS).square_().sum((0, 2))
            # The mean over R, times R over `sqrt(R * max(1, |sum| ** 2 / sum of |each| ** 2))`.
            ratios = (of_mean * len(values) ** 2 / of_each.clamp_(min=1)).float().clamp_(min=1)
            sums = sums * exact_root(torch.full_like(ratios, len(values)) / ratios)[:, None]
        tiles.flatten(1).zero_().scatter_add_(1, sent, sums)
        if dct:
            largest = sums.abs().amax(1).clamp_(min=FADED)[:, None, None]
            halfway = (_whole(tiles, largest, _STEPS) @ self._whole_basis(tiles.shape[2])).mul_(1 / _STEPS).round_()
            result = (self._whole_basis(tiles.shape[1]).T @ halfway).mul_(1 / _STEPS**2).mul_(largest.double())
            tiles.copy_(result.add_(0.0))  # a sum of zeros takes its sign from their order

    def _whole_basis(self, size: int) -> Tensor:
        if size not in self._whole_bases:
            self._whole_bases[size] = dct_basis(size).double().mul(_STEPS).round().to(self.device)
        return self._whole_bases[size]


def _whole(values: Tensor, largest: Tensor, steps: float) -> Tensor:
    return (values / largest).mul_(steps).round_().double()
