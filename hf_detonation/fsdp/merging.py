"""Lets PEFT merge an adapter into sharded weights. It gets them whole, one layer at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..distributed.parameters import local, owners_of
from ..optimizer.uncopied import Uncopied, wrap_uncopied
from .outside_reads import cut_like, gather
from .sharded_blocks import ShardedBlocks

_METHODS = ("merge", "unmerge")


def allow_merging(model: nn.Module, blocks: ShardedBlocks) -> None:
    for layer in model.modules():
        if all(hasattr(type(layer), name) for name in _METHODS) and not isinstance(layer.merge, Uncopied):
            for name in _METHODS:
                wrap_uncopied(layer, name, partial(_on_whole_weights, layer, blocks))


def _on_whole_weights(
    layer: nn.Module, blocks: ShardedBlocks, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    # A disabled adapter unmerges itself amid a pass, when the layer holds FSDP's gathered copies.
    behind = {key: shard for block in blocks.by_module.values() for key, shard in block.shards_by_copy().items()}
    owners = owners_of(layer)
    pairs = [(held, behind.get(id(held), held)) for held in layer.parameters()]
    pairs = [(held, shard) for held, shard in pairs if isinstance(shard, DTensor)]
    if pairs:
        blocks.order.require_all("merge or unmerge an adapter")
    for held, shard in pairs:
        whole = nn.Parameter(gather(shard).clone(), held.requires_grad)
        for module, name in owners[id(held)]:
            module.register_parameter(name, whole)
    try:
        return method(*args, **kwargs)
    finally:
        with torch.no_grad():
            for held, shard in pairs:
                module, name = owners[id(held)][0]
                merged = getattr(module, name)
                local(shard).copy_(local(cut_like(shard, merged)))
                if held is not shard:
                    held.data.copy_(merged)
                for module, name in owners[id(held)]:
                    module.register_parameter(name, held)
