"""The tensors that a script gets: sharded ones that act as whole ones, and the views that it takes of those.

`dispatch.py` gives both their `__torch_function__`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._upstream import dtensor_internals, torch_internals
from . import rows
from .sources import SOURCE, Source, note_change, source_of

_BASE = "_detonation_base"


class Sharded(DTensor):
    """A weight, its gradient, or what is computed from those entry by entry."""

    __slots__ = ()

    def to_local(self, **options: Any) -> Tensor:
        """Whoever has the rows may write to them."""
        note_change()
        with dtensor_internals.unwatched():
            return DTensor.to_local(up_to_date(self), **options)

    @torch.compiler.disable
    def full_tensor(self, **options: Any) -> Tensor:
        with dtensor_internals.unwatched():
            return whole_of(up_to_date(self)).to(self.device_mesh.device_type, copy=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        copied = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copied, self.requires_grad) if is_parameter else copied


class Whole(Tensor):
    """A view of a sharded tensor, which sees its changes and passes writes on; or a number computed from one."""

    __slots__ = ()

    def full_tensor(self) -> Tensor:
        """As a script that is written for FSDP expects of a norm."""
        with dtensor_internals.unwatched():
            return whole_of(self).clone()


def as_sharded(tensor: Tensor, source: Source) -> Tensor:
    dtensor_internals.set_class(tensor, Sharded)
    vars(tensor)[SOURCE] = source
    return tensor


def as_whole(tensor: Tensor, base: Tensor | None = None) -> Tensor:
    if type(tensor) is Tensor:
        dtensor_internals.set_class(tensor, Whole)
        vars(tensor)[_BASE] = base
    return tensor


def base_of(tensor: Tensor) -> Any:
    """The sharded tensor that `tensor` is, or is a view of."""
    if isinstance(tensor, Sharded):
        return tensor
    base = vars(tensor).get(_BASE)  # an assignment to the `data` of either parts the two
    return base if base is not None and source_of(base).memory() is tensor.untyped_storage() else None


def up_to_date(tensor: Any) -> Any:
    """With whatever a forward pass has written to its gathered copy."""
    if (source := source_of(base_of(tensor))) is not None:
        if source.former is not None:
            dtensor_internals.set_rows(base_of(tensor), source.former)
        elif source.parameter and not source.is_gradient:
            source.parameter.note_use()
            if source.parameter.copy:
                source.parameter.copy.write_back()
            if source.parameter.writes.newest is not None:
                source.order.ask_for_writes()
    return tensor


def whole_of(tensor: Tensor) -> Tensor:
    """A view is brought up to date in place."""
    if (base := base_of(tensor)) is None:
        return tensor
    if base is tensor:
        return source_of(base).whole(base)
    with torch.no_grad():
        source_of(base).whole(base)
    return tensor


def begin_write(name: str, shards: list[Tensor]) -> None:
    """A process that wrote alone would change only its own rows."""
    source = source_of(shards[0])
    what = source.parameter.name if source.parameter else f"a tensor of shape {tuple(shards[0].shape)}"
    source.order.require_all(f"write to {'the gradient of ' * source.is_gradient}{what} with `{name.strip('.')}`")


def written_rows(shard: Tensor, whole: Tensor) -> Tensor:
    """This process's rows of a tensor that every process has set to its own `whole`. A collective of the replica."""
    source = source_of(shard)
    if source.is_gradient:
        return rows.average(shard, whole)
    theirs = source.parameter.writes.agree(whole) if source.parameter else None
    return rows.cut(shard, whole if theirs is None else theirs)


def end_write(shards: list[Tensor]) -> None:
    note_change()
    for source in map(source_of, shards):
        if source.parameter and source.is_gradient:
            source.parameter.differentiable_gradient = None
        elif source.parameter:
            source.parameter.writes.note_of_shard()
            if source.parameter.copy:
                source.parameter.copy.refresh()


def is_differentiable(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def call_with(replaced: dict[int, Tensor], function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = torch_internals.map_tensors(lambda each: replaced.get(id(each), each), (args, kwargs))
    return function(*args, **kwargs)
