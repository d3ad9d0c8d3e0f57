"""Every use of a private upstream name, apart from the Trainer methods that our subclass overrides.

`tests/test_compat.py` pins each of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch import Tensor, nn

from ..distributed.parameters import local


def existing_device() -> torch.device | None:
    """The device that Accelerate has chosen, if it has started."""
    return PartialState._shared_state.get("device")


def accelerator_state() -> dict[str, Any]:
    """What the last `Accelerator` was built with; empty if there is none."""
    return AcceleratorState._shared_state


def forget_accelerator() -> None:
    """A second `Accelerator` ignores its own arguments, plugins too, while the state of the first exists."""
    AcceleratorState._reset_state()


def enable_fsdp(device: torch.device, local_rank: int) -> None:
    """Accelerate drops an FSDP plugin in silence unless it believes that it runs on several GPUs."""
    PartialState._shared_state.update(
        distributed_type=DistributedType.MULTI_GPU,
        backend="gloo" if device.type == "cpu" else dist.get_backend(),  # which may be "undefined" on CPU
        device=device,
        num_processes=dist.get_world_size(),
        process_index=dist.get_rank(),
        local_process_index=local_rank,
    )


class Prepared(NamedTuple):
    models: list[nn.Module]
    optimizers: list[Any]
    """Accelerate's wrappers, each with an `optimizer`."""
    schedulers: list[Any]
    loaders: list[Any]
    objects: list[Any]
    save_hooks: list[Callable[..., None]]
    load_hooks: list[Callable[..., None]]


def prepared(accelerator: Accelerator) -> Prepared:
    """All that was prepared with `accelerator`, or registered for its checkpoints."""
    return Prepared(
        accelerator._models,
        accelerator._optimizers,
        accelerator._schedulers,
        accelerator._dataloaders,
        accelerator._custom_objects,
        list(accelerator._save_model_state_pre_hook.values()),
        list(accelerator._load_model_state_pre_hook.values()),
    )


def mark_prepared(accelerator: Accelerator, model: nn.Module) -> None:
    """Otherwise Trainer prepares a model alone before it evaluates it, which Accelerate 1.15 refuses under FSDP2."""
    if not accelerator._models:
        accelerator._models.append(model)


def register_sharded(accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """The rest of `prepare`, which compiles the model if asked. Accelerate 1.15 refuses a model alone before that."""
    (model,) = accelerator._prepare_fsdp2(model)
    return model


def mark_wrapper(wrapper: Any) -> None:
    """As `prepare` does, so that a second call does not wrap it again."""
    wrapper._is_accelerate_prepared = True


def reduce_unused_gradients(layer: Any) -> None:
    """Make FSDP reduce zeros for parameters without a gradient; otherwise a node's processes send different sizes.

    torch has a switch for this from 2.13 on, which fails under accumulation with a `reduce_dtype`.
    """

    def fill_first(group: Any, post_backward: Callable[..., None], *unused: Any) -> None:
        for param in group.fsdp_params:
            gathered = getattr(param, "_unsharded_param", None)
            if gathered is not None and gathered.requires_grad and gathered.grad is None:
                gathered.grad = torch.zeros_like(gathered)
        post_backward(*unused)

    state = layer._get_fsdp_state()
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        group.post_backward = partial(fill_first, group, group.post_backward)


def agree_on_overflow(scaler: Any, optimizer: torch.optim.Optimizer, anywhere: Callable[[bool], bool]) -> None:
    """Make every process's GradScaler see any one's overflow, so that all skip, and keep the same scale.

    The stock method also fails on a mix of sharded and whole gradients.
    """

    def unscale(optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        gradients = [local(p.grad) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        found = torch.zeros((), device=gradients[0].device if gradients else "cpu")
        if gradients := [gradient for gradient in gradients if gradient.numel()]:
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inv_scale.to(found.device))
        return {found_inf.device: torch.full_like(found_inf, anywhere(bool(found)))}

    scaler._unscale_grads_ = unscale
    vars(optimizer)["_step_supports_amp_scaling"] = False


def keep_trainable_layout(module: nn.Module) -> None:
    """On some CPUs an evaluation repacks bitsandbytes' 4-bit weights for inference, and training goes on with those."""
    if hasattr(module, "support_avx512bf16_for_cpu"):
        vars(module)["support_avx512bf16_for_cpu"] = False


@contextmanager
def losses_gathered(losses: Tensor) -> Iterator[None]:
    """Trainer's next log takes these for the processes' losses. It would pass them round a ring of all processes."""
    module = import_module("transformers.trainer")
    stock = module.nested_gather

    def answer(*unused: Any) -> Tensor:
        vars(module)["nested_gather"] = stock
        return losses

    vars(module)["nested_gather"] = answer
    try:
        yield
    finally:
        vars(module)["nested_gather"] = stock


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run `callback` when the pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(output) if isinstance(leaf, Tensor)]


def block_class_names(model: nn.Module) -> set[str]:
    """The classes that the transformers models within `model` say must be kept whole."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


@contextmanager
def saving_on_this_rank(model: nn.Module) -> Iterator[None]:
    """`save_pretrained` writes nothing except on global rank 0, even under `save_on_each_node`."""
    savers = [module for module in model.modules() if hasattr(type(module), "should_save_on_this_rank")]
    for module in savers:
        vars(module)["should_save_on_this_rank"] = bool
    try:
        yield
    finally:
        for module in savers:
            del vars(module)["should_save_on_this_rank"]
