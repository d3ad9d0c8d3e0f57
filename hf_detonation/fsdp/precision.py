"""Mixed precision under FSDP, with the behaviour that a script has without FSDP wherever the two differ."""

from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .._upstream.patching import replace_method

_HALF = (torch.bfloat16, torch.float16)


def settle_policy(model: nn.Module, policy: MixedPrecisionPolicy | None) -> MixedPrecisionPolicy:
    """Trainable weights become fp32; keep the rest of the forward pass fit to meet them."""
    policy = policy or MixedPrecisionPolicy()
    if policy.param_dtype is not None or not any(p.requires_grad and p.dtype in _HALF for p in model.parameters()):
        return policy
    frozen = {parameter.dtype for parameter in model.parameters() if not parameter.requires_grad}
    if torch.bfloat16 in frozen:
        return replace(policy, param_dtype=torch.bfloat16)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dtype in _HALF:
                setattr(module, name, buffer.float())
    # fp16 would need loss scaling, which was not asked for.
    return replace(policy, param_dtype=torch.float32) if torch.float16 in frozen else policy


def fp32_norms(model: nn.Module, policy: MixedPrecisionPolicy) -> list[nn.Module]:
    """The modules that must keep fp32 weights: BatchNorm refuses weights of another type than its statistics."""
    if policy.param_dtype not in _HALF:
        return []
    tracking = (m for m in model.modules() if getattr(getattr(m, "running_mean", None), "dtype", None) == torch.float32)
    return [module for module in tracking if list(module.parameters(recurse=False))]


def autocast_root(model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> None:
    """In place of FSDP's cast of all inputs, which would round labels and turn a large token count into infinity."""
    if dtype not in _HALF:
        return

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() and value.ndim else value

    def cast_inputs(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return tuple(map(cast, args)), {key: value if "label" in key else cast(value) for key, value in kwargs.items()}

    model.register_forward_pre_hook(cast_inputs, with_kwargs=True)
    function = getattr(model.forward, "__func__", None)
    forward = convert_outputs_to_fp32(torch.autocast(device.type, dtype)(function or model.forward))
    # As a method, since Trainer reads its signature.
    replace_method(model, "forward", MethodType(forward, model) if function else forward)
