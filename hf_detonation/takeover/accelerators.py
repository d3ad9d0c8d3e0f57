"""Gives a plain loop's `Accelerator` our plugin, and has it prepare an AdamW as FlexDeMo."""

import atexit
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState

from .._upstream import accelerate_internals
from .._upstream.patching import wrap_method
from ..config import settings_file
from ..fsdp.full_state_dict import MEETING_SECONDS
from ..plugin import DetonationPlugin, unsupported
from . import adamw
from .decision import DECISION
from .sharding_options import translate_environment, translate_for_loop
from .training_alone import check_backward

__all__ = ["Accelerator", "as_fsdp2", "construct", "lend_shards_to_the_end", "prepare_adamw"]

# The arguments of Accelerate's FSDP plugin that mean the same in both versions of FSDP.
_KEPT = ("transformer_cls_names_to_wrap", "min_num_params", "activation_checkpointing")


def construct(original: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    """In place of `Accelerator.__init__`."""
    bound = inspect.signature(original).bind(accelerator, *args, **kwargs)
    given = bound.arguments
    if isinstance(given.get("fsdp_plugin"), DetonationPlugin) or not DECISION.take():
        return original(accelerator, *args, **kwargs)
    translate_environment()
    if given.get("megatron_lm_plugin"):
        raise ValueError("hf_detonation does not support Megatron-LM: replicas are sharded with FSDP only.")
    most_norm, options = translate_for_loop(given), _plugin_options(given)
    if not isinstance(accelerate_internals.accelerator_state().get("fsdp_plugin"), DetonationPlugin):
        if given.get("cpu"):
            PartialState(cpu=True)
        given["fsdp_plugin"] = DetonationPlugin(**options)
    original(*bound.args, **bound.kwargs)
    wrap_method(accelerator, "prepare_optimizer", partial(prepare_adamw, options.get("timeout_seconds")))
    wrap_method(accelerator, "backward", check_backward)
    if most_norm is not None:
        _clip_as_deepspeed(accelerator, most_norm)
    return lend_shards_to_the_end(accelerator)


def _clip_as_deepspeed(accelerator: Any, most_norm: float) -> None:
    """That clips at the end of a step's last backward pass, and the script's own call only gives the norm."""
    clip, norm = accelerator.clip_grad_norm_, None

    def backward(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        nonlocal norm
        original(*args, **kwargs)
        if accelerator.sync_gradients:
            models = accelerate_internals.prepared(accelerator).models
            norm = clip([each for model in models for each in model.parameters()], most_norm)

    wrap_method(accelerator, "backward", backward)
    wrap_method(accelerator, "clip_grad_norm_", lambda *args, **kwargs: norm)


def prepare_adamw(timeout_seconds: float | None, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    adamw.adopt(optimizer, timeout_seconds)
    DECISION.report()
    return original(optimizer, *args, **kwargs)


def lend_shards_to_the_end(accelerator: Any) -> None:
    """A script for DDP saves on its main process, while the others end. Here that one needs their shards."""
    order = accelerator.state.fsdp_plugin._models.order

    def lend() -> None:
        if getattr(sys, "last_value", None) is None:
            with suppress(RuntimeError, ValueError):  # the processes have parted already
                order.meet(MEETING_SECONDS)

    def end_training(original: Callable[[], None]) -> None:
        order.meet()
        atexit.unregister(lend)
        original()

    atexit.register(lend)
    wrap_method(accelerator, "end_training", end_training)


def as_fsdp2(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of Accelerate's FSDP plugin, without those that ours has no use for."""
    if options.get("fsdp_version") == 1:
        DECISION.translate("FSDP1 to FSDP2")
    for name in (name for name in unsupported.PLUGIN_OPTIONS if options.get(name)):
        DECISION.set_aside(name)
    kept = {name: options[name] for name in _KEPT if options.get(name)}
    if callable(policy := options.get("auto_wrap_policy")) and policy not in unsupported.WRAP_POLICIES:
        DECISION.set_aside("a function as auto_wrap_policy")
    elif policy:
        kept["auto_wrap_policy"] = policy
    offload, reshards = options.get("cpu_offload"), options.get("reshard_after_forward")
    if offload and getattr(offload, "offload_params", True) and type(offload).__name__ != "OffloadPolicy":
        kept["cpu_offload"] = True
    if reshards is not None:
        word = str(getattr(reshards, "name", reshards)).lower()
        kept["reshard_after_forward"] = word not in unsupported.NOT_RESHARDING
    return kept | {"fsdp_version": 2}


def _plugin_options(given: dict[str, Any]) -> dict[str, Any]:
    """Takes out of an Accelerator's arguments what our plugin stands for."""
    theirs, options = given.pop("fsdp_plugin", None), {}
    if theirs is not None:
        options = as_fsdp2({each.name: getattr(theirs, each.name) for each in fields(theirs)})
    if (parallelism := given.pop("parallelism_config", None)) is not None:
        unsupported.parallelism_shard_size(parallelism)
        DECISION.set_aside("parallelism_config")
    kept = []
    for handler in given.get("kwargs_handlers") or ():
        if isinstance(handler, InitProcessGroupKwargs):
            if handler.timeout and "timeout_seconds" not in settings_file.read():
                options["timeout_seconds"] = handler.timeout.total_seconds()
        elif isinstance(handler, DistributedDataParallelKwargs):
            DECISION.set_aside("DistributedDataParallelKwargs")
        else:
            kept.append(handler)
    given["kwargs_handlers"] = kept or None
    return options
