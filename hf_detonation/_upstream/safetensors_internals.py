"""safetensors reads a tensor's memory by its address, and a `DTensor` has none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .patching import wrap_method

# For the function that writes tensors and the one that looks for tied weights: what it gets in place of a shard.
_PLAIN: dict[str, Callable[[Any], Tensor]] = {
    "_flatten_as_ptr": lambda shard: shard.detach().full_tensor().cpu(),
    "_remove_duplicate_names": lambda shard: torch.empty(1, dtype=shard.dtype, device="cpu"),
}


def accept_shards(identity: Callable[[Tensor], int]) -> None:
    """Two shards are one weight if their `identity` is equal."""

    def call(plain: Callable[[Any], Tensor], original: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensors, dict):
            keys = {name: identity(each) for name, each in tensors.items() if isinstance(each, DTensor)}
            made = {key: plain(tensors[name]) for key, name in {key: name for name, key in keys.items()}.items()}
            tensors = tensors | {name: made[key] for name, key in keys.items()}
        return original(tensors, *args, **kwargs)

    for name, plain in _PLAIN.items():
        if hasattr(safetensors.torch, name):
            wrap_method(safetensors.torch, name, partial(call, plain))
