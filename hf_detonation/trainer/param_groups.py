"""Builds the Trainer's optimizer from its parameter groups, its arguments and the overrides."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..config import settings_file
from ..config.detonation_config import DetonationConfig, optimizer_settings, overrides_of
from ..config.settings import Settings, resolve
from ..config.validation import plain_numbers
from ..optimizer import FlexDeMo
from ..optimizer.trained_params import Group


def build_optimizer(
    model: nn.Module, args: Any, config: DetonationConfig, timeout_seconds: float, groups: Sequence[Group]
) -> FlexDeMo:
    """A parameter takes the settings of the first override whose pattern is found in its name."""
    given = optimizer_settings(config) | {"timeout_seconds": timeout_seconds}
    from_args = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon, "seed": args.seed}

    def with_args(own: Settings) -> Settings:
        applying = resolve(own, given)
        return {name: value for name, value in from_args.items() if name in applying and name not in given} | own

    overrides = overrides_of(config)
    choices: dict[int, int] = {}
    for index, (pattern, _) in enumerate(overrides):
        named = model.named_parameters(remove_duplicate=False)
        found = {id(p) for name, p in named if p.requires_grad and pattern.search(name)} - choices.keys()
        if not found:
            raise ValueError(
                f"The override {pattern.pattern!r} is left with no trainable parameter; "
                "see the names in model.named_parameters(), and note that the first override that fits wins."
            )
        choices |= dict.fromkeys(found, index)

    split = []
    for group in groups:
        parts = defaultdict(list)
        for parameter in group["params"]:
            parts[choices.get(id(parameter))].append(parameter)
        for choice, parameters in parts.items():
            split.append(group | with_args({} if choice is None else overrides[choice][1]) | {"params": parameters})
    with settings_file.left_unread():  # `config` holds what it says
        return FlexDeMo(split, lr=_learning_rate(args), **given)


def build_from_class(kind: type[FlexDeMo], kwargs: Settings, args: Any, groups: Sequence[Group]) -> FlexDeMo:
    """For `optimizer_cls_and_kwargs`. Trainer's groups have a weight decay, which would beat that in `kwargs`."""
    kwargs = {"lr": _learning_rate(args)} | kwargs
    decay = {"weight_decay": kwargs["weight_decay"]} if "weight_decay" in kwargs else {}
    params = kwargs.pop("params", None) or kwargs.pop("model", None) or [group | decay for group in groups]
    return kind(params, **kwargs)


def _learning_rate(args: Any) -> Any:
    """A scheduler would change a tensor in place, and so the arguments."""
    return plain_numbers(args.learning_rate)


def is_outgrown(built: Any, in_use: Any, model: nn.Module) -> bool:
    """Whether Accelerate's wrapper holds the optimizer that we built, and that lacks a trainable parameter."""
    if not hasattr(in_use, "optimizer") or in_use.optimizer is not built:
        return False
    held = {id(parameter) for group in built.param_groups for parameter in group["params"]}
    return any(parameter.requires_grad and id(parameter) not in held for parameter in model.parameters())
