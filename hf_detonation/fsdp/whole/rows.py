"""Between a `DTensor`, of which each process of a replica holds some rows, and the whole tensor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from ..._upstream import dtensor_internals, torch_internals
from ...compression.tiling import held_rows


def held(shard: Any) -> Tensor:
    """This process's rows. A gradient flows through them."""
    with dtensor_internals.unwatched(), torch_internals.outside_inference_mode():
        own = DTensor.to_local(shard)
        return own if own.ndim == shard.ndim else own.view(0, *shard.shape[1:])


def cut(shard: Any, whole: Tensor) -> Tensor:
    """The rows of `whole` that match this process's of `shard`. Not a collective."""
    rows = held_rows(shard)
    return whole.expand(shard.shape)[rows.start : rows.stop].to(shard.device)


def sharded_like(shard: Any, own: Tensor) -> Tensor:
    """The `DTensor` whose rows on this process are `own`."""
    return dtensor_internals.from_rows(own.contiguous(), shard.device_mesh, shard.shape)


def stacked(mesh: Any, own: Tensor) -> Tensor:
    """The `DTensor` that has one row from each process."""
    return dtensor_internals.from_rows(own[None], mesh, torch.Size((mesh.size(), *own.shape)))


def gather(shard: Any) -> Tensor:
    """A new tensor with all rows, on the device that computes. A collective of the replica."""
    with dtensor_internals.unwatched(), torch_internals.outside_inference_mode(), torch.no_grad():
        mesh, own = shard.device_mesh, held(shard).detach()
        each = -(-len(shard) // mesh.size())
        whole = torch.empty((each * mesh.size(), *shard.shape[1:]), dtype=shard.dtype, device=mesh.device_type)
        padded = whole.new_zeros((each, *shard.shape[1:]))
        padded[: len(own)] = own
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in torch 2.11
        all_gather(whole.view(-1).view(torch.uint8), padded.view(-1).view(torch.uint8), group=mesh.get_group())
        return whole[: len(shard)].detach()


def average(shard: Any, whole: Tensor) -> Tensor:
    """This process's rows of the mean of every process's `whole`. A collective of the replica."""
    with dtensor_internals.unwatched(), torch.no_grad():
        mesh = shard.device_mesh
        mean = (whole.to(mesh.device_type, shard.dtype).expand(shard.shape) / mesh.size()).contiguous()
        dist.all_reduce(mean, group=mesh.get_group())
        return cut(shard, mean).clone()


def put(shard: Tensor, own: Tensor) -> None:
    """As a write through `data`, which a backward pass that is still to come does not refuse."""
    with torch.no_grad():
        held(shard).data.copy_(own)


def is_by_rows(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and tensor.placements == (Shard(0),)
