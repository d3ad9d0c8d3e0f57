"""Reads one saved replica's tensors, cut for any number of processes."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ..compression.buckets import Block, fold, plan_blocks, rows_of
from ..compression.kernels.contract import dct_basis
from .files import Damaged, inside
from .manifest import Manifest, TensorInfo


class Tiling(NamedTuple):
    """How `demo` and `topk` store a momentum."""

    chunk: int
    dct: bool


class SavedReplica(ExitStack):
    """Its files must have been verified. They are open until the context ends."""

    def __init__(self, folder: Path, manifest: Manifest, replica: int) -> None:
        super().__init__()
        self._folder, self._manifest, self._replica = folder, manifest, replica
        self._open: dict[int, Any] = {}

    def path(self, shard: int, values: bool = False) -> Path:
        return inside(self._folder, self._manifest.shard_files(self._replica, shard)[values])

    def file(self, shard: int) -> Any:
        if shard not in self._open:
            self._open[shard] = self.enter_context(safe_open(self.path(shard), "pt"))
        return self._open[shard]

    def read(self, key: str, info: TensorInfo, shard: int, shards: int, tiling: Tiling | None = None) -> Tensor:
        """The `shard`-th of `shards` parts, flat. It may be backed by the file."""
        before = self._manifest.shard_size
        if not info.sharded:
            return self._get(key, shard % before, math.prod(info.shape))
        rest, wanted = info.shape[1:], rows_of(info.shape[0], shard, shards)
        if shards == before:
            return self._get(key, shard, len(wanted) * math.prod(rest))
        parts = []
        for old in range(before):
            rows = rows_of(info.shape[0], old, before)
            first, last = max(rows.start, wanted.start), min(rows.stop, wanted.stop)
            if first < last:
                whole = _retile(self._get(key, old, len(rows) * math.prod(rest)), (len(rows), *rest), tiling, True)
                parts.append(whole.view(len(rows), *rest)[first - rows.start : last - rows.start].flatten())
        return _retile(torch.cat(parts), (len(wanted), *rest), tiling, False) if parts else torch.zeros(0)

    def _get(self, key: str, shard: int, entries: int) -> Tensor:
        tensor = self.file(shard).get_tensor(key)
        if tensor.numel() != entries:
            raise Damaged(f"{key} in {self.path(shard)} has {tensor.numel()} entries, and the manifest says {entries}.")
        return tensor.flatten()


def _retile(flat: Tensor, shape: tuple[int, ...], tiling: Tiling | None, undo: bool) -> Tensor:
    """From row-major order to blocks and their coefficients or, with `undo`, back."""
    if tiling is None:
        return flat
    result = torch.empty_like(flat)
    plain, tiled = (result, flat) if undo else (flat, result)
    for bucket in plan_blocks({0: shape}, Block(tiling.chunk, tiling.chunk, 1, 32), 1, 1 << 20):
        for piece in bucket.parts:
            height, width = piece.block[:2]
            area = plain.view(fold(shape)).narrow(0, piece.row, piece.down * height)
            area = area.narrow(1, piece.column, piece.across * width)
            blocks = area.view(piece.down, height, piece.across, width).transpose(1, 2)
            stored = tiled.narrow(0, piece.momentum_start, piece.entries).view(blocks.shape)
            source, target = (stored, blocks) if undo else (blocks, stored)
            if tiling.dct:
                down, along = dct_basis(height).double(), dct_basis(width).double()
                source = down.T @ source.double() @ along if undo else down @ source.double() @ along.T
            target.copy_(source)
    return result
