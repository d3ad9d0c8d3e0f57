"""Gives an optimizer the saved parameter groups. A run may have added some, or begun with other weights frozen."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ..optimizer.flexdemo import FlexDeMo
from .snapshot import Run


@contextmanager
def saved_groups(run: Run, described: list[dict[str, Any]], values: list[dict[str, Any]]) -> Iterator[None]:
    """If the body fails, the optimizers have their own groups again."""
    with ExitStack() as undo:
        for optimizer, saved, own in zip(run.optimizers, described, values, strict=False):
            undo.callback(optimizer.persistence.set_groups, optimizer.persistence.groups)
            _regroup(run, optimizer, saved["groups"], own)
        yield
        undo.pop_all()


def _regroup(run: Run, optimizer: FlexDeMo, saved: list[list[str]], values: Mapping[str, Any]) -> None:
    """A saved group takes the script's settings for its parameters, so that a change of them is still noticed."""
    present = run.groups_of(optimizer)
    held = {name for names in saved for name in names}
    if present == saved or not held <= run.tensors.keys():
        return
    unclaimed, chosen = dict(enumerate(present)), []
    for wanted in map(set, saved):
        place = next((place for place, own in unclaimed.items() if wanted & {*own} or not (wanted or own)), None)
        unclaimed.pop(place, None)  # type: ignore[arg-type]
        chosen.append(place)
    if any(held.intersection(names) for names in unclaimed.values()):  # the script divides them in another way
        return
    groups = []
    for index, (names, place) in enumerate(zip(saved, chosen, strict=True)):
        if place is None:
            given = (values.get(key) or [{}] * len(saved) for key in ("own_settings", "first_rates"))
            group, settings = optimizer.persistence.new_group({k: v for each in given for k, v in each[index].items()})
        else:
            group, settings = optimizer.persistence.groups[place]
        groups.append((group | {"params": [run.tensors[name] for name in names]}, settings))
    optimizer.persistence.set_groups(groups)


def fit_scheduler(scheduler: Any, state: Mapping[str, Any]) -> None:
    """`LambdaLR` has a function for each group, which its state lacks. An added group takes that of the last one."""
    for inner, own in zip(getattr(scheduler, "_schedulers", ()), state.get("_schedulers", ()), strict=False):
        fit_scheduler(inner, own)
    if not (functions := getattr(scheduler, "lr_lambdas", None)) or "lr_lambdas" not in state:
        return
    present, count = len(functions), len(state["lr_lambdas"])
    scheduler.lr_lambdas = (functions + functions[-1:] * count)[:count]
    if count > present:
        optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)
        optimizer.register_step_pre_hook(partial(_drop_repeats, weakref.ref(scheduler)))
    added = zip(state.get("base_lrs", ())[present:], state.get("_last_lr", ())[present:], strict=False)
    if any(first * functions[-1](state["last_epoch"]) != last for first, last in added):
        warnings.warn(
            "A parameter group that was added had a schedule of its own, which a checkpoint cannot hold, so it follows "
            "that of the last group. Add the group and its schedule again before resuming, or in on_train_begin.",
            stacklevel=2,
        )


def _drop_repeats(reference: weakref.ref[Any], optimizer: FlexDeMo, *unused: Any) -> None:
    """A script that adds a restored group once more also adds its schedule."""
    if (scheduler := reference()) is not None:
        del scheduler.base_lrs[len(optimizer.param_groups) :], scheduler.lr_lambdas[len(optimizer.param_groups) :]
