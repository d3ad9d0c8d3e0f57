"""Which modules FSDP gathers one at a time."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .._upstream.patching import wrap_method


def modules_to_wrap(model: nn.Module, is_block: Callable[[nn.Module], bool], lists_only: bool) -> list[nn.Module]:
    """The outermost blocks that are safe to gather on their own. Everything else stays with the root.

    With `lists_only`, a block must be an item of a list of layers. Models name their embeddings among their blocks
    too, but read those weights from outside.
    """
    uses = _uses(model)

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        if _is_optional_tower(parent, model):
            return
        placed = not lists_only or isinstance(parent, nn.ModuleList | nn.Sequential)
        for child in parent.children():
            own = _uses(child) if placed and is_block(child) else None
            if own and all(uses[parameter] == count for parameter, count in own.items()):  # nothing tied to outside
                yield child
            else:
                yield from search(child)

    return list(search(model))


def _is_optional_tower(module: nn.Module, model: nn.Module) -> bool:
    """A model of text runs its encoder of images or sound only for the batches that have some.

    Block by block, a process without any would have to take part in each gather and each reduction of its peers.
    """
    if module is model or getattr(model, "main_input_name", None) != "input_ids":
        return False
    if hasattr(type(module), "main_input_name") and (
        module.main_input_name != "input_ids" or "text" not in getattr(module, "input_modalities", "text")
    ):
        return True
    # Many towers inherit both declarations from their whole model, or make none. Their config gives them away.
    config: Any = vars(module).get("config")
    if not hasattr(config, "get_text_config") or hasattr(config.get_text_config(), "vocab_size"):
        return False
    return bool(re.search("Vision|Visual|Image|Video|Audio|Speech", type(config).__name__))


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def checkpoint_activations(layer: nn.Module) -> None:
    """Inside FSDP's hooks, so that recomputing needs no gather of its own."""
    wrap_method(layer, "forward", _checkpointed)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    kwargs = {key: _without_cache(value) for key, value in kwargs.items()}
    return checkpoint(forward, *map(_without_cache, args), use_reentrant=False, **kwargs)


def _without_cache(value: Any) -> Any:
    """Recomputing would append to a key-value cache a second time."""
    return None if hasattr(value, "get_seq_length") else value
