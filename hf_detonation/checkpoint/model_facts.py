"""What a model's config and its adapters' configs say about the function that it computes."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from .changes import Facts, facts_of

_BYSTANDERS = {
    # Where a model came from.
    *("transformers_version", "peft_version", "architectures", "auto_map", "auto_mapping", "custom_pipelines"),
    *("revision", "dtype", "torch_dtype", "tokenizer_class", "finetuning_task", "task_specific_params", "prefix"),
    # What a forward pass returns, and how it saves memory.
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "keys_to_ignore_at_inference"),
    *("gradient_checkpointing", "chunk_size_feed_forward", "inference_mode", "runtime_config"),
    # Which weights there are and how they start, which the saved tensors settle.
    *("initializer_range", "init_lora_weights", "target_modules", "exclude_modules", "modules_to_save"),
}
# A tokenizer or the data may set these, with no effect on what the model computes.
_NAMES = ("id2label", "label2id", "bos_token_id", "eos_token_id", "pad_token_id")


def describe_models(models: Sequence[nn.Module]) -> Facts:
    facts: Facts = {}
    for index, model in enumerate(models):
        facts |= _of_module(model, f"model {index}'s " if index else "the model's ")
    return facts


def compare_models(saved: Facts, now: Facts, same_versions: bool) -> tuple[list[str], list[str]]:
    """The changes that make it another model, and those that may be harmless.

    A value that only one side has was set by the script, unless a library has added it between two versions.
    """
    grave: list[str] = []
    slight: list[str] = []
    for name in saved | now:
        both, unset = name in saved and name in now, None in (saved.get(name), now.get(name))
        if saved.get(name) == now.get(name) or not (both or same_versions):
            continue
        if not (unset and name.endswith("problem_type")):  # the first forward pass fills that in
            change = f"{name} was {saved.get(name, 'absent')} and is {now.get(name, 'absent')}"
            (grave if both and not name.endswith(_NAMES) else slight).append(change)
    return grave, slight


def _of_module(module: nn.Module, prefix: str) -> Facts:
    """A module of the user's may hold several models."""
    facts = _of_config(getattr(module, "config", None), prefix)
    for name, child in () if facts else module.named_children():
        facts |= _of_module(child, f"{prefix}{name}.")
    adapters = getattr(module, "peft_config", None)
    for name, config in adapters.items() if isinstance(adapters, dict) else ():
        facts |= _of_config(config, f"{prefix}adapter {name}'s ")
    return facts


def _of_config(config: Any, prefix: str) -> Facts:
    if not hasattr(config, "to_dict"):
        return {}
    facts: Facts = {}
    own = {}
    for name, value in config.to_dict().items():
        learned = name == "rank_pattern" and hasattr(config, "target_r")  # by AdaLoRA
        if name in getattr(config, "sub_configs", ()) and value is not None:
            facts |= _of_config(getattr(config, name), f"{prefix}{name}.")
        elif not (name in _BYSTANDERS or name.startswith("_") or learned):
            own[name] = value
    return facts | {prefix + name: value for name, value in facts_of(own).items()}
