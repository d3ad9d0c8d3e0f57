"""Turns a script's AdamW into FlexDeMo. It stays the same object, since the script and its scheduler hold it."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from .._upstream.classes import set_class
from ..config import settings_file
from ..config.settings import ADAM_SETTINGS, SETTING_NAMES, Settings, resolve
from ..optimizer import FlexDeMo
from .decision import DECISION

# torch's, and those that only hold their state or compute in another way: of bitsandbytes, torchao, apex, DeepSpeed.
_CLASSES = re.compile(r"(Paged|AnyPrecision|Stable|_)?AdamW(\d+bit|Fp8)?|FusedAdam|DeepSpeedCPUAdam")
# These add the weight decay to the gradient, so they are AdamW only without one.
_PLAIN_ADAM = re.compile(r"(Paged)?Adam(\d+bit|Fp8)?")
_OPTIMS = re.compile(r"(paged_|stable_)?adamw(_\w+)?")


def is_adamw_name(optim: str) -> bool:
    """For a value of the `TrainingArguments`' `optim`."""
    return bool(_OPTIMS.fullmatch(optim))


def refusal(name: str) -> ValueError:
    return ValueError(
        f"hf_detonation does not support {name}: it takes the place of AdamW alone, and any other optimizer would "
        "train a separate model on each node. Choose a kind of AdamW; for Muon's update, add --method muon_demo."
    )


def check_kind(kind: type, options: Mapping[str, Any]) -> None:
    """Raises unless an optimizer of this class, with these arguments, computes AdamW."""
    is_decoupled = options.get("decoupled_weight_decay") or not options.get("weight_decay")
    known = [each for each in kind.__mro__ if _CLASSES.fullmatch(each.__name__)]
    known = known or [each for each in kind.__mro__ if _PLAIN_ADAM.fullmatch(each.__name__) and is_decoupled]
    if not known or inspect.unwrap(kind.step) is not inspect.unwrap(known[0].step):  # type: ignore[attr-defined]
        raise refusal(kind.__name__ + " with a weight decay" * bool(_PLAIN_ADAM.fullmatch(kind.__name__)))
    if options.get("maximize"):
        raise refusal("maximize=True")
    if options.get("amsgrad"):
        DECISION.set_aside("amsgrad")
    DECISION.translate(f"{kind.__name__} to FlexDeMo")


def carried_over(options: Mapping[str, Any]) -> Settings:
    """Those of AdamW's arguments that the method has a use for, and that no setting of the user's replaces."""
    given = settings_file.fill_in_optimizer({})
    usable = (
        "lr",
        "weight_decay",
        *(name for name in ADAM_SETTINGS if name in resolve({}, given).keys() - given.keys()),
    )
    return {name: options[name] for name in usable if name in options}


def adopt(optimizer: Any, timeout_seconds: float | None = None) -> None:
    """Does nothing to a FlexDeMo, or to Accelerate's wrapper around one."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if isinstance(optimizer, FlexDeMo):
        return
    groups, defaults = optimizer.param_groups, optimizer.defaults
    for group in groups:
        check_kind(type(optimizer), group)
    if optimizer.state:
        DECISION.set_aside("the moments that it had loaded")
    hooks = {name: value for name, value in vars(optimizer).items() if name.endswith("_hooks")}
    timeout = {} if timeout_seconds is None else {"timeout_seconds": timeout_seconds}
    vars(optimizer).clear()
    set_class(optimizer, FlexDeMo)
    own = [{"params": group["params"]} | carried_over(group) for group in groups]
    FlexDeMo.__init__(optimizer, own, **carried_over(defaults), **timeout)
    vars(optimizer).update(hooks)
    if any("initial_lr" in group for group in groups):
        LambdaLR(optimizer, lambda _: 1.0)  # a scheduler has wrapped the old `step`, and looks for that on the new
    for new, old in zip(optimizer.param_groups, groups, strict=True):
        new |= {name: value for name, value in old.items() if name not in (*defaults, *SETTING_NAMES, "params")}
