"""Choosing, merging and inverting the few coefficients of many blocks, with no host synchronisation."""

import torch
from torch import Tensor
from torch.nn import functional

from ..contract import FADED, Merge

_RUN = 8


def largest(magnitudes: Tensor, keep: int) -> Tensor:
    """For each row, the ascending positions of its `keep` largest `magnitudes`. Ties go to the lowest position."""
    return _largest(magnitudes, keep).sort().values


def _largest(magnitudes: Tensor, keep: int) -> Tensor:
    rows, length = magnitudes.shape
    if length % _RUN or length <= _RUN * keep:
        candidates = torch.arange(length, device=magnitudes.device).expand(rows, -1)
    else:  # the largest entries all lie in the `keep` runs with the largest maxima, which spares most of the sorting
        runs = _largest(functional.max_pool1d(magnitudes[None], _RUN)[0], keep)
        candidates = (runs[:, :, None] * _RUN + torch.arange(_RUN, device=runs.device)).view(rows, -1)
        magnitudes = magnitudes.gather(1, candidates)
    # torch.topk breaks ties in any order. Floats that are not negative sort as their bits do, so a key with the
    # position below those bits is unique.
    keys = magnitudes.view(torch.int32).long().bitwise_left_shift_(16).sub_(candidates)
    return candidates.gather(1, keys.topk(keep, sorted=False).indices)


def merged(values: Tensor, positions: Tensor, merge: Merge) -> tuple[Tensor, Tensor]:
    """`(replicas, blocks, keep)` coefficients, merged over the replicas, and their positions.

    Both are `(blocks, replicas * keep)`, sorted by position. One that repeats has its value once, and then zeros.
    """
    if len(values) == 1:
        return values[0], positions[0]
    sent = positions.transpose(0, 1).flatten(1).sort().values
    sums, senders = values.new_zeros((2, *sent.shape))
    # One replica at a time: its positions are distinct, so no two additions race, and their order is fixed.
    for own_values, own_positions in zip(values, positions, strict=True):
        places = torch.searchsorted(sent, own_positions)
        sums.scatter_add_(1, places, own_values)
        senders.scatter_add_(1, places, (own_values != 0).float())
    if merge != Merge.AGREEMENT:
        return sums.div_(senders.clamp_(min=1) if merge == Merge.SENDERS else sums.new_full((), len(values))), sent
    ratios = sums.square().sum(1) / values.square().sum((0, 2)).clamp_(min=FADED)
    return sums.div_(ratios.clamp_(min=1).mul_(len(values)).sqrt_()[:, None]), sent


def inverse_along_rows(values: Tensor, positions: Tensor, height: int, basis: Tensor) -> Tensor:
    """Each row of each block as a weighted sum of a few rows of `basis`, at a fraction of a matrix product's cost."""
    blocks, width = len(values), len(basis)
    rows = positions // width
    counts = rows.new_zeros((blocks, height)).scatter_add_(1, rows, torch.ones_like(rows)).view(-1)
    columns, starts = (positions - rows * width).flatten(), counts.cumsum(0) - counts
    sums = functional.embedding_bag(columns, basis, starts, mode="sum", per_sample_weights=values.flatten())
    return sums.view(blocks, height, width)
