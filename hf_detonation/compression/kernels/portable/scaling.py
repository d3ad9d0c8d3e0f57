"""Divides blocks of the gradient by the running RMS of their rows and columns, as `contract.py` defines."""

import torch
from torch import Tensor

from ...buckets import Piece
from ...update_rules import Rates
from ..contract import FADED


def scale(blocks: Tensor, piece: Piece, scales: Tensor, rates: Rates) -> None:
    """In place, on a piece as `(down, across, height, width)`. `scales` are those of its whole shard."""
    (height, width), length = piece.block[:2], scales.shape[1]
    own = scales.as_strided(
        (piece.down, piece.across, 1 + height + width),
        (piece.blocks_per_band * length, length, 1),
        int(scales.storage_offset()) + piece.first_block * length,
    )
    seen, rows, columns = own.split([1, height, width], -1)
    seen.mul_(rates.beta2).add_(1 - rates.beta2)
    row_sizes = _take_in(rows, blocks.square().mean(-1), rates.beta2).div(seen).sqrt_()[..., None]
    inverses = torch.where(row_sizes > 0, 1 / row_sizes, 0)
    _take_in(columns, (blocks * inverses).square_().mean(-2), rates.beta2)
    column_sizes = (columns / columns.mean(-1, keepdim=True).clamp_(min=FADED)).sqrt_()[..., None, :]
    blocks.div_((row_sizes * column_sizes).add_(rates.eps).mul_(rates.damping))


def _take_in(means: Tensor, squares: Tensor, beta: float) -> Tensor:
    means.mul_(beta).add_(squares, alpha=1 - beta)
    return means.masked_fill_(means < FADED, 0)
