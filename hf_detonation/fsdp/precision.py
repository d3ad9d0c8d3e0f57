"""Mixed precision as on one process: autocast decides what is computed in 16 bits, in every layout."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .._upstream.patching import wrap_as_method
from ..distributed.parameters import owners_of
from ..optimizer.model.guess_in_place import UNDER_BF16_AUTOCAST
from .whole.gathered_copies import rounded

HALF = (torch.bfloat16, torch.float16)
_KEPT_NARROW = "_detonation_kept_narrow"
_FITTED = "_detonation_fitted"
_UNCACHED = "_detonation_uncached"
_NORMS = (
    *(nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def settle_policy(
    model: nn.Module, policy: MixedPrecisionPolicy | None, device: torch.device, weight_bits: int
) -> MixedPrecisionPolicy:
    """Trainable weights are about to get so many bits; keep the rest of the forward pass fit to meet them."""
    policy = policy or MixedPrecisionPolicy()
    if not any(p.requires_grad and (p.dtype in HALF or weight_bits == 16) for p in model.parameters()):
        return policy
    if weight_bits == 16:
        policy = _policy_for_16_bits(policy)
    else:
        policy = policy if policy.param_dtype else _policy_for_frozen(model, policy)
        keep_narrow(model, policy, device)
    is_mixed = weight_bits == 16 or any(p.dtype in HALF and not p.requires_grad for p in model.parameters())
    if policy.param_dtype in HALF and is_mixed:
        # A script may call a model inside the whole one, whose weights were all of one type when it was written.
        for module in model.modules():
            if module is not model and hasattr(type(module), "save_pretrained"):
                wrap_as_method(module, "forward", partial(_call_in, device.type, policy.param_dtype))
    return policy


def keep_narrow(model: nn.Module, policy: MixedPrecisionPolicy | None, device: torch.device) -> None:
    """Embeddings and experts that were loaded in autocast's type go on computing in it, as in the script alone.

    Autocast does not round them. In fp32, they would double the activations, and take experts off the fast kernels.
    """
    if policy is None or policy.param_dtype not in HALF:
        return
    for module in model.modules():
        if (isinstance(module, nn.Embedding) and module.max_norm is None) or type(module).__name__.endswith("Experts"):
            own = module.named_parameters(recurse=False)
            names = {name for name, weight in own if weight.requires_grad and weight.dtype == policy.param_dtype}
            if names and _KEPT_NARROW not in vars(module):
                module.register_forward_pre_hook(partial(_show_narrow, device.type, policy.param_dtype))
                module.register_forward_hook(_hide_narrow, always_call=True)
            if names:
                vars(module).setdefault(_KEPT_NARROW, set()).update(names)


def _show_narrow(device_type: str, dtype: torch.dtype, module: nn.Module, args: Any) -> None:
    """An attribute of the object hides the parameter of that name."""
    if torch.is_autocast_enabled(device_type):
        vars(module).update({name: rounded(getattr(module, name), dtype) for name in vars(module)[_KEPT_NARROW]})


def _hide_narrow(module: nn.Module, *unused: Any) -> None:
    for name in vars(module)[_KEPT_NARROW]:
        vars(module).pop(name, None)


def _policy_for_16_bits(policy: MixedPrecisionPolicy) -> MixedPrecisionPolicy:
    """Autocast lets bf16 weights meet a script's fp32 inputs, and frozen fp32 weights."""
    if policy.param_dtype == torch.float16:
        raise ValueError(
            "weight_bits=16 holds the weights in bf16, and this script computes in fp16. Choose bf16 as its mixed "
            "precision, or weight_bits=32."
        )
    return replace(policy, param_dtype=policy.param_dtype or torch.bfloat16)


def _policy_for_frozen(model: nn.Module, policy: MixedPrecisionPolicy) -> MixedPrecisionPolicy:
    frozen = {parameter.dtype for parameter in model.parameters() if not parameter.requires_grad}
    if torch.bfloat16 in frozen:
        return replace(policy, param_dtype=torch.bfloat16)
    for module in model.modules():
        _widen_buffers(module)
    # fp16 would need loss scaling, which was not asked for.
    return replace(policy, param_dtype=torch.float32) if torch.float16 in frozen else policy


def _widen_buffers(module: nn.Module) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.dtype in HALF:
            setattr(module, name, buffer.float())


def gathered_types(model: nn.Module, policy: MixedPrecisionPolicy) -> Callable[[Tensor], torch.dtype]:
    """The type in which FSDP is to gather a weight: 16 bits only where each of its modules lets autocast round it."""
    owners = owners_of(model)

    def is_rounded(module: nn.Module, name: str) -> bool:
        is_product = isinstance(module, _PRODUCTS) or type(module).__name__ == "Conv1D"  # GPT-2's linear layer
        return (name == "weight" and is_product) or name in vars(module).get(_KEPT_NARROW, ())

    def dtype_of(weight: Tensor) -> torch.dtype:
        narrow = all(is_rounded(*place) for place in owners.get(id(weight), ()))
        widened = policy.param_dtype == torch.float32 and weight.dtype in HALF
        return policy.param_dtype if policy.param_dtype and (narrow or widened) else weight.dtype

    return dtype_of


def autocast(model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> None:
    """As Accelerate does, and for `generate` too, which runs parts of the model without its `forward`."""
    if dtype not in HALF:
        return
    if dtype == torch.bfloat16:
        UNDER_BF16_AUTOCAST.add(model)
    wrap_as_method(model, "forward", partial(_forward_in, device.type, dtype))
    for module in model.modules():
        if hasattr(type(module), "generate"):
            wrap_as_method(module, "generate", partial(_call_in, device.type, dtype))


def fit_norms(model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> None:
    """Under autocast, fp32 numbers meet the 16-bit weights of these layers, whose kernels refuse that."""
    for module in model.modules() if dtype in HALF else ():
        weight = getattr(module, "weight", None) if isinstance(module, _NORMS) else None
        if weight is not None and weight.dtype == torch.float32:  # training has widened it, and not its statistics
            _widen_buffers(module)
        if weight is None or weight.dtype not in HALF or _FITTED in vars(module):
            continue
        if isinstance(module, nn.LayerNorm | nn.GroupNorm):
            if device.type == "cpu":
                module.register_forward_pre_hook(_cast_to_weight)
        else:
            module.register_forward_pre_hook(_show_wide)
            module.register_forward_hook(_hide_wide, always_call=True)
        vars(module)[_FITTED] = True


def _show_wide(norm: nn.Module, args: Any) -> None:
    """In the type of its running statistics, which 16 bits would keep from moving."""
    dtype = norm.running_mean.dtype if isinstance(norm.running_mean, Tensor) else torch.float32
    vars(norm).update({name: each.to(dtype) for name, each in norm.named_parameters(recurse=False)})


def _hide_wide(norm: nn.Module, *unused: Any) -> None:
    for name, _ in norm.named_parameters(recurse=False):
        vars(norm).pop(name, None)


def drop_casts(model: nn.Module, drops: bool = True) -> None:
    """Autocast would keep a 16-bit copy of each plain fp32 weight until the end of the pass."""
    if drops and _UNCACHED not in vars(model):
        switch = vars(model)[_UNCACHED] = [drops]
        for module in model.modules():
            for name in ("forward", "generate") if module is model or hasattr(type(module), "save_pretrained") else ():
                if hasattr(type(module), name):
                    wrap_as_method(module, name, partial(_call_uncached, switch))
    vars(model).get(_UNCACHED, [drops])[0] = drops


def _call_uncached(switch: list[bool], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(before and not switch[0])
    try:
        return method(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(before)


def _call_in(device_type: str, dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, dtype):
        return method(*args, **kwargs)


def _forward_in(device_type: str, dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return convert_to_fp32(_call_in(device_type, dtype, method, *args, **kwargs))


def _cast_to_weight(norm: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (args[0].to(norm.weight.dtype), *args[1:]) if args and norm.weight.dtype in HALF else args
