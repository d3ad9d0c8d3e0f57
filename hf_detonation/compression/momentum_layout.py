"""Between a tensor in row-major order and the blocks in which `demo` and `topk` keep their momentum."""

import torch
from torch import Tensor

from .buckets import Block, plan_blocks
from .kernels.contract import dct_basis
from .tiling import Shape, fold


def retile(flat: Tensor, shape: Shape, chunk: int, dct: bool, undo: bool = False) -> Tensor:
    """From row-major order to blocks, and with `dct` to their coefficients; with `undo`, back."""
    result = torch.empty_like(flat)
    plain, tiled = (result, flat) if undo else (flat, result)
    for bucket in plan_blocks({0: shape}, Block(chunk, chunk, 1, 32), 1, 1 << 20):
        for piece in bucket.parts:
            height, width = piece.block[:2]
            area = plain.view(fold(shape)).narrow(0, piece.row, piece.down * height)
            area = area.narrow(1, piece.column, piece.across * width)
            blocks = area.view(piece.down, height, piece.across, width).transpose(1, 2)
            stored = tiled.narrow(0, piece.momentum_start, piece.entries).view(blocks.shape)
            source, target = (stored, blocks) if undo else (blocks, stored)
            if dct:
                down, along = (dct_basis(side).to(flat.device).double() for side in (height, width))
                source = down.T @ source.double() @ along if undo else down @ source.double() @ along.T
            target.copy_(source)
    return result


def first_format_shape(shape: Shape) -> Shape:
    """Format 1 tiled each shard by itself, and a stack like any other tensor."""
    return (shape[0], shape[1] * shape[2]) if len(shape) == 3 else shape
