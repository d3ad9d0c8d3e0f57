"""A copy of a model with hollow tensors. Running it leaves the model, and what a script has hung on it, untouched."""

import copy
import logging
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from numbers import Number
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .hollow_tensors import hollow, stand_in
from .library_code import forget_cached_tensors, is_of_library, is_quantised_linear
from .patching import changed
from .torch_internals import uncompiled

_SHARED = (str, bytes, Number, Enum, type, range, slice, frozenset, re.Pattern, ModuleType, FunctionType)
_SHARED_TOO = (BuiltinFunctionType, torch.dtype, torch.device, torch.Size, np.dtype)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# A module may refer to a Trainer, and so to everything. What lies behind so many other objects is left out.
_DEPTH = 3
_FUSED = "hf_detonation_fused"


def twin_of(original: Any) -> Any:
    """Give that of a model, or of its inputs."""
    modules = list(original.modules()) if isinstance(original, nn.Module) else []
    if any(hasattr(type(module), "__del__") for module in modules):
        raise TypeError("A copy would close what it shares with the model.")
    copies: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    copies |= {id(module): copies[id(uncompiled(module))] for module in modules}

    def copied(value: Any, depth: int = 0) -> Any:
        if value is None or isinstance(value, (*_SHARED, *_SHARED_TOO)):
            return value
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                return copies.setdefault(id(value), stand_in(value))
            return copies.setdefault(id(value), nn.Parameter(hollow(value.shape, value.dtype), value.requires_grad))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, owner) if (owner := copied(value.__self__, depth)) is not None else None
        if isinstance(value, partial):
            function = copied(value.func, depth)
            return function and partial(function, *copied(value.args, depth), **copied(value.keywords, depth))
        if isinstance(value, tuple | set):
            return getattr(value, "_make", type(value))([copied(each, depth) for each in value])
        if isinstance(value, np.ndarray) or type(value) in (list, deque) or _is_plain_dict(value):
            own = copies[id(value)] = copy.copy(value)
            for key in value if isinstance(value, dict) else () if isinstance(value, np.ndarray) else range(len(value)):
                own[key] = copied(value[key], depth)
            return own
        is_plain = type(value).__new__ is object.__new__ and not hasattr(type(value), "__del__")
        if depth >= _DEPTH or not (is_plain and hasattr(value, "__dict__")):
            return None
        own = copies[id(value)] = object.__new__(type(value))
        vars(own).update(copied(vars(value), depth + (not hasattr(type(value), "get_text_config"))))
        return own

    # The libraries' hooks and replaced methods are part of what a model computes.
    for module in (module for module in modules if module is uncompiled(module)):
        own = vars(copies[id(module)])
        for name, value in vars(module).items():
            if name in _HOOKS:
                own[name] = type(value)({key: copied(hook) for key, hook in value.items() if is_of_library(hook)})
            elif not name.startswith(("_detonation", "_compiled")) and (
                not callable(getattr(type(module), name, None)) or is_of_library(value)
            ):
                own[name] = copied(value)
        if is_quantised_linear(module):
            _unpack(copies[id(module)])
    return copied(original)


def _is_plain_dict(value: Any) -> bool:
    return isinstance(value, dict) and type(value).__module__ in ("builtins", "collections")


def _unpack(linear: Any) -> None:
    """A quantised layer computes as a frozen one in 16 bits, and keeps as little."""
    linear.weight = nn.Parameter(hollow((linear.out_features, linear.in_features), torch.bfloat16), False)
    linear.__class__ = _Unpacked


class _Unpacked(nn.Linear):
    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.linear(values.bfloat16(), self.weight).to(values.dtype)


def replace_attention(twin: nn.Module, fused: Callable[..., Tensor]) -> None:
    """Kernels such as FlashAttention need a real GPU. `fused` takes their queries, keys and values."""
    for config in (vars(module).get("config") for module in twin.modules()):
        if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
            sys.modules["transformers"].AttentionInterface.register(
                _FUSED, lambda module, *tensors, **unused: (fused(*tensors[:3]).transpose(1, 2), None)
            )
            config._attn_implementation_internal = _FUSED  # type: ignore[union-attr]


@contextmanager
def unnoticed() -> Iterator[None]:
    """In here, hooks on all modules do not run, and transformers spends no warning and caches no tensor."""
    with ExitStack() as stack:
        stack.callback(forget_cached_tensors)
        for name in _HOOKS:
            stack.enter_context(changed(nn.modules.module, f"_global{name}", {}))
        if hasattr(logging.Logger, "warning_once"):
            stack.enter_context(changed(logging.Logger, "warning_once", lambda *args, **options: None))
        yield
