"""Where torch keeps other tensors on a GPU than on a CPU, these stand in for its functions. They compute nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# CUDA's autocast runs these in fp32, and the CPU's does not.
_WIDENED = ("layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "pow", "__pow__", "exp", "log", "rsqrt")
_WIDENED_TOO = ("sum", "cumsum", "prod", "cumprod", "norm", "normalize", "expm1", "log1p", "reciprocal", "interpolate")


class _FusedAttention(torch.autograd.Function):
    """It keeps no scores."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        output = query.new_empty((*query.shape[:-3], query.shape[-2], query.shape[-3], value.shape[-1]))
        context.save_for_backward(query, key, value, bias, output, query.new_empty(query.shape[:-1], dtype=torch.float))
        return output.transpose(-3, -2)

    @staticmethod
    def backward(context: Any, *unused: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = context.saved_tensors
        of_bias = query.new_empty((*query.shape[:-1], key.shape[-2])) if context.needs_input_grad[3] else None
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), of_bias


def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *more: Any, **options: Any) -> Any:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    if query.ndim != 4 or (options.get("enable_gqa") and dtype == torch.float32):  # which no fused kernel takes
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, *more, **options)
    tensors = (each if each is None else each.to(dtype) for each in (query, key, value, attn_mask))
    return _FusedAttention.apply(*tensors)


def _dropout(values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Its mask has a byte for each number."""
    return torch.native_dropout(values, p, True)[0] if training and p else values


def _widened(function: Callable[..., Any], values: Any, *args: Any, **options: Any) -> Any:
    if torch.is_autocast_enabled("cpu") and isinstance(values, Tensor) and values.is_floating_point():
        values, *args = (_wide(each) for each in (values, *args))  # type: ignore[assignment]
        options = {name: _wide(each) for name, each in options.items()}
    return function(values, *args, **options)


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16) else value


KERNELS: dict[Any, Callable[..., Any]] = {
    function: partial(_widened, function)
    for owner in (torch, Tensor, functional)
    for name in (*_WIDENED, *_WIDENED_TOO)
    if (function := getattr(owner, name, None))
} | {functional.scaled_dot_product_attention: attention, functional.dropout: _dropout}
