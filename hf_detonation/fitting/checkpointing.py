"""Turns a model's gradient checkpointing on."""

from collections.abc import Sequence
from contextlib import suppress

from torch import nn

from ..fsdp.wrap_policy import checkpoint_activations
from .shapes import pretrained_in

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def is_on(model: nn.Module) -> bool:
    return any(getattr(module, "gradient_checkpointing", False) is True for module in model.modules())


def is_harmless(model: nn.Module, layers: Sequence[nn.Module]) -> bool:
    """Tell whether the model can run its layers twice with the same result.

    BatchNorm would count a batch twice, and a trained prefix lies in the cache that such layers go without.
    """
    adapters = dict(getattr(model, "peft_config", None) or {}).values()
    if any(getattr(each, "is_prompt_learning", False) for each in adapters):
        return False
    if any(isinstance(module, _BATCH_NORMS) for module in model.modules()):
        return False
    inner = list(pretrained_in(model))
    return any(each.supports_gradient_checkpointing for each in inner) if inner else bool(layers)


def turn_on(model: nn.Module, layers: Sequence[nn.Module]) -> None:
    """A model of transformers does it in its own way, since it knows which of its layers need their cache."""
    if not (inner := list(pretrained_in(model))):
        for layer in layers:
            checkpoint_activations(layer)
    for each in (each for each in inner if each.supports_gradient_checkpointing):
        enable = getattr(each, "activation_checkpointing_enable", None) or each.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        with suppress(AttributeError):  # only the reentrant kind needs gradients below the first trained weight
            each.disable_input_require_grads()
