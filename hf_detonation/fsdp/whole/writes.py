"""What the processes of a node do when each has written to its own whole copy of a weight.

A write that all have made alike, or that only some have made, counts for the whole weight. Writes that differ depend on
each process's own batch or draws, and nothing can tell what one process would have written for the whole batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..._upstream import dtensor_internals
from ...distributed.parameters import WRITTEN_IN_PASS, local
from ...optimizer.exchange.drift import EQUAL_WRITES
from ...optimizer.exchange.weighted_sums import weighted_sums
from ..collective_order import CollectiveOrder, Service
from . import rows

WATCH = "_detonation_watch"


class Watched(nn.Parameter):
    """A write through `data` leaves no trace on a tensor, so this notes the access."""

    __slots__ = ()

    @property
    def data(self) -> Tensor:
        vars(self)[WATCH].touched = True
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        vars(self)[WATCH].touched = True
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


class PlainWatch:
    """Finds out whether one pass writes to a weight that is not sharded."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.touched, self._version = weight, False, dtensor_internals.version(weight)
        vars(weight)[WATCH] = self
        dtensor_internals.set_class(weight, Watched)

    def end(self) -> bool:
        """Tells whether the pass may have written."""
        dtensor_internals.set_class(self.weight, nn.Parameter)
        del vars(self.weight)[WATCH]
        return self.touched or dtensor_internals.version(self.weight) != self._version


class Writes:
    """The writes to one weight. Every process of the replica must build this."""

    in_loss = False
    """Whether a Trainer is computing a loss, whose writes to a shard count as those of its pass."""

    def __init__(self, name: str, weight: Tensor, order: CollectiveOrder, put: Callable[[Tensor], Any]) -> None:
        """`put` gives the weight the whole values that another process has written."""
        self._name, self._weight, self._order, self._put = name, weight, order, put
        self._service = Service(f"write to {name}", self._settle, writes=True)
        self.unsettled: Tensor | None = None
        """What this process has written. Its shard keeps the former rows, for a peer that has yet to come so far."""

    def note(self, whole: Tensor) -> None:
        """Tell the others what a pass has written. FSDP may be amid a collective, so that waits for the next one."""
        self.unsettled = whole.detach().to(self._weight.dtype, copy=True)
        self._order.ahead_of_next(self._ask)

    def note_of_shard(self) -> None:
        """Every process has written to its own rows."""
        if self.in_loss:
            WRITTEN_IN_PASS[self._weight] = self._name

    def agree(self, own: Tensor | None) -> Tensor | None:
        """Gives the values that count, unless those are `own`. A collective of the replica.

        A frozen weight takes the first process's, as a buffer does.
        """
        replica, weight = self._order.replica, self._weight
        sums = replica.gather_json(None if own is None else checksum(own))
        first = next((place for place, each in enumerate(sums) if each is not None), 0)
        if weight.requires_grad and len(set(sums) - {None}) > 1:
            raise RuntimeError(
                f"The processes of this node have written different values to {self._name}, as from their own "
                f"batches or draws, and it can hold only one. {EQUAL_WRITES}"
            )
        if not (chain := [place for place, each in enumerate(sums) if each != sums[first]]):
            return None
        if own is None or replica.index != first:
            device = weight.device_mesh.device_type if isinstance(weight, DTensor) else weight.device
            own = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        replica.relay(own := own.to(weight.dtype), [first, *chain])
        return own if replica.index in chain else None

    def _ask(self) -> None:
        if self.unsettled is not None:
            self._order.request_write(self._service)
            self._settle()

    def _settle(self) -> None:
        own, self.unsettled = self.unsettled, None
        with dtensor_internals.unwatched(), torch.no_grad():
            WRITTEN_IN_PASS[self._weight] = self._name
            if (whole := self.agree(own)) is not None:
                self._put(whole)
            elif own is not None and isinstance(self._weight, DTensor):
                rows.put(self._weight, rows.cut(self._weight, own))


def checksum(tensor: Tensor) -> int:
    return weighted_sums([local(tensor)])[0]
