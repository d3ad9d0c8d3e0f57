"""The options of Trainer and Accelerate that cannot be honoured, each with what to do instead."""

import warnings
from datetime import timedelta
from typing import Any

from accelerate.utils import DistributedType
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy

OTHER_PARALLELISM = ("tp_size", "cp_size", "sp_size")
PLUGIN_OPTIONS = ("ignored_modules", "activation_checkpointing_offload", "param_init_fn", "sharding_strategy")
WRAP_POLICIES = (transformer_auto_wrap_policy, size_based_auto_wrap_policy)
"""The only functions that may be an `auto_wrap_policy`."""
NOT_RESHARDING = ("false", "shard_grad_op", "no_shard", "hybrid_shard_zero2")
"""In the words of either version of FSDP, the values that turn `reshard_after_forward` off."""
_NO_DDP = "there is no DistributedDataParallel here; leave it out"
_NO_OPTIM = "FlexDeMo is the optimizer; leave it out, and choose `update` or `overrides` in DetonationConfig"
_TRAINING_ARGUMENTS = {
    "deepspeed": "the model is sharded with FSDP; leave it out",
    "auto_find_batch_size": "a process that retried alone would leave the others waiting; set the batch size",
    "fp16_full_eval": "it would round the fp32 weights for good; use fp16=True",
    "bf16_full_eval": "it would round the fp32 weights for good; use bf16=True",
    "optim_args": _NO_OPTIM,
    "optim_target_modules": _NO_OPTIM,
    "ddp_bucket_cap_mb": _NO_DDP,
    "ddp_broadcast_buffers": _NO_DDP,
    "ddp_static_graph": _NO_DDP,
}
# What `optim` is by default, with or without a GPU.
_REPLACED_OPTIMS = ("adamw_torch", "adamw_torch_fused")
_ADAM_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}


def _refuse(option: str, way_out: str) -> None:
    raise ValueError(f"hf_detonation does not support {option}: {way_out}.")


def check_training_arguments(args: Any) -> None:
    for name, way_out in _TRAINING_ARGUMENTS.items():
        if getattr(args, name, None):
            _refuse(name, way_out)
    if args.optim not in _REPLACED_OPTIMS:
        _refuse(f"optim={getattr(args.optim, 'value', args.optim)!r}", _NO_OPTIM)
    if args.fsdp and args.fsdp_config.get("xla"):
        _refuse("FSDP on XLA", "it runs on CPU and CUDA; take xla out of fsdp_config")
    if args.fsdp and (args.fsdp_plugin_args or {}).get("fsdp_version") == 1:
        _refuse("fsdp_version=1", "leave the version out of fsdp_config, or choose 2")
    if args.fsdp_config and not args.fsdp:
        _refuse("fsdp_config without fsdp", "Trainer would not read it; pass fsdp=True too")


def warn_of_unused_adam_arguments(args: Any, scales: bool) -> None:
    """They describe the AdamW that the user chose to replace, so a script that has them still runs."""
    unused = ["adam_beta1"] if scales else _ADAM_DEFAULTS
    if changed := [name for name in unused if getattr(args, name) != _ADAM_DEFAULTS[name]]:
        warnings.warn(f"This method has no AdamW, so it does not use {' or '.join(changed)}.", stacklevel=2)


def check_accelerator(accelerator: Any, timeout_seconds: float) -> None:
    if accelerator.distributed_type != DistributedType.FSDP:
        _refuse(accelerator.distributed_type.value, "the model is sharded with FSDP; leave its plugin out")
    if accelerator.fp8_enabled or accelerator.has_fp8_handler:
        _refuse("fp8", "choose bf16 or fp16")
    if (ddp := accelerator.ddp_handler) is not None:
        for name in ("comm_hook", "comm_wrapper", "static_graph", "bucket_cap_mb"):
            if getattr(ddp, name) != getattr(type(ddp), name):
                _refuse(f"{name} in DistributedDataParallelKwargs", _NO_DDP)
    if not getattr(accelerator.autocast_handler, "enabled", True):
        _refuse("AutocastKwargs(enabled=False)", "give the plugin a mixed_precision_policy instead")
    asked = {} if accelerator.init_handler is None else accelerator.init_handler.to_kwargs()
    if "init_method" in asked or asked.get("timeout") not in (None, timedelta(seconds=timeout_seconds)):
        _refuse(
            "InitProcessGroupKwargs",
            "the plugin has joined the processes already; use DetonationPlugin(timeout_seconds=...), "
            "or call torch.distributed.init_process_group before it",
        )


def check_parallelism(name: str, size: int) -> None:
    if size > 1:
        raise ValueError(f"{name}={size} is not supported: replicas are sharded with FSDP only. Set it to 1.")


def parallelism_shard_size(config: Any) -> int:
    """The shard size in a `ParallelismConfig`, which must ask for nothing else."""
    for name in OTHER_PARALLELISM:
        check_parallelism(name, getattr(config, name))
    return config.dp_shard_size
