"""The functions that need no whole tensor. Each gives `NotImplemented` where its arguments rule that out."""

from typing import Any

import torch
from torch import Tensor

from ..._upstream import gradient_hooks, torch_internals
from . import operations, rows
from .sources import Source, source_of
from .tensors import (
    Sharded,
    as_sharded,
    as_whole,
    base_of,
    begin_write,
    call_with,
    end_write,
    is_differentiable,
    whole_of,
)
from .writes import checksum


def write_rows(function: Any, name: str, args: Any, kwargs: Any, groups: list[list[Tensor]]) -> Any:
    if not all(_fits_rows(group, writing=True) for group in groups):
        return NotImplemented
    targets: list[Tensor] = [group[0] for group in groups if isinstance(group[0], Sharded)]
    for group in groups:
        group[:] = [each if isinstance(each, Sharded) else whole_of(each) for each in group]
    if not _are_writes_alike(name, args, kwargs, targets):
        return NotImplemented
    begin_write(name, targets)
    own: dict[int, Tensor] = {}
    for target, *others in (group for group in groups if isinstance(group[0], Sharded)):
        averages = source_of(target).is_gradient and operations.adds_or_replaces(name)
        for each in (target, *others):
            if isinstance(each, Sharded):
                own[id(each)] = rows.held(each)
            elif each.ndim:
                own[id(each)] = rows.average(target, each) if averages else rows.cut(target, each)
    call_with(own, function, args, kwargs)
    end_write(targets)
    return groups[0][0] if len(groups) == 1 and not isinstance(args[0], list | tuple) else None


def compute_rows(function: Any, name: str, args: Any, kwargs: Any, groups: list[list[Tensor]]) -> Any:
    if not all(_fits_rows(group, writing=False) for group in groups):
        return NotImplemented
    own = {id(each): rows.held(each) for group in groups for each in group if isinstance(each, Sharded)}
    result, changes = call_with(own, function, args, kwargs), Source.changes
    if result is own.get(id(groups[0][0])):  # such as `float` of what is fp32 already
        return groups[0][0]
    # Autograd takes a sharded gradient for the replica's mean, so a custom function must compute a whole one.
    if torch_internals.in_custom_function() or not _together(name, args, kwargs):
        return NotImplemented
    if changes != Source.changes:  # a write has been settled meanwhile
        result = call_with(own, function, args, kwargs)
    results = []
    for group, each in zip(groups, [result] if isinstance(result, Tensor) else result, strict=True):
        if (like := next((shard for shard in group if isinstance(shard, Sharded)), None)) is not None:
            each = rows.sharded_like(like, each)
            as_sharded(each, Source.of_result(source_of(like).order, each))
        results.append(each)
    return results[0] if isinstance(result, Tensor) else type(result)(results)


def draw_rows(function: Any, name: str, args: Any, kwargs: Any, groups: list[list[Tensor]]) -> Any:
    """Each entry is one process's draw. Whole draws would be averaged in a gradient, which would weaken the noise."""
    like = groups[0][0]
    if kwargs.get("requires_grad") or torch_internals.in_custom_function() or not _together(name, (like,), {}):
        return NotImplemented
    whole = call_with({id(like): operations.stand_in(like)}, function, args, kwargs)
    drawn = rows.sharded_like(like, rows.cut(like, whole).to(whole.device, copy=True))
    return as_sharded(drawn, Source.of_result(source_of(like).order, drawn))


def combine(function: Any, name: str, args: Any, kwargs: Any, groups: list[list[Tensor]]) -> Any:
    shards: list[Any] = [group[0] for group in groups]
    of_parts = operations.combining(name, args, kwargs)
    if not (of_parts and all(isinstance(each, Sharded) and not _needs_whole(each) for each in shards)):
        return NotImplemented
    if not _together(name, args, kwargs):
        return NotImplemented
    # A zero changes neither a sum nor a norm, and the largest of no entries is an error.
    own = {id(each): rows.held(each) for each in shards}
    own = {key: each if each.numel() else each.sum()[None] for key, each in own.items()}
    result = call_with(own, function, args, kwargs)
    parts = rows.stacked(shards[0].device_mesh, result if isinstance(result, Tensor) else torch.stack(result))
    whole = rows.gather(parts).to(shards[0].device)
    total = of_parts(Source(source_of(shards[0]).order).attach(parts, whole) if parts.requires_grad else whole)
    return as_whole(total) if isinstance(result, Tensor) else tuple(map(as_whole, total.unbind()))


def _fits_rows(group: list[Tensor], writing: bool) -> bool:
    """A plain array may hold a process's own data, which then needs the whole of the others."""
    sharded = [each for each in group if isinstance(each, Sharded)]
    plain = [each for each in group if not isinstance(each, Sharded)]
    if not sharded:
        return all(base_of(each) is None for each in plain)
    if any(each.shape != sharded[0].shape for each in sharded) or is_differentiable(group if writing else plain):
        return False
    if writing:
        return group[0] is sharded[0]
    return all(each.ndim == 0 and base_of(each) is None for each in plain) and not any(map(_needs_whole, sharded))


def _are_writes_alike(name: str, args: Any, kwargs: Any, targets: list[Tensor]) -> bool:
    """Whether all processes write the same numbers to a weight. They may write their own to any other tensor."""
    weights = [source for source in map(source_of, targets) if source.parameter and not source.is_gradient]
    if not weights:
        return True
    leaves = [each for each in torch_internals.leaves_of((args, kwargs)) if not isinstance(each, Sharded)]
    numbers = [each for each in leaves if isinstance(each, int | float)]
    sums = [checksum(each) for each in leaves if torch.is_tensor(each)]
    return weights[0].order.together(f"{name} {numbers} {sums}", writes=True)


def _needs_whole(shard: Tensor) -> bool:
    """Whether its gradient goes to a script's hook, or to a graph that is each process's own."""
    source = source_of(shard)
    if not (source.parameter and torch.is_grad_enabled()):
        return False
    if source.is_gradient:
        return source.own_graph(shard) is not None
    return shard.requires_grad and bool(gradient_hooks.of_script(shard))


def _together(name: str, args: Any, kwargs: Any) -> bool:
    """Whether every process is at this line, with the same tensors and numbers."""

    def describe(tensor: Tensor) -> Any:
        source = source_of(tensor)
        return tensor.item() if source is None else (getattr(source.lending(), "number", None), tensor.shape)

    order = next(filter(None, map(source_of, torch_internals.tensors_in((args, kwargs))))).order
    described = [each for each in torch_internals.leaves_of((args, kwargs)) if not isinstance(each, torch.device | str)]
    described = [describe(each) if isinstance(each, Tensor) else each for each in described]
    return order.together(f"{name} {described} {torch.is_grad_enabled()} {torch_internals.line_of_script()}")
