"""Follows what a prepared model's passes write to its weights, so that neither shards nor replicas part unseen."""

import weakref
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._upstream import dtensor_internals
from .._upstream.classes import wrap_function
from ..distributed.parameters import LOOKED_UP, WRITTEN_IN_PASS
from .collective_order import CollectiveOrder, Service
from .whole.sources import source_of
from .whole.writes import PlainWatch, Writes

_ALL: "weakref.WeakSet[PassWrites]" = weakref.WeakSet()


class PassWrites:
    """A sharded weight's `GatheredCopy` sees its writes. This watches the others, and the lookups under `max_norm`."""

    def __init__(self, order: CollectiveOrder | None) -> None:
        """`order` is that of a sharded model. Every process of its replica must build this."""
        self._order = order
        self._weights: dict[str, Tensor] = {}
        self._writes: dict[str, Writes] = {}
        self._watches: dict[str, PlainWatch] = {}
        self._uniting = order and Service("look up rows under max_norm", partial(self._unite, None), writes=True)
        _follow_lookups()
        _ALL.add(self)

    def follow(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Every process of the replica must call this."""
        self._weights = dict(named_parameters)
        plain = {name: weight for name, weight in self._weights.items() if type(weight) is nn.Parameter}
        if order := self._order:
            self._writes = {name: Writes(name, each, order, partial(_put, each)) for name, each in plain.items()}

    def begin(self) -> None:
        """Ahead of a pass."""
        trained = (pair for pair in self._weights.items() if type(pair[1]) is nn.Parameter and pair[1].requires_grad)
        self._watches |= {name: PlainWatch(weight) for name, weight in trained}

    def end(self) -> None:
        """After a pass."""
        watches, self._watches = self._watches, {}
        for name in [name for name, watch in watches.items() if watch.end()]:
            if name in self._writes:
                self._writes[name].note(watches[name].weight)
            else:
                WRITTEN_IN_PASS[watches[name].weight] = name

    def rows_of_node(self, table: Tensor, rows: Tensor) -> Tensor:
        """Gives the rows that the node's processes look up in this call, if `table` is one of this model's weights."""
        name = next((name for name, weight in self._weights.items() if _is_whole_of(weight, table)), None)
        if name is None:
            return rows
        if self._order and self._uniting:
            self._order.request(self._uniting)
        return rows.new_tensor(self._unite([name, rows.unique().tolist()])[name])

    def _unite(self, own: Any) -> dict[str, list[int]]:
        found: dict[str, set[int]] = {}
        for name, rows in filter(None, self._order.replica.gather_json(own) if self._order else [own]):
            found.setdefault(name, set()).update(rows)
            LOOKED_UP.setdefault(self._weights[name], set()).update(rows)
        return {name: sorted(rows) for name, rows in found.items()}


def _put(weight: Tensor, whole: Tensor, is_own: bool) -> None:
    if not is_own:
        weight.data.copy_(whole)


def _is_whole_of(weight: Tensor, table: Tensor) -> bool:
    if weight.shape != table.shape:
        return False
    if not isinstance(weight, DTensor):
        return dtensor_internals.share_memory(weight, table)
    source = source_of(weight)
    copy = source.parameter.copy
    return source.memory() is table.untyped_storage() or (copy is not None and copy.holds(table))


@cache
def _follow_lookups() -> None:
    wrap_function("torch", "embedding_renorm_", _renormalise)


@torch.compiler.disable
def _renormalise(original: Callable[..., Tensor], weight: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """One process would shorten the rows of the whole batch, and a tied head would then read them so."""
    with dtensor_internals.unwatched():
        for writes in _ALL:
            input = writes.rows_of_node(weight, input)
    return original(weight, input, *args, **kwargs)
