"""The channels of an open run, whose nodes may have unequal numbers of processes, and may come and go.

A result has a row for each member that the roster had when the round began. Where a node has gone since, its rows are
copies of the eldest node's that is left. That keeps means, minima and agreements right; work that needs every row runs
under `retry_on_departure`.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from ...distributed.channel import RELAY_BYTES, Channel, Transfer, as_bytes, on_host
from ...distributed.waiting import OTHER_NODES, waiting_for
from ..protocol.roster import Departed, Member
from .lanes import Arrival, Lane, Result, RoundPlan

_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")
_Done = TypeVar("_Done")


class NodeTransfer(Transfer):
    """A round in flight. Its result has the type and the device of `like`, and `shape`, which may have a -1."""

    work: Arrival

    def __init__(self, arrival: Arrival, plan: RoundPlan, shape: Sequence[int], like: Tensor) -> None:
        super().__init__(OTHER_NODES, arrival, like.new_empty(0), like.device)
        self.members, self._shape = plan.members, shape
        self.needs_all = False

    def outcome(self) -> Result:
        with waiting_for(self.peers):
            return self.work.wait()

    def wait(self) -> Tensor:
        result = self.outcome()
        if self.needs_all and (absent := [each for each in self.members if each.id not in result.senders]):
            causes = (f"node {each.name} ({result.causes.get(each.id, 'this node was put out')})" for each in absent)
            raise Departed(f"No answer from {' or '.join(causes)}.", [each.id for each in absent])
        data = result.data.view(self.result.dtype) if len(result.data) else self.result
        return data.view(*self._shape).to(self.device, non_blocking=True)

    def real_rows(self) -> Tensor:
        rows, senders = self.wait(), self.outcome().senders
        if len(senders) == len(self.members):
            return rows
        counts = [1 if len(rows) == len(self.members) else each.processes for each in self.members]
        real = [each.id in senders for each, count in zip(self.members, counts, strict=True) for _ in range(count)]
        return rows[torch.tensor(real, device=rows.device)]


class GatewayChannel(Channel):
    """Collectives on the rounds of a lane, among all members with `whole_run`, or else among this node's cohort."""

    def __init__(self, lane: Lane, whole_run: bool) -> None:
        self.group, self.peers, self.bytes_sent = None, OTHER_NODES, 0
        self.lane, self.roster, self._whole_run = lane, lane.connections.roster, whole_run
        self._process, self._processes = lane.connections.process, range(self.roster.own.processes)

    @property
    def members(self) -> list[Member]:
        return self.roster.members if self._whole_run else self.roster.cohort

    @property
    def _node(self) -> int:
        return self.members.index(self.roster.own)

    @property
    def _sizes(self) -> list[int]:
        return [each.processes for each in self.members]

    @property
    def others(self) -> list[str]:
        return [each.id for each in self.members if each != self.roster.own]

    def start(self, own: Tensor, plan: RoundPlan, shape: Sequence[int], like: Tensor) -> NodeTransfer:
        self.bytes_sent += plan.size * len(plan.to) * (self._process == 0)
        transfer = NodeTransfer(self.lane.start(own, plan), plan, shape, like)
        transfer.needs_all = not self.roster.tolerant
        return transfer

    def start_sum(self, payload: Tensor) -> Transfer:
        raise AssertionError("a gateway gathers, and each node adds up for itself")

    def retry_on_departure(self, work: Callable[[], _Done]) -> _Done:
        roster = self.roster
        if not roster.tolerant:
            return work()
        while True:
            paced, roster.tolerant, roster.paced = roster.paced, False, False
            try:
                return work()
            except Departed as error:
                absent = error.absent
            finally:
                roster.tolerant, roster.paced = True, paced
            self.do_without(absent)

    def do_without(self, absent: Collection[str]) -> None:
        """Drop those members from the roster, unless it turns out that they have dropped this node."""
        if self._start_gather(_NOTHING.new_zeros(1), lambda _: 1).outcome().out:
            self.roster.step_aside()
        else:
            self.roster.drop(absent, known_to_all=self._whole_run)

    def take_stock(self) -> bool:
        if self.roster.tolerant and not self.roster.following:
            result = self._start_gather(_NOTHING.new_zeros(1), lambda _: 1).outcome()
            if result.out:
                self.roster.step_aside()
            elif result.causes:
                self.roster.drop(result.causes, known_to_all=self._whole_run)
        return not (self.roster.following and self.roster.tolerant)

    def _start_gather(self, payload: Tensor, speakers: Callable[[Member], int]) -> NodeTransfer:
        """Gather from the first processes of each node. `speakers` gives how many of them have a say."""
        own, size = as_bytes(payload.detach().to("cpu", copy=True).contiguous()), payload.nbytes
        sizes, ours = {each.id: size * speakers(each) for each in self.members}, speakers(self.roster.own)
        handed_in = [size * (process < ours) for process in self._processes]
        plan = RoundPlan(
            self.members, "gather", handed_in, torch.cat, size * ours, self.others, sizes, partial(_filled, sizes)
        )
        shape = sum(map(speakers, self.members)), len(payload)
        return self.start(own[: handed_in[self._process]], plan, shape, payload)

    def _carry(self, tensor: Tensor, nbytes: int, nodes: Sequence[int], holders: Sequence[int]) -> None:
        """Send a tensor from the first of `nodes` to the others. All nodes call it, each with its own `holders`.

        A large tensor goes down the chain in parts, so that no node sends it twice.
        """
        ids, own = [self.members[node].id for node in nodes], self.roster.own.id
        direct = nbytes * (len(ids) - 1) <= RELAY_BYTES
        hops = {each: min(place, 1) if direct else place for place, each in enumerate(ids)}
        hop, parts = hops.get(own), [slice(at, min(at + RELAY_BYTES, nbytes)) for at in range(0, nbytes, RELAY_BYTES)]
        whole, holds = tensor.detach().contiguous(), self._process in holders
        for turn in range(len(parts) + max(*hops.values(), 1) - 1):
            passed, awaited = (
                parts[turn - at] if hop is not None and at >= 0 and 0 <= turn - at < len(parts) else slice(0, 0)
                for at in (hop or 0, (hop or 0) - 1)
            )
            onward = [each for each, theirs in hops.items() if hop is not None and theirs == hop + 1]
            size = (passed.stop - passed.start) * (bool(onward) or hop == 0)
            source = next((each for each, theirs in hops.items() if theirs == max((hop or 0) - 1, 0)))
            takers = holders[0 if hop else 1 :]
            plan = RoundPlan(
                self.members,
                "relay",
                [size * (process in holders[:1]) for process in self._processes],
                torch.cat,
                size,
                onward,
                {source: awaited.stop - awaited.start},
                partial(from_one, source, takers),
            )
            given = as_bytes(whole)[passed].cpu() if plan.handed_in[self._process] else _NOTHING
            transfer = self.start(given, plan, (-1,), _NOTHING)
            transfer.needs_all = True
            if len(taken := transfer.wait()):
                as_bytes(whole)[awaited if hop else passed].copy_(taken)
        if holds and not tensor.is_contiguous():
            tensor.detach().copy_(whole)


class World(GatewayChannel):
    """The channel between all processes of the run, which are numbered node after node."""

    @property
    def size(self) -> int:  # type: ignore[override]
        return sum(self._sizes)

    @property
    def index(self) -> int:  # type: ignore[override]
        return sum(self._sizes[: self._node]) + self._process

    def start_gather(self, payload: Tensor) -> NodeTransfer:
        return self._start_gather(payload, lambda member: member.processes)

    def gather_to_first(self, tensor: Tensor) -> Tensor | None:
        size, first, is_first = tensor.nbytes, self.members[0].id, self._node == 0
        sizes = {each.id: size * each.processes for each in self.members}
        plan = RoundPlan(
            self.members,
            "gather to the first",
            [size for _ in self._processes],
            torch.cat,
            size * len(self._processes),
            [] if is_first else [first],
            sizes if is_first else {},
            lambda messages, process: _filled(sizes, messages, process) if is_first and not process else _NOTHING,
        )
        shape = (0,) if self.index else (self.size, *tensor.shape)
        result = self.start(as_bytes(on_host(tensor.detach().contiguous())), plan, shape, tensor).wait()
        return None if self.index else result

    def relay(self, tensor: Tensor, chain: Sequence[int] | None = None) -> None:
        chain, firsts = range(self.size) if chain is None else chain, [0, *accumulate(self._sizes)]
        if len(chain) == 1:
            return
        nodes = list(dict.fromkeys(bisect_right(firsts, rank) - 1 for rank in chain))
        places = (rank - firsts[self._node] for rank in chain)
        # A gateway carries the tensor even if it is no member of the chain, and has none of that size.
        nbytes = tensor.nbytes if len(chain) == self.size else self.gather_numbers([tensor.nbytes])[chain[0]][0]
        if nbytes:
            self._carry(tensor, nbytes, nodes, [place for place in places if place in self._processes])


def _filled(sizes: Mapping[str, int], messages: Mapping[str, Tensor], process: int) -> Tensor:
    """Lay the messages end to end, with the eldest node's in place of each that is missing."""
    spare = next(iter(messages.values()))
    return torch.cat(
        [
            messages[node] if node in messages else spare.repeat(-(-size // max(len(spare), 1)))[:size]
            for node, size in sizes.items()
        ]
    )


def from_one(source: str, takers: Sequence[int], messages: Mapping[str, Tensor], process: int) -> Tensor:
    """Give the message of `source` to the processes that are `takers`, and nothing to the others."""
    return messages.get(source, _NOTHING) if process in takers else _NOTHING
