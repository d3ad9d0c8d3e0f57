"""Averages a block's gradients into its shards, in FSDP's place, where those are in bf16 or on the host.

FSDP would copy all of a block's gradients into one buffer, add in bf16 to the nearest, and under offload stop the
backward pass for a copy and an addition on the host. Here a piece at a time is reduced and added on the device, beside
the next block's backward pass. The sum so far comes from the host for that, and goes back.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._upstream import dtensor_internals
from ..compression.tiling import held_rows
from ..distributed import gradient_sums
from ..distributed.pinned import host_empty
from .whole import rows
from .whole.sources import source_of

PIECE_ENTRIES = 1 << 26


class Reducer:
    """One for a model. The host never waits for it before `finish`."""

    def __init__(self, device: torch.device, offloads: bool, pins: bool) -> None:
        self._device, self._offloads, self._pins = device, offloads, pins
        self._driver: Any = torch.get_device_module(device)
        self._stream = self._driver.Stream()
        self._in_use: list[Tensor] = []
        """What the stream reads. The allocator would give it away as soon as it is dropped."""

    def reduce(self, gradients: Sequence[tuple[Tensor, Tensor, torch.dtype]], factor: float) -> None:
        """Takes shards, each with this process's whole gradient and the type in which that travels. A collective."""
        self._catch_up()
        with dtensor_internals.unwatched(), torch.no_grad():
            work = [(*self._sum_of(shard), _by_process(shard, whole), dtype) for shard, whole, dtype in gradients]
            self._in_use = [each for total, _, _, whole, _ in work for each in (total, whole)]
            self._stream.wait_stream(self._driver.current_stream())
            with self._driver.stream(self._stream):
                for (shard, *_), (total, is_new, noise, whole, dtype) in zip(gradients, work, strict=True):
                    width = max(PIECE_ENTRIES // len(whole), 1)
                    for start in range(0, whole.shape[1], width):
                        mean = _mean(whole[:, start : start + width], dtype, shard)
                        own = total[start : start + width]
                        self._add(own, mean[: len(own)] if factor == 1 else mean[: len(own)] * factor, is_new, noise)

    def finish(self) -> None:
        """Afterwards the script may read the gradients."""
        if self._in_use and self._offloads:
            self._driver.synchronize()
        self._catch_up()

    def _catch_up(self) -> None:
        if self._in_use:
            self._driver.current_stream().wait_stream(self._stream)
            self._in_use = []

    def _sum_of(self, shard: Tensor) -> tuple[Tensor, bool, int | None]:
        """Give the flat rows of its gradient, whether they hold nothing yet, and the noise for this addition."""
        own = source_of(shard).parameter.sum
        if shard.grad is not None:
            if not rows.held(shard.grad).is_contiguous():
                dtensor_internals.set_rows(shard.grad, rows.held(shard.grad).contiguous())
            return rows.held(shard.grad).view(-1), False, own.next_noise()
        if self._offloads:
            total = host_empty((len(held_rows(shard)), *shard.shape[1:]), own.dtype, self._pins)
        else:
            total = torch.empty_like(rows.held(shard), dtype=own.dtype)
        own.begin(shard, dtensor_internals.with_rows(shard, total))
        return total.view(-1), True, None

    def _add(self, total: Tensor, part: Tensor, is_new: bool, noise: int | None) -> None:
        if is_new:
            total.copy_(part.to(total.dtype), non_blocking=True)
            return
        near = total.to(self._device, non_blocking=True, copy=self._offloads)
        gradient_sums.add(near, part, noise)
        if self._offloads:
            total.copy_(near, non_blocking=True)


def _by_process(shard: Any, whole: Tensor) -> Tensor:
    """Give a row for each process. The last ones end in zeros if their shards are shorter."""
    size = shard.device_mesh.size()
    if missing := -len(whole) % size:
        whole = torch.cat([whole, whole.new_zeros((missing, *whole.shape[1:]))])
    return whole.reshape(size, whole.numel() // size)


def _mean(piece: Tensor, dtype: torch.dtype, shard: Any) -> Tensor:
    if len(piece) == 1:
        return piece[0]
    mean, sent = piece.new_empty(piece.shape[1], dtype=dtype), piece.to(dtype).contiguous().view(-1)
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # its name in torch 2.11
    scatter(mean, sent, op=dist.ReduceOp.AVG, group=shard.device_mesh.get_group())
    return mean
