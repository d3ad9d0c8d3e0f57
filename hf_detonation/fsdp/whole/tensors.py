"""The tensors that a script gets: sharded ones that act as whole ones, and the views that it takes of those.

A function of sharded tensors goes the first of these ways that is open:

1. One that works entry by entry runs on each process's rows, and its result stays sharded.
2. A sum or a norm of all entries combines those of the shards.
3. Any other runs on gathered tensors. What it writes to them goes back to the shards.

The first two need every process at the same line. One that reads alone goes the third, and borrows its peers' rows.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._upstream import dtensor_internals, gradient_hooks, torch_internals
from . import differentiating, operations, rows
from .sources import SOURCE, Parameter, Source, note_change, source_of

_BASE = "_detonation_base"
_SHOWN_PLAIN = frozenset(("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"))
_TO_NUMPY = frozenset(("numpy", "__array__"))


@torch.compiler.disable
def _on_call(kind: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if (name := operations.name_of(function)) in differentiating.NAMES:  # watched, since they run the script's hooks
        return differentiating.call(function, name, args, kwargs or {})
    with dtensor_internals.unwatched():
        return _call(function, name, args, kwargs or {})


class Sharded(DTensor):
    """A weight, its gradient, or what is computed from those entry by entry."""

    __slots__ = ()
    __torch_function__: Any = classmethod(_on_call)

    def to_local(self, **options: Any) -> Tensor:
        """Whoever has the rows may write to them."""
        note_change()
        with dtensor_internals.unwatched():
            return DTensor.to_local(_up_to_date(self), **options)

    @torch.compiler.disable
    def full_tensor(self, **options: Any) -> Tensor:
        with dtensor_internals.unwatched():
            return _whole(_up_to_date(self)).to(self.device_mesh.device_type, copy=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        copied = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copied, self.requires_grad) if is_parameter else copied


class Whole(Tensor):
    """A view of a sharded tensor, which sees its changes and passes writes on; or a number computed from one."""

    __slots__ = ()
    __torch_function__: Any = classmethod(_on_call)

    def full_tensor(self) -> Tensor:
        """As a script that is written for FSDP expects of a norm."""
        with dtensor_internals.unwatched():
            return _whole(self).clone()


dtensor_internals.allow_in_lists(Sharded, Whole)


def watch(parameter: Parameter) -> None:
    _as_sharded(parameter.shard, Source(parameter.order, parameter.gathering, parameter))
    with dtensor_internals.unwatched():
        parameter.note_use()
        gradient_hooks.defer_accumulation_hooks(parameter.shard, parameter.order.after_backward)


def _as_sharded(tensor: Tensor, source: Source) -> Tensor:
    dtensor_internals.set_class(tensor, Sharded)
    vars(tensor)[SOURCE] = source
    return tensor


def _as_whole(tensor: Tensor, base: Tensor | None = None) -> Tensor:
    if type(tensor) is Tensor:
        dtensor_internals.set_class(tensor, Whole)
        vars(tensor)[_BASE] = base
    return tensor


def _base(tensor: Tensor) -> Any:
    """The sharded tensor that `tensor` is, or is a view of."""
    if isinstance(tensor, Sharded):
        return tensor
    base = vars(tensor).get(_BASE)  # an assignment to the `data` of either parts the two
    return base if base is not None and source_of(base).memory() is tensor.untyped_storage() else None


def _call(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if isinstance(first, Sharded):
        if name in (".grad", ".grad="):
            return _gradient(first) if name == ".grad" else _set_gradient(first, *args[1:])
        if name in (".data", "detach"):
            with torch_internals.outside_inference_mode():
                return _as_sharded(function(_up_to_date(first)), source_of(first))
        if name == ".data=":
            return _assign(_up_to_date(first), args[1])
        if name == "register_post_accumulate_grad_hook":
            return function(first, gradient_hooks.Deferred(args[1], source_of(first).order.after_backward))
        if name.startswith("new"):
            return function(operations.stand_in(first), *args[1:], **kwargs)
        if name in ("__repr__", "__format__"):
            return function(*args, **kwargs)
    if not operations.needs_values(name, args, kwargs):
        return function(*args, **kwargs)
    if name in operations.LIKE_ANOTHER and len(args) > 1 and isinstance(args[1], Sharded):
        args = (first, operations.stand_in(args[1]), *args[2:])
        if name in ("to", "type_as"):
            function, name, args = Tensor.to, "to", (first, args[1].device, args[1].dtype, *args[2:])
    tensors = list(map(_up_to_date, torch_internals.tensors_in((args, kwargs))))
    if any(isinstance(each, DTensor) and not isinstance(each, Sharded) for each in tensors):
        _adopt(tensors)
    if any(isinstance(each, Sharded) for each in tensors) and kwargs.get("out") is None:
        groups = operations.meeting(name, args, kwargs)
        if operations.is_entrywise(name):
            way = _write_rows if operations.writes(name, kwargs) else _compute_rows
        else:
            way = _combine
        if (result := way(function, name, args, kwargs, groups)) is not NotImplemented:
            return result
    return _call_whole(function, name, args, kwargs, tensors)


def _up_to_date(tensor: Any) -> Any:
    """With whatever a forward pass has written to its gathered copy."""
    if (source := source_of(_base(tensor))) is not None:
        if source.former is not None:
            dtensor_internals.set_rows(_base(tensor), source.former)
        elif source.parameter and not source.is_gradient:
            source.parameter.note_use()
            if source.parameter.copy:
                source.parameter.copy.write_back()
    return tensor


def _adopt(tensors: list[Tensor]) -> None:
    """A `DTensor` that a script or an optimizer has made for itself."""
    order = next((source_of(_base(each)).order for each in tensors if _base(each) is not None), None)
    for each in tensors:
        if order and type(each) is DTensor and rows.is_by_rows(each):
            _as_sharded(each, Source(order))


def _gradient(shard: Any) -> Tensor | None:
    gradient, own = shard.grad, source_of(shard)
    if type(gradient) is DTensor:
        parameter = own.parameter if own.parameter and own.parameter.shard is shard else None
        _as_sharded(gradient, Source(own.order, parameter and parameter.gathering_gradient, parameter, True))
    return gradient


def _set_gradient(shard: Any, value: Any = None) -> None:
    """Each process's own gradient counts alike, as that of each replica does."""
    source = source_of(shard)
    if value is not None and not isinstance(value, DTensor):
        _check_shape(shard, value)
        value = _whole(value)
        source.order.require_all(f"set the gradient of a weight of shape {tuple(shard.shape)}")
        value = rows.sharded_like(shard, rows.average(shard, value))
    elif isinstance(value, Sharded) and value is not shard.grad:
        value = _up_to_date(value).detach()
    if source.parameter and value is not shard.grad and not torch_internals.in_backward():
        source.parameter.differentiable_gradient = None
    shard.grad = value


def _check_shape(shard: Tensor, value: Tensor) -> None:
    if value.shape != shard.shape:
        raise ValueError(
            f"A sharded weight of shape {tuple(shard.shape)} cannot take the shape {tuple(value.shape)}. Resize it, "
            "as with resize_token_embeddings, before the model is prepared, trained or evaluated."
        )


def _assign(shard: Any, value: Tensor) -> None:
    """`shard.data = value`. FSDP keeps reading the same memory, so earlier aliases get a copy of what was there."""
    source = source_of(shard)
    _check_shape(shard, value)
    if source_of(value) is source:
        return
    if value.dtype != shard.dtype and not shard.requires_grad and source.parameter and not source.is_gradient:
        raise ValueError(
            f"{source.parameter.name} is sharded as {shard.dtype}, and cannot become {value.dtype}. Convert it "
            "before the model is prepared, trained or evaluated."
        )
    with torch.no_grad():
        plain = None if isinstance(value, DTensor) else _whole(value)
        _begin_write(".data=", [shard])
        if plain is None:
            own = rows.held(_up_to_date(value))
        else:
            own = rows.average(shard, plain) if source.is_gradient else rows.cut(shard, plain)
        vars(shard)[SOURCE] = replace(source, memory=type(None), attached=type(None))
        source.former, source.gathering, source.parameter = rows.held(shard).detach().clone(), None, None
        rows.put(shard, own)
    _end_write([shard])


def _begin_write(name: str, shards: list[Tensor]) -> None:
    """A process that wrote alone would change only its own rows."""
    source = source_of(shards[0])
    what = source.parameter.name if source.parameter else f"a tensor of shape {tuple(shards[0].shape)}"
    source.order.require_all(f"write to {'the gradient of ' * source.is_gradient}{what} with `{name.strip('.')}`")


def _end_write(shards: list[Tensor]) -> None:
    note_change()
    for source in map(source_of, shards):
        if source.parameter and source.is_gradient:
            source.parameter.differentiable_gradient = None
        elif source.parameter and source.parameter.copy:
            source.parameter.copy.refresh()


def _is_differentiable(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _fits_rows(group: list[Tensor], writing: bool) -> bool:
    """A plain array may hold a process's own data, which then needs the whole of the others."""
    sharded = [each for each in group if isinstance(each, Sharded)]
    plain = [each for each in group if not isinstance(each, Sharded)]
    if not sharded:
        return all(_base(each) is None for each in plain)
    if any(each.shape != sharded[0].shape for each in sharded) or _is_differentiable(group if writing else plain):
        return False
    if writing:
        return group[0] is sharded[0]
    return all(each.ndim == 0 and _base(each) is None for each in plain) and not any(map(_needs_whole, sharded))


def _needs_whole(shard: Tensor) -> bool:
    """Whether its gradient goes to a script's hook, or to a graph that is each process's own."""
    source = source_of(shard)
    if not (source.parameter and torch.is_grad_enabled()):
        return False
    if source.is_gradient:
        return source.own_graph(shard) is not None
    return shard.requires_grad and bool(gradient_hooks.of_script(shard))


def _write_rows(function: Any, name: str, args: Any, kwargs: Any, groups: list[list[Tensor]]) -> Any:
    if not all(_fits_rows(group, writing=True) for group in groups):
        return NotImplemented
    targets: list[Tensor] = [group[0] for group in groups if isinstance(group[0], Sharded)]
    for group in groups:
        group[:] = [each if isinstance(each, Sharded) else _whole(each) for each in group]
    _begin_write(name, targets)
    own: dict[int, Tensor] = {}
    for target, *others in (group for group in groups if isinstance(group[0], Sharded)):
        averages = source_of(target).is_gradient and operations.adds_or_replaces(name)
        for each in (target, *others):
            if isinstance(each, Sharded):
                own[id(each)] = rows.held(each)
            elif each.ndim:
                own[id(each)] = rows.average(target, each) if averages else rows.cut(target, each)
    _call_with(own, function, args, kwargs)
    _end_write(targets)
    return groups[0][0] if len(groups) == 1 and not isinstance(args[0], list | tuple) else None


def _compute_rows(function: Any, name: str, args: Any, kwargs: Any, groups: list[list[Tensor]]) -> Any:
    if not all(_fits_rows(group, writing=False) for group in groups):
        return NotImplemented
    own = {id(each): rows.held(each) for group in groups for each in group if isinstance(each, Sharded)}
    result = _call_with(own, function, args, kwargs)
    if result is own.get(id(groups[0][0])):  # such as `float` of what is fp32 already
        return groups[0][0]
    # Autograd takes a sharded gradient for the replica's mean, so a custom function must compute a whole one.
    if torch_internals.in_custom_function() or not _together(name, args, kwargs):
        return NotImplemented
    results = []
    for group, each in zip(groups, [result] if isinstance(result, Tensor) else result, strict=True):
        if (like := next((shard for shard in group if isinstance(shard, Sharded)), None)) is not None:
            each = rows.sharded_like(like, each)
            _as_sharded(each, Source.of_result(source_of(like).order, each))
        results.append(each)
    return results[0] if isinstance(result, Tensor) else type(result)(results)


def _combine(function: Any, name: str, args: Any, kwargs: Any, groups: list[list[Tensor]]) -> Any:
    shards: list[Any] = [group[0] for group in groups]
    combine = operations.combining(name, args, kwargs)
    if not (combine and all(isinstance(each, Sharded) and not _needs_whole(each) for each in shards)):
        return NotImplemented
    if not _together(name, args, kwargs):
        return NotImplemented
    # A zero changes neither a sum nor a norm, and the largest of no entries is an error.
    own = {id(each): rows.held(each) for each in shards}
    own = {key: each if each.numel() else each.sum()[None] for key, each in own.items()}
    result = _call_with(own, function, args, kwargs)
    parts = rows.stacked(shards[0].device_mesh, result if isinstance(result, Tensor) else torch.stack(result))
    whole = rows.gather(parts).to(shards[0].device)
    total = combine(Source(source_of(shards[0]).order).attach(parts, whole) if parts.requires_grad else whole)
    return _as_whole(total) if isinstance(result, Tensor) else tuple(map(_as_whole, total.unbind()))


def _together(name: str, args: Any, kwargs: Any) -> bool:
    """Whether every process is at this line, with the same tensors and numbers."""

    def describe(tensor: Tensor) -> Any:
        source = source_of(tensor)
        return tensor.item() if source is None else (source.gathering and source.gathering.number, tensor.shape)

    order = next(filter(None, map(source_of, torch_internals.tensors_in((args, kwargs))))).order
    described = [each for each in torch_internals.leaves_of((args, kwargs)) if not isinstance(each, torch.device | str)]
    described = [describe(each) if isinstance(each, Tensor) else each for each in described]
    return order.together(f"{name} {described} {torch.is_grad_enabled()} {torch_internals.line_of_script()}")


def _call_with(replaced: dict[int, Tensor], function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = torch_internals.map_tensors(lambda each: replaced.get(id(each), each), (args, kwargs))
    return function(*args, **kwargs)


def _whole(tensor: Tensor) -> Tensor:
    """A view is brought up to date in place."""
    if (base := _base(tensor)) is None:
        return tensor
    if base is tensor:
        return source_of(base).whole(base)
    with torch.no_grad():
        source_of(base).whole(base)
    return tensor


def _call_whole(function: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    wholes = {id(each): _whole(each) for each in tensors}
    linked = [(each, wholes[id(each)]) for each in tensors if _base(each) is not None]
    versions = [dtensor_internals.version(whole) for _, whole in linked]
    arrays = [each for each in tensors if each.ndim and _base(each) is None]
    if arrays and not operations.writes(name, kwargs):  # offloaded weights meet the device's tensors there
        wholes |= {id(each): whole.to(arrays[0].device) for each, whole in linked if whole.is_cpu}
    if name in _SHOWN_PLAIN:
        plain = wholes[id(args[0])].as_subclass(Tensor)
        return copy.deepcopy(plain.detach()) if name == "__deepcopy__" else function(plain, *args[1:], **kwargs)
    result = _call_with(wholes, function, args, kwargs)
    if name in _TO_NUMPY and linked and isinstance(result, np.ndarray):
        result = result.copy()
        result.flags.writeable = False  # a write to it would be lost
    for (each, whole), version in zip(linked, versions, strict=True):
        if dtensor_internals.version(whole) != version:
            _write_back(name, _base(each))

    def link(tensor: Tensor) -> Tensor:
        for each, whole in linked:
            if tensor is whole:
                return each
            if dtensor_internals.share_memory(tensor, whole):
                return _as_whole(tensor, _base(each))
        is_number = tensor.ndim == 0 and all(isinstance(each, Sharded | Whole) for each in tensors)
        return _as_whole(tensor) if is_number or (not linked and name in ("stack", "cat")) else tensor

    return torch_internals.map_tensors(link, result)


def _write_back(name: str, shard: Any) -> None:
    source = source_of(shard)
    if _is_differentiable([shard]) and not shard.is_leaf:
        raise RuntimeError(
            f"`{name}` writes to a tensor that is computed from sharded weights and needs a gradient. "
            "Compute a new tensor instead, or write to its `full_tensor()`."
        )
    whole = dtensor_internals.over(source.memory(), shard)
    _begin_write(name, [shard])
    rows.put(shard, rows.average(shard, whole) if source.is_gradient else rows.cut(shard, whole))
    _end_write([shard])
