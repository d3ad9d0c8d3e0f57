"""Whose an optimizer's state is, and how much of a saved one this process may load."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from ...distributed.parameters import own_replica
from ...elastic import open_run
from ..run_settings import RunSettings
from ..trained_params import Group

_LAYOUT = ("rank", "processes", "shard_size")


def owner_of(groups: Sequence[Group], run: RunSettings) -> dict[str, Any]:
    parameters = [parameter for group in groups for parameter in group["params"]]
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if joined := open_run.current():
        rank, processes = joined.place
    return dict(zip(_LAYOUT, (rank, processes, len(own_replica(parameters))), strict=True)) | run.describe()


def to_load(saved: dict[str, Any], groups: Sequence[Group], run: RunSettings) -> dict[str, Any]:
    """`run` takes the saved settings over, where the script has left them open."""
    owner = saved.get("owner", {})
    if not saved["state"]:
        return rates_alone(saved, groups)
    if run.changes_method(owner):
        warnings.warn(f"This state has method={owner['method']!r}, so only its rates are loaded.", stacklevel=3)
        return rates_alone(saved, groups)
    run.adopt({name: value for name, value in owner.items() if name not in _LAYOUT})
    theirs = run.upgraded(owner)
    for name, ours in owner_of(groups, run).items():
        if theirs.get(name) != ours:
            raise ValueError(
                f"This optimizer state was saved with {name} = {theirs.get(name)}, and here it is {ours}. "
                "Momentum is private to a process: save state_dict() on every process, and load it on the same "
                "rank with the same layout and settings."
            )
    return saved


def rates_alone(saved: dict[str, Any], groups: Sequence[Group]) -> dict[str, Any]:
    """For another method, which may need rates that the saved groups lack."""
    both = zip(groups, saved["param_groups"], strict=True)
    return saved | {"state": {}, "param_groups": [own | theirs for own, theirs in both]}
