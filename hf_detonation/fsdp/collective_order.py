"""Keeps the collectives of a replica's processes in one order, whatever each one's data makes it run.

FSDP matches collectives by their order alone, so processes that run different blocks would mix weights or gradients in
silence, or wait for ever. Here each process first tells the others what it needs next. If they differ, all take part
in the most urgent request, and those that did not ask for it go on waiting for their own. That is always possible:
any process can lend its shard, and a gradient may be reduced in several parts.

A process that waits thus lets the others run on, and cannot tell whether they are behind it or ahead. A write from
ahead must not reach it, or it would read what comes later in its script, and then make the write again. So while one
waits to read, or with another write, a write is **postponed**: until another process makes it too, or until all are at
one point again.

The requests are a few bytes between the hosts of one node. They wait for no device, and never cross the link.
"""

import itertools
import time
import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch

from .._upstream import torch_internals
from ..distributed import agreement
from ..distributed.channel import Channel
from ..distributed.waiting import THIS_NODE

LAST = 1 << 40
_WRITES = LAST - 2
_ALL, _ALL_OR_ALONE = -1, -2
_PEERS = (
    f"{THIS_NODE}, which must run the model too, or read its weights too, or else wait in "
    "accelerator.wait_for_everyone(), since each holds only a shard of it"
)


class Stage(IntEnum):
    """The earlier, the more urgent, so a process that is ahead lets the others catch up."""

    FORWARD = 0
    END_OF_FORWARD = 1
    BACKWARD = 2
    END_OF_BACKWARD = 3
    ELSEWHERE = 4


class Service:
    """A collective in which a process can take part without needing it. All of a replica build theirs in one order."""

    def __init__(
        self, name: str, take_part: Callable[[], object], layout: Callable[[], int] = int, writes: bool = False
    ) -> None:
        """`layout` is a checksum of what this process would send. One that `writes` weights lets reads go first."""
        self.name, self.take_part, self.layout, self.writes = name, take_part, layout, writes
        self.number = next(_numbers)
        _services[self.number] = self


_numbers = itertools.count(1)
_services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()


class _Request(NamedTuple):
    stage: int
    place: int
    service: int
    """Or 0 for a mere meeting, `_ALL` for what no process can do for another, or `_ALL_OR_ALONE`."""
    layout: int
    writes: int = False

    @property
    def is_reading(self) -> bool:
        return self.service == _ALL_OR_ALONE and not self.writes


class Unsettled(Protocol):
    """The writes to a weight of which the other processes have yet to hear."""

    service: Service

    def ask(self) -> bool:
        """Make the request for a new one. Tells whether any are left."""

    def has_postponed(self) -> bool: ...


class CollectiveOrder:
    def __init__(self, replica: Channel, weights_swapped: Callable[[], bool]) -> None:
        self.replica, self._weights_swapped = Channel(replica.group, _PEERS), weights_swapped
        self._end_is_queued = False
        self._after_backward: dict[object, Callable[[], object]] = {}
        self._unsettled: dict[Unsettled, None] = {}
        self.in_use = False

    def continue_as(self, other: "CollectiveOrder") -> None:
        """For a model that goes on under a later plugin."""
        self.replica, self._weights_swapped, other.in_use = other.replica, other._weights_swapped, True

    def request(self, service: Service, place: int = 0) -> None:
        """Return when all are ready for the collective of `service`. Within a stage, the lowest `place` goes first."""
        self._wait(_Request(self._stage(), place, service.number, service.layout(), service.writes), service.name)

    def request_write(self, service: Service) -> bool:
        """Whether it is not postponed. The others first run on, so that a write which all make counts once."""
        return self._negotiate(_Request(self._stage(), _WRITES, service.number, service.layout()), service.name, True)

    def require_all(self, action: str) -> None:
        """Return when all are about to do `action`, and stop all if one is not."""
        self._wait(_Request(self._stage(), LAST, _ALL, _number(action)), action)

    def together(self, action: str, patience_seconds: float | None = None, writes: bool = False) -> bool:
        """Whether all are about to do `action`. If not, the lowest rank goes on first, and the others ask again.

        Raises `TimeoutError` if one is silent for `patience_seconds`.
        """
        own = _Request(self._stage(), LAST - 1, _ALL_OR_ALONE, _number(action), writes)
        return self._wait(own, action, True, patience_seconds)

    def after_backward(self, key: object, callback: Callable[[], object]) -> None:
        """Call it once, when every process has ended its backward pass."""
        self._after_backward[key] = callback
        self._stage()

    def note_write(self, writes: Unsettled) -> None:
        """It asks before this process's next request, or in `ask_for_writes`."""
        self._unsettled[writes] = None

    def ask_for_writes(self) -> None:
        for writes in list(self._unsettled):
            if not writes.ask():
                self._unsettled.pop(writes, None)

    def begin_forward(self) -> None:
        self._end_is_queued = False  # a backward pass that failed has dropped its callbacks

    def end_forward(self, depth: int, needs_backward: bool) -> bool:
        """Serve the others until their passes end too. Returns whether any of those needs a backward pass."""
        return self._wait(_Request(Stage.END_OF_FORWARD, -depth, 0, 0), "end a pass", needs_backward)

    @torch.compiler.disable
    def begin_backward(self) -> None:
        """From inside a backward pass: at its very end, serve the others until theirs end too."""
        if not self._end_is_queued:
            self._end_is_queued = True
            # In two steps, which puts it behind the callback in which FSDP reduces what is left.
            torch_internals.after_backward(lambda: torch_internals.after_backward(self._end_backward))

    def meet(self, patience_seconds: float | None = None) -> bool:
        """Ahead of any other collective: serve the processes that run the model or read it more than this one.

        Returns whether all have come before one was silent for `patience_seconds`.
        """
        try:
            return not self.in_use or self._wait(_Request(Stage.ELSEWHERE, 0, 0, 0), "go on", True, patience_seconds)
        except TimeoutError:
            return False

    def _end_backward(self) -> None:
        self._wait(_Request(Stage.END_OF_BACKWARD, 0, 0, 0), "end a backward pass")
        callbacks, self._after_backward = self._after_backward, {}
        for callback in callbacks.values():
            callback()
        self._end_is_queued = False

    def _stage(self) -> Stage:
        if not torch_internals.in_backward():
            return Stage.FORWARD
        self.begin_backward()
        return Stage.BACKWARD

    @torch.compiler.disable
    def _wait(self, own: _Request, action: str, flag: bool = False, patience_seconds: float | None = None) -> bool:
        """Whether any process that made the same request passed `flag`; for `_ALL_OR_ALONE`, whether all made it."""
        self.ask_for_writes()
        return self._negotiate(own, action, flag, patience_seconds)

    @torch.compiler.disable
    def _negotiate(self, own: _Request, action: str, flag: bool, patience_seconds: float | None = None) -> bool:
        while self.replica.size > 1:
            postponed = next((each.service.number for each in self._unsettled if each.has_postponed()), 0)
            numbers = torch.tensor([*own, postponed, self._weights_swapped(), flag], device="cpu")
            transfer, since = self.replica.start_gather(numbers), time.monotonic()
            while patience_seconds and not transfer.has_arrived():
                if time.monotonic() - since > patience_seconds:
                    raise TimeoutError
                time.sleep(0.001)
            rows = transfer.wait().tolist()
            requests = [_Request(*row[:-3]) for row in rows]
            chosen = _most_urgent(requests)
            if _must_postpone(chosen, requests):
                if own[:2] == chosen[:2]:
                    return False
                continue
            if _are_at_one_point(chosen, requests) and (postponed := max(row[-3] for row in rows)):
                _services[postponed].take_part()
                continue
            if chosen.service and len({row[-2] for row in rows}) > 1:
                raise RuntimeError(
                    "Some processes of this node evaluate the weights that the replicas share, while others hold the "
                    "node's own. Each has only a shard of them, so evaluate and generate on every process."
                )
            if chosen.service == _ALL_OR_ALONE:
                if own == chosen:
                    return len(set(requests)) == 1
                continue
            if len(set(requests)) > 1 and chosen.service:
                self._check(chosen, action if own == chosen else None)
            if own == chosen:
                return any(row[-1] for row, request in zip(rows, requests, strict=True) if request == own)
            if chosen.service:
                _services[chosen.service].take_part()
        return flag

    def _check(self, chosen: _Request, action: str | None) -> None:
        """Stop all processes unless each can take part."""
        service = _services.get(chosen.service)
        if not self.replica.anywhere(service is None or service.layout() != chosen.layout):
            return
        action = next(filter(None, self.replica.gather_json(action)))
        raise RuntimeError(
            f"A process of this node is about to {action}, and another cannot join in. Each holds only a shard of the "
            "model, so all must change, freeze and read its weights alike. Do so on every process, or choose "
            "shard_size=1."
        )


def _most_urgent(requests: list[_Request]) -> _Request:
    first = min(requests, key=lambda each: (each.stage, each.place, each.writes, each.service))
    readers = (each for each in requests if each.is_reading and each.stage == first.stage)
    return next(readers, first) if first.writes else first


def _must_postpone(chosen: _Request, requests: list[_Request]) -> bool:
    others = (each for each in requests if each != chosen and each.stage == chosen.stage)
    return chosen.place == _WRITES and any(each.is_reading or each.place == _WRITES for each in others)


def _are_at_one_point(chosen: _Request, requests: list[_Request]) -> bool:
    """Or some are further on. No process then has a write to come that another has made already."""
    if chosen.is_reading:
        return len(set(requests)) == 1
    return chosen.service <= 0


def _number(action: str) -> int:
    return int(agreement.text_checksum(action)[:15], 16)
