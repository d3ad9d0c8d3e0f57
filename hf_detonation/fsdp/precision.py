"""Mixed precision under FSDP, with the behaviour that a script has without FSDP wherever the two differ."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .._upstream.patching import wrap_as_method

HALF = (torch.bfloat16, torch.float16)


def settle_policy(model: nn.Module, policy: MixedPrecisionPolicy | None) -> MixedPrecisionPolicy:
    """Trainable weights become fp32; keep the rest of the forward pass fit to meet them."""
    policy = policy or MixedPrecisionPolicy()
    if policy.param_dtype is not None or not any(p.requires_grad and p.dtype in HALF for p in model.parameters()):
        return policy
    frozen = {parameter.dtype for parameter in model.parameters() if not parameter.requires_grad}
    if torch.bfloat16 in frozen:
        return replace(policy, param_dtype=torch.bfloat16)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dtype in HALF:
                setattr(module, name, buffer.float())
    # fp16 would need loss scaling, which was not asked for.
    return replace(policy, param_dtype=torch.float32) if torch.float16 in frozen else policy


def fp32_norms(model: nn.Module, policy: MixedPrecisionPolicy) -> list[nn.Module]:
    """The modules that must keep fp32 weights: BatchNorm refuses weights of another type than its statistics."""
    if policy.param_dtype not in HALF:
        return []
    tracking = (m for m in model.modules() if getattr(getattr(m, "running_mean", None), "dtype", None) == torch.float32)
    return [module for module in tracking if list(module.parameters(recurse=False))]


def cast_inputs(dtype: torch.dtype | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """In place of FSDP's cast of all inputs, which would round labels and turn a large token count into infinity."""
    if dtype not in HALF:
        return args, kwargs

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() and value.ndim else value

    return tuple(map(cast, args)), {key: value if "label" in key else cast(value) for key, value in kwargs.items()}


def autocast(model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> None:
    """As Accelerate does, and for `generate` too, which runs parts of the model without its `forward`."""
    if dtype not in HALF:
        return
    wrap_as_method(model, "forward", partial(_forward_in, device.type, dtype))
    for module in model.modules():
        if hasattr(type(module), "generate"):
            wrap_as_method(module, "generate", partial(_call_in, device.type, dtype))
        # On CPU, autocast lets the fp32 output of a trained layer reach these, and frozen 16-bit weights refuse it.
        weight = getattr(module, "weight", None) if isinstance(module, nn.LayerNorm | nn.GroupNorm) else None
        if device.type == "cpu" and weight is not None and weight.dtype in HALF:
            module.register_forward_pre_hook(_cast_to_weight)


def _call_in(device_type: str, dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, dtype):
        return method(*args, **kwargs)


def _forward_in(device_type: str, dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return convert_to_fp32(_call_in(device_type, dtype, method, *args, **kwargs))


def _cast_to_weight(norm: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (args[0].to(norm.weight.dtype), *args[1:]) if args and norm.weight.dtype in HALF else args
