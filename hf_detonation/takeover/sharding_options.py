"""Translates what a script or its launcher asks of DeepSpeed or FSDP1. Neither changes what is learnt."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .decision import DECISION

LAUNCH_CONFIG = (
    *("mixed_precision", "gradient_accumulation_steps"),
    *("use_deepspeed", "deepspeed_config_file", "gradient_clipping"),
)
"""The flags of `accelerate launch` that `environment_of_launch_config` reads."""
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_OFFLOAD, _DEEPSPEED, _DEEPSPEED_FILE = (
    "FSDP_OFFLOAD_PARAMS",
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_DEEPSPEED_CONFIG_FILE",
)
_CLIPPING = "ACCELERATE_GRADIENT_CLIPPING"
_OFFLOAD_DEVICES = ("offload_param_device", "offload_optimizer_device")
_FSDP1_SHARDING = ("FSDP_SHARDING_STRATEGY", "FSDP_BACKWARD_PREFETCH", "FSDP_FORWARD_PREFETCH", "FSDP_USE_ORIG_PARAMS")
# By DeepSpeed's name, the argument that a number takes the place of.
_NUMBERS = {"gradient_accumulation_steps": "gradient_accumulation_steps", "gradient_clipping": "max_grad_norm"}


def environment_of_launch_config(config: Mapping[str, Any]) -> dict[str, str]:
    """What of an `accelerate launch` config matters beside its layout, as the variables that the launcher would set."""
    deepspeed = dict(config.get("deepspeed_config") or {}) | {k: v for k, v in config.items() if k in LAUNCH_CONFIG}
    found = {
        "ACCELERATE_MIXED_PRECISION": config.get("mixed_precision") not in (None, "no") and config["mixed_precision"],
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": deepspeed.get("gradient_accumulation_steps"),
        _DEEPSPEED: bool(config.get("use_deepspeed") or config.get("distributed_type") == "DEEPSPEED") and "true",
        _CLIPPING: deepspeed.get("gradient_clipping"),
        _DEEPSPEED_FILE: deepspeed.get("deepspeed_config_file"),
        _OFFLOAD: (config.get("fsdp_config") or {}).get("fsdp_offload_params") and "true",
    }
    found |= {f"ACCELERATE_DEEPSPEED_{name.upper()}": deepspeed.get(name) for name in _OFFLOAD_DEVICES}
    sizes = {name.upper(): size for name, size in (config.get("parallelism_config") or {}).items()}
    found |= {name: size for name, size in sizes.items() if name.endswith(("TP_SIZE", "CP_SIZE", "SP_SIZE"))}
    if config.get("distributed_type") == "MEGATRON_LM":
        raise ValueError("hf_detonation does not support Megatron-LM: replicas are sharded with FSDP only.")
    return {name: str(value) for name, value in found.items() if value and value != "auto"}


def translate_environment() -> None:
    """The variables that `accelerate launch`, or a tool, has set."""
    if os.environ.pop(_DEEPSPEED, "").lower() == "true":
        DECISION.translate("DeepSpeed to FSDP2 inside each node")
        devices = (os.environ.get(f"ACCELERATE_DEEPSPEED_{name.upper()}", "none") for name in _OFFLOAD_DEVICES)
        _translate_zero(read_deepspeed(os.environ.get(_DEEPSPEED_FILE, "none")), offloads={*devices} != {"none"})
    if os.environ.get("FSDP_VERSION") == "1":
        DECISION.translate("FSDP1 to FSDP2")
        os.environ["FSDP_VERSION"] = "2"
        for name in _FSDP1_SHARDING:
            os.environ.pop(name, None)


def read_deepspeed(config: Any) -> dict[str, Any]:
    """From a file's name, JSON, or a dict."""
    if not isinstance(config, str | os.PathLike):
        return dict(config or {})
    if config == "none":
        return {}
    try:
        return json.loads(config if str(config).lstrip().startswith("{") else Path(config).read_bytes())  # type: ignore[arg-type]
    except (OSError, ValueError) as error:
        raise ValueError(f"The DeepSpeed config {config} cannot be read ({error}). Mend it, or leave it out.") from None


def translate_deepspeed(args: Any) -> None:
    """Before `TrainingArguments` act on it. They would refuse a number of the config's that differs from their own."""
    config = read_deepspeed(args.deepspeed or os.environ.get(_DEEPSPEED_FILE, "none"))
    if args.deepspeed:
        DECISION.translate("DeepSpeed to FSDP2 inside each node")
        args.deepspeed = None
        _translate_zero(config, offloads=False)
    for theirs, ours in _NUMBERS.items():
        if isinstance(config.get(theirs), int | float):
            setattr(args, ours, config[theirs])
    for precision in _precisions(config):
        setattr(args, precision, True)
    if (schedule := config.get("scheduler", {}).get("type")) is not None:
        if schedule not in _SCHEDULES:
            raise ValueError(f"hf_detonation does not support DeepSpeed's {schedule}: choose a lr_scheduler_type.")
        args.lr_scheduler_type = _SCHEDULES[schedule]
        DECISION.translate(f"its {schedule} to lr_scheduler_type={args.lr_scheduler_type}")


def translate_for_loop(given: dict[str, Any]) -> float | None:
    """Puts DeepSpeed's numbers among an Accelerator's arguments. Gives the norm to which it would clip, if any."""
    config = read_deepspeed(os.environ.get(_DEEPSPEED_FILE, "none"))
    if plugin := given.pop("deepspeed_plugin", None):
        DECISION.translate("DeepSpeed to FSDP2 inside each node")
        _translate_zero(config := plugin.deepspeed_config, offloads=False)
    if isinstance(steps := config.get("gradient_accumulation_steps"), int) and steps > 1:
        given["gradient_accumulation_steps"] = steps
        given.pop("gradient_accumulation_plugin", None)
    for precision in _precisions(config):
        given["mixed_precision"] = precision
    norm = config.get("gradient_clipping", os.environ.get(_CLIPPING, "auto"))
    return None if norm == "auto" else float(norm) or None


def _precisions(config: Mapping[str, Any]) -> list[str]:
    return [name for name in ("bf16", "fp16") if config.get(name, {}).get("enabled") is True]


def _translate_zero(config: Mapping[str, Any], offloads: bool) -> None:
    other_parallelism = {
        "tensor parallelism": config.get("tensor_parallel", {}).get("autotp_size", 1) > 1,
        "sequence parallelism": config.get("sequence_parallel_size", 1) > 1,
        "pipeline parallelism": "pipeline" in config,
    }
    for name in (name for name, is_asked in other_parallelism.items() if is_asked):
        raise ValueError(f"hf_detonation does not support DeepSpeed's {name}: take it out of that config.")
    if (optimizer := config.get("optimizer", {}).get("type", "AdamW")).lower() not in ("adam", "adamw"):
        raise ValueError(f"hf_detonation does not support DeepSpeed's {optimizer}: it takes the place of AdamW alone.")
    zero = config.get("zero_optimization", {})
    if offloads or any(
        zero.get(f"offload_{own}", {}).get("device", "none") != "none" for own in ("param", "optimizer")
    ):
        DECISION.translate("its offload to FSDP's")
        os.environ[_OFFLOAD] = "true"
