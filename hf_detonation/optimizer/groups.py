"""Splits a parameter group that a script gives into torch's part and the settings that stay fixed."""

from torch import Tensor

from ..config.settings import ADAM_SETTINGS, SETTING_NAMES, Settings, looks_like_setting
from ..config.validation import check_number, plain_numbers
from . import facts
from .run_settings import GroupSettings, RunSettings
from .trained_params import Group


def settings_in(group: Group) -> Settings:
    return {name: value for name, value in group.items() if looks_like_setting(name)}


def new_group(given: Group, run: RunSettings, defaults: Group) -> tuple[Group, GroupSettings]:
    """Give the group as torch is to hold it, with only what a scheduler may change, and its settings."""
    own = settings_in(given)
    resolved = run.resolve_group(own)
    group = {name: value for name, value in given.items() if name not in SETTING_NAMES}
    group |= {name: resolved[name] for name in ADAM_SETTINGS if name in resolved}
    for name in ("lr", "weight_decay"):
        value = group.get(name, defaults[name])
        check_number(name, value)
        # A tensor stays, since its owner may change it in place. NumPy's numbers would reach the logs' JSON.
        group[name] = value if isinstance(value, Tensor) else plain_numbers(value)
    return group, GroupSettings(resolved, own, facts.rates_of(defaults | group))
