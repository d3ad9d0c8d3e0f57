"""Tells a model's code that libraries have written from a script's own, which may do anything when it runs."""

import gc
import sys
from collections.abc import Iterator
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..distributed.parameters import is_packed
from .hollow_tensors import Hollow
from .torch_internals import tensors_in, uncompiled

_LIBRARIES = ("transformers.", "kernels.", "peft.", "liger_kernel.", "cut_cross_entropy.")
# With these packages, such layers take kernels on a GPU that keep far less than their code for a CPU does.
_KERNELS = {"mamba_ssm": "Mamba", "fla": "GatedDeltaNet"}
_CACHE = type(cache(id))


def is_of_library(function: Any, of_torch: str = "torch.nn.") -> bool:
    """A wrapper may have taken the name of what it wraps, but not its globals."""
    if isinstance(function, partial):
        return is_of_library(function.func, of_torch)
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return f"{home}.".startswith((of_torch, *_LIBRARIES))


def library_part(model: nn.Module) -> nn.Module | None:
    """Give the model, or a model of transformers in it with most of its weights, if all of that is library code."""
    if all(map(_is_known, model.modules())):
        return model
    large = (each for each in filter(is_pretrained, model.modules()) if 2 * _size(each) > _size(model))
    return next((each for each in large if all(map(_is_known, each.modules()))), None)


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers. An adapter's wrapper passes the attribute on, but its class lacks it."""
    return hasattr(type(module), "supports_gradient_checkpointing")


def is_quantised_linear(module: nn.Module) -> bool:
    weights = (each for each in module.parameters(recurse=False) if not isinstance(each, Hollow))
    return hasattr(module, "in_features") and any(map(is_packed, weights))


def _size(model: nn.Module) -> int:
    return sum(map(Tensor.numel, model.parameters()))


def _is_known(module: nn.Module) -> bool:
    kind = type(uncompiled(module))
    if any(package in sys.modules and layer in kind.__name__ for package, layer in _KERNELS.items()):
        return False
    return is_quantised_linear(module) or (is_of_library(module, "torch.") and is_of_library(kind.forward, "torch."))


def forget_cached_tensors() -> None:
    """Some models keep a table or a mask in an `lru_cache`, where the next caller would find it."""
    for each in _functions():
        if type(each) is _CACHE and tensors_in([own for own in gc.get_referents(each) if own is not vars(each)]):
            each.cache_clear()


def _functions() -> Iterator[Any]:
    """Give what the libraries' modules and classes hold, and what a decorator there has wrapped."""
    for name, module in list(sys.modules.items()):
        own = list(vars(module).values()) if name.startswith(_LIBRARIES) and type(module) is ModuleType else []
        classes = [each for each in own if issubclass(type(each), type) and each.__module__ == name]
        for each in (*own, *(member for kind in classes for member in vars(kind).values())):
            yield (each := each.__func__ if type(each) in (staticmethod, classmethod) else each)
            yield from gc.get_referents(*each.__closure__ or ()) if type(each) is FunctionType else ()
