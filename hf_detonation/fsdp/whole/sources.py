"""Where the whole of a sharded tensor comes from, and where its gradient goes.

Any process may ask for the whole of a tensor that its peers hold too, and they lend their rows when they next meet it.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._upstream import dtensor_internals, gradient_hooks, torch_internals
from ...distributed import gradient_sums
from ...distributed.parameters import SOURCE
from ..collective_order import CollectiveOrder, Service
from . import rows
from .writes import Writes


@dataclass(eq=False)
class Source:
    """What a sharded tensor shares with its `data` and its `detach()`."""

    order: CollectiveOrder
    gathering: Service | None = None
    """Without it, every process must ask."""
    owner: Callable[[], "Parameter | None"] = type(None)
    """A weak reference to `parameter`. The garbage collector cannot see a cycle that goes through `grad`."""
    is_gradient: bool = False
    former: Tensor | None = None
    """The rows that the tensor had when its `data` was assigned. Its aliases keep those."""
    memory: Callable[[], Any] = type(None)
    """A weak reference to the storage of its whole, which all views of that share."""
    attached: Callable[[], Any] = type(None)
    """A weak reference to the whole that takes gradients. A loss that is computed in chunks reduces them once."""
    gathered_at: int = -1
    changes: ClassVar[int] = 0
    """Counts whatever may have changed any sharded tensor of this process."""

    @property
    def parameter(self) -> "Parameter | None":
        """The one whose values or whose gradient this is."""
        return self.owner()

    @classmethod
    def of_result(cls, order: CollectiveOrder, shard: Tensor) -> "Source":
        """For a tensor that all processes have just computed."""
        with torch_internals.outside_inference_mode():
            return cls(
                order, Service("read a tensor that is computed from weights", partial(rows.gather, shard.detach()))
            )

    def whole(self, shard: Tensor) -> Tensor:
        """The present values of `shard`, on its device. A write to them does not reach it."""
        storage, service = self.memory(), self.lending()
        if storage is None or service is None or self.gathered_at != Source.changes:
            self.announce(service, shard)
            weight = None if self.is_gradient else self.parameter
            whole = (weight.gather() if weight else rows.gather(shard)).to(shard.device)
            if storage is None:
                storage = whole.untyped_storage()
            else:
                dtensor_internals.over(storage, shard).copy_(whole)
            self.memory, self.attached = weakref.ref(storage), type(None)
            self.gathered_at = -1 if torch_internals.in_backward() else Source.changes  # FSDP adds gradients unseen
        whole = dtensor_internals.over(storage, shard)
        if not (torch.is_grad_enabled() and shard.requires_grad):
            return whole if (own := self.own_graph(shard)) is None else whole + (own - own.detach())
        if (attached := self.attached()) is None:
            self.attached = weakref.ref(attached := self.attach(shard, whole))
        return attached

    def attach(self, shard: Tensor, whole: Tensor) -> Tensor:
        """`whole`, whose gradient is averaged over the replica and goes to `shard`, as FSDP does for a block."""
        return _Attach.apply(shard, self, whole.data)

    def reduce(self, shard: Tensor, gradient: Tensor) -> Tensor:
        note_change()
        self.announce(self.parameter.reducing if self.parameter and self.parameter.shard is shard else None, shard)
        return _Average.apply(gradient_hooks.call(shard, gradient), shard, self.order)

    def announce(self, service: Service | None, shard: Tensor) -> None:
        if service:
            self.order.request(service)
        else:
            self.order.require_all(f"use a tensor of shape {tuple(shard.shape)} that is computed from weights")

    def lending(self) -> Service | None:
        """The peers lend only a parameter's present gradient."""
        if self.is_gradient and self.parameter and source_of(self.parameter.shard.grad) is self:
            return self.parameter.gathering_gradient
        return self.gathering

    def own_graph(self, shard: Tensor) -> Tensor | None:
        """After `backward(create_graph=True)`, each process differentiates its own part of the mean gradient."""
        if self.parameter and self.parameter.shard.grad is shard and torch.is_grad_enabled():
            return self.parameter.differentiable_gradient
        return None


class Parameter:
    """A sharded parameter's collectives. Every process of the replica must build this."""

    def __init__(
        self, name: str, shard: Tensor, order: CollectiveOrder, own_sum: gradient_sums.GradientSum | None
    ) -> None:
        """Without `own_sum`, FSDP and autograd add its gradients up."""
        self.name, self.shard, self.order, self.sum = name, shard, order, own_sum
        self.gathering = Service(f"read {name}", partial(rows.gather, shard))
        self.reducing = Service(f"reduce the gradient of {name}", self._help_reduce)
        self.gathering_gradient = Service(f"read the gradient of {name}", self._lend_gradient, self._has_gradient)
        self.writes = Writes(name, shard, order, self._take)
        self.copy: Any = None
        """Its `GatheredCopy`, once its block has run."""
        self.differentiable_gradient: Tensor | None = None
        self._hook = torch.utils.hooks.unserializable_hook(lambda gradient: self._settle(gradient))

    def gather(self) -> Tensor:
        """Its values as this process must see them. A collective of the replica."""
        whole, written = rows.gather(self.shard), self.writes.newest
        return whole if written is None else whole.copy_(written)

    def note_use(self) -> None:
        """Without gradients too: a custom autograd function turns them off for its forward pass."""
        if self.shard.requires_grad:
            gradient_hooks.keep_on_shard(self.shard, self._hook)

    def _settle(self, gradient: Tensor | None) -> Tensor | None:
        """Autograd adds it to the gradient that FSDP writes, so it must be cut alike, and wait for FSDP's streams."""
        note_change()
        self._synchronize()
        with dtensor_internals.unwatched():
            if self.sum:
                self.sum.take_over(self.shard)
            if gradient is None or rows.is_by_rows(gradient):
                return None
            # It comes from a custom autograd function.
            return Source(self.order, owner=weakref.ref(self)).reduce(self.shard, gradient)

    def _take(self, whole: Tensor, is_own: bool) -> None:
        rows.put(self.shard, rows.cut(self.shard, whole))
        note_change()
        if self.copy and not is_own:
            self.copy.refresh(whole)

    def _help_reduce(self) -> None:
        with dtensor_internals.unwatched(), torch.no_grad():
            note_change()
            shard = self.shard
            own = rows.average(shard, torch.zeros(()))
            self._synchronize()
            if shard.grad is None and self.sum:
                self.sum.begin(shard, rows.sharded_like(shard, own.to(self.sum.dtype)))
            elif shard.grad is None:
                shard.grad = rows.sharded_like(shard, own)
            else:
                gradient_sums.add(rows.held(shard.grad), own, self.sum.next_noise() if self.sum else None)

    def _has_gradient(self) -> int:
        return self.shard.grad is not None

    def _lend_gradient(self) -> None:
        rows.gather(self.shard.grad)

    def _synchronize(self) -> None:
        torch.get_device_module(self.shard.device_mesh.device_type).synchronize()  # type: ignore[attr-defined]


def source_of(tensor: Tensor | None) -> Any:
    return None if tensor is None else vars(tensor).get(SOURCE)


def note_change() -> None:
    Source.changes += 1


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shard: Tensor, source: Source, whole: Tensor) -> Tensor:
        context.reduce = partial(source.reduce, shard)
        return whole.data

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        with dtensor_internals.unwatched():
            return context.reduce(gradients[0]), None, None


class _Average(torch.autograd.Function):
    """The way back from `_Attach`. Each is the other's derivative, so a gradient can be differentiated again."""

    @staticmethod
    def forward(context: Any, gradient: Tensor, shard: Tensor, order: CollectiveOrder) -> Tensor:
        context.order = order
        return rows.sharded_like(shard, rows.average(shard, gradient))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        with dtensor_internals.unwatched():
            return Source(context.order).whole(gradients[0]), None, None
