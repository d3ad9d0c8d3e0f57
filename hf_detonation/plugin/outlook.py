"""What a plugin knows of a training before its first step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

from ..optimizer import FlexDeMo


class Outlook(NamedTuple):
    models: Sequence[nn.Module] = ()
    """Those that will be sharded."""
    untrained: Sequence[nn.Module] = ()
    """Those of them that no optimizer will step, whatever their `requires_grad` says."""
    will_train: bool = False
    """Whether it is certain that FlexDeMo trains the others."""
    settings: Mapping[str, Any] = {}
    """Those that the optimizer is given."""
    dataset: Any = None
    collate: Callable[[Any], Any] | None = None
    rows: int | None = None
    """Of a process's micro-batch."""
    per_step: float = 1.0
    """A process's micro-batches in a step."""
    takes_batches_whole: bool = False
    """Whether it is certain that the model will get each micro-batch at once, and keep what it usually does."""
    has_checkpointing: bool = False
    holds_logits: bool = True
    saved: Mapping[str, Any] = {}
    """`memory` and `weight_bits` in the checkpoint that the node resumes from."""
    has_other_optimizer: bool = False
    """Whether one that is not FlexDeMo trains them, which takes only fp32."""


def after_preparing(before: Outlook, objects: Sequence[Any]) -> Outlook:
    """Add what a plain loop hands to one call of `prepare`. Its first data loader is taken for that of the training."""
    models = [each for each in objects if isinstance(each, nn.Module)]
    optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
    stepped = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}
    untrained = [model for model in models if stepped and stepped.isdisjoint(map(id, model.parameters()))]
    trainable = (
        each for model in models if model not in untrained for each in model.parameters() if each.requires_grad
    )
    ours = [each for each in optimizers if isinstance(each, FlexDeMo)]
    outlook = before._replace(
        models=models,
        untrained=untrained,
        will_train=bool(ours) and stepped.issuperset(map(id, trainable)),
        has_other_optimizer=len(ours) < len(optimizers) if optimizers else before.has_other_optimizer,
        settings=ours[0].controls.given_settings if ours else before.settings,
    )
    if before.dataset is None and (loaders := [each for each in objects if isinstance(each, DataLoader)]):
        rows = getattr(loaders[0].batch_sampler, "batch_size", None)
        return outlook._replace(dataset=loaders[0].dataset, collate=loaders[0].collate_fn, rows=rows)
    return outlook
