"""Methods need different learning rates, so a run that changes its method takes the script's, at the saved place in the
schedule. Every saved rate is multiplied by the new first rate over the old one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..optimizer.flexdemo import FlexDeMo

_OF_GROUP = ("lr", "initial_lr", "max_lr", "min_lr")
_OF_SCHEDULER = ("base_lrs", "max_lrs", "_last_lr")


def factors(optimizer: FlexDeMo, saved: Mapping[str, Any]) -> list[float]:
    """For each parameter group. `saved` are the optimizer's values in the checkpoint."""
    found = []
    saved_firsts = saved.get("first_rates") or saved["param_groups"]
    groups = zip(optimizer.persistence.groups, saved["param_groups"], saved_firsts, strict=True)
    for (group, settings), old_group, old_first in groups:
        if "initial_lr" in group and "initial_lr" in old_group:  # a scheduler may choose the first rate itself
            new, old = group["initial_lr"], old_group["initial_lr"]
        else:
            new, old = settings.first_rates["lr"], old_first["lr"]
        found.append(float(new) / float(old) if old else 1.0)
    return found


def of_optimizer(saved: Mapping[str, Any], factors: Sequence[float]) -> dict[str, Any]:
    groups = [
        group | {name: group[name] * factor for name in _OF_GROUP if name in group}
        for group, factor in zip(saved["param_groups"], factors, strict=True)
    ]
    return {**saved, "param_groups": groups}


def of_scheduler(state: Mapping[str, Any], factors: Sequence[float]) -> dict[str, Any]:
    changed = {
        name: [rate * factor for rate, factor in zip(state[name], factors, strict=True)]
        for name in _OF_SCHEDULER
        if state.get(name)
    }
    if "_schedulers" in state:
        changed["_schedulers"] = [of_scheduler(each, factors) for each in state["_schedulers"]]
    return {**state, **changed}
