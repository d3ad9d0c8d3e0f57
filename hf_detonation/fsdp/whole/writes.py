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

    def __init__(self, name: str, weight: Tensor, order: CollectiveOrder, put: Callable[[Tensor, bool], Any]) -> None:
        """`put` gives the weight the whole values that count, and hears whether this process has written them."""
        self._name, self._weight, self._order, self._put = name, weight, order, put
        self.service = Service(f"write to {name}", self._settle)
        self._unsettled: list[Tensor] = []
        """What this process has written, in turn. Its shard keeps the former rows, for a peer that is behind."""
        self._is_new = False
        """Whether it has yet to ask for the last of them."""

    @property
    def newest(self) -> Tensor | None:
        """What this process must see in place of the shards."""
        return self._unsettled[-1] if self._unsettled else None

    def note(self, whole: Tensor) -> None:
        """Tell the others what a pass has written. FSDP may be amid a collective, so that waits for the next one."""
        own = whole.detach().to(self._weight.dtype, copy=True)
        if self._is_new:
            self._unsettled[-1] = own
        elif self.newest is None or not self.newest.equal(own):
            self._unsettled.append(own)
            self._is_new = True
            self._order.note_write(self)

    def ask(self) -> bool:
        if self._is_new and self._order.request_write(self.service):
            self._settle()
        self._is_new = False
        return bool(self._unsettled)

    def has_postponed(self) -> bool:
        return len(self._unsettled) > self._is_new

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

    def _settle(self) -> None:
        own = self._unsettled.pop(0) if self._unsettled else None
        self._is_new &= bool(self._unsettled)
        with dtensor_internals.unwatched(), torch.no_grad():
            WRITTEN_IN_PASS[self._weight] = self._name
            if (whole := self.agree(own)) is not None:
                self._put(whole, False)
            elif own is not None:
                self._put(own, True)


def checksum(tensor: Tensor) -> int:
    return weighted_sums([local(tensor)])[0]
