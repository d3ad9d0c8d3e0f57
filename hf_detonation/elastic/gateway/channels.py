"""The channels of an open run, whose nodes may have unequal numbers of processes, and may come and go.

A result has a row for each member that the roster had when the round began. Where a node has gone since, its rows are
copies of the eldest node's that is left. That keeps means, minima and agreements right; work that needs every row runs
under `retry_on_departure`.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TypeVar

import torch
from torch import Tensor

from ...distributed.channel import RELAY_BYTES, Channel, Transfer, as_bytes, on_host, rows_per_part
from ...distributed.waiting import OTHER_NODES, waiting_for
from ..protocol.roster import Departed, Member
from .lanes import Arrival, Lane, Result, Route
from .staged_rounds import is_merged

_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")
_Done = TypeVar("_Done")


class NodeTransfer(Transfer):
    """`shape` may have a -1. The result has the type and the device of `like`."""

    work: Arrival

    def __init__(self, arrival: Arrival, route: Route, shape: Sequence[int], like: Tensor) -> None:
        super().__init__(OTHER_NODES, arrival, like.new_empty(0), like.device)
        self.members, self._shape = route.members, shape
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


class _Exchanged(NodeTransfer):
    note_missed: Callable[[Collection[str]], None]

    def wait(self) -> Tensor:
        self.note_missed(self.outcome().causes)
        return super().wait().view(len(self.outcome().senders), -1)

    def is_merged(self) -> bool:
        return is_merged(self.outcome().senders)


class _GatewayChannel(Channel):
    """With `whole_run` it reaches all members; otherwise only those of this node's cohort."""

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

    def start(self, own: Tensor, route: Route, shape: Sequence[int], like: Tensor) -> NodeTransfer:
        self.bytes_sent += route.size * len(route.to) * (self._process == 0)
        transfer = NodeTransfer(self.lane.start(own, route), route, shape, like)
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
        """It may be this node that has gone from the others."""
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
        """`speakers` gives how many of a node's first processes have a say."""
        own, size = as_bytes(payload.detach().to("cpu", copy=True).contiguous()), payload.nbytes
        sizes, ours = {each.id: size * speakers(each) for each in self.members}, speakers(self.roster.own)
        handed_in = [size * (process < ours) for process in self._processes]
        route = Route(
            self.members, "gather", handed_in, torch.cat, size * ours, self.others, sizes, partial(_filled, sizes)
        )
        shape = sum(map(speakers, self.members)), len(payload)
        return self.start(own[: handed_in[self._process]], route, shape, payload)

    def _carry(self, tensor: Tensor, nbytes: int, nodes: Sequence[int], holders: Sequence[int]) -> None:
        """From the first of `nodes` to the others, between the processes that are `holders` here. All nodes call it.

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
            route = Route(
                self.members,
                "relay",
                [size * (process in holders[:1]) for process in self._processes],
                torch.cat,
                size,
                onward,
                {source: awaited.stop - awaited.start},
                partial(_from_one, source, takers),
            )
            given = as_bytes(whole)[passed].cpu() if route.handed_in[self._process] else _NOTHING
            transfer = self.start(given, route, (-1,), _NOTHING)
            transfer.needs_all = True
            if len(taken := transfer.wait()):
                as_bytes(whole)[awaited if hop else passed].copy_(taken)
        if holds and not tensor.is_contiguous():
            tensor.detach().copy_(whole)


class World(_GatewayChannel):
    """Its members are all processes, node after node."""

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
        route = Route(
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
        result = self.start(as_bytes(on_host(tensor.detach().contiguous())), route, shape, tensor).wait()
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


class Link(_GatewayChannel):
    """Its members are the nodes. The first process speaks for each, and all of its processes hear the answer."""

    whole_nodes = True

    def __init__(self, lane: Lane, whole_run: bool, replica: Channel, exchanges: Lane | None = None) -> None:
        super().__init__(lane, whole_run)
        self._replica, self.exchanges = replica, exchanges or lane
        self.first_missed: dict[str, float] = {}
        """By node, the first round of the exchanges that had to do without its payload."""

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self.members)

    @property
    def index(self) -> int:  # type: ignore[override]
        return self._node

    def identities(self) -> list[str]:
        return [each.id for each in self.members]

    def ranks_of_members(self) -> list[list[int]]:
        return [list(range(start, stop)) for start, stop in pairwise([0, *accumulate(self._sizes)])]

    def start_gather(self, payload: Tensor) -> NodeTransfer:
        return self._start_gather(payload, lambda _: 1)

    def start_broadcast(self, payload: Tensor, source: int) -> NodeTransfer:
        """The result is empty if that node has gone."""
        sender, size = self.members[source].id, len(payload) * (self.index == source)
        handed_in = [size * (process == 0) for process in self._processes]
        to, expected = (self.others, {}) if self.index == source else ([], {sender: len(payload)})
        split = partial(_from_one, sender, self._processes)
        route = Route(self.members, "broadcast", handed_in, torch.cat, size, to, expected, split)
        return self.start(payload[: handed_in[self._process]], route, (-1,), payload)

    def start_exchange(self, payload: Tensor, route: Route, bytes_sent: int) -> NodeTransfer:
        """The result has a row for each message that counts. `bytes_sent` are those of the gateway."""
        self.bytes_sent += bytes_sent * (self._process == 0)
        transfer = _Exchanged(self.exchanges.start(payload, route), route, (-1,), payload)
        transfer.note_missed = partial(self._note_missed, self.exchanges.started)
        return transfer

    def _note_missed(self, round: int, nodes: Collection[str]) -> None:
        self.first_missed = dict.fromkeys(nodes, round) | self.first_missed

    def common_parts(self, tensors: Sequence[Tensor], sharded: Sequence[bool], most_entries: int) -> list[Tensor]:
        """Cut wherever any node's shards end, so that each part lies on one process of every node."""
        tensors = [torch.atleast_1d(tensor) for tensor in tensors]
        # A node of one process may hold whole what the others shard, so each says what its processes add.
        added = [len(tensor) * (own or not self._process) for tensor, own in zip(tensors, sharded, strict=True)]
        everyone = iter(World(self.lane, self._whole_run).gather_numbers(added))
        nodes = [list(zip(*(next(everyone) for _ in range(size)), strict=True)) for size in self._sizes]
        parts = []
        for tensor, is_sharded, *of_nodes in zip(tensors, sharded, *nodes, strict=True):
            ends = [[0, *accumulate(rows)] for rows in of_nodes]
            first = ends[self._node][self._process] if is_sharded else 0
            cuts = {*range(0, ends[0][-1], rows_per_part(tensor, most_entries)), *(end for own in ends for end in own)}
            for start, stop in pairwise(sorted(cuts)):
                parts.append(tensor[start - first : stop - first] if 0 <= start - first < len(tensor) else tensor[:0])
        return parts

    def gather_of_parts(self, parts: Sequence[Tensor], number_of: Callable[[Tensor], int]) -> list[list[int]]:
        own = [number for part in parts for number in ((1, number_of(part)) if part.numel() else (0, 0))]
        inside = torch.tensor(self._replica.gather_numbers(own), dtype=torch.int64, device="cpu")
        holds, numbers = inside.view(len(inside), -1, 2).unbind(2)
        return self.gather_numbers(numbers.gather(0, holds.argmax(0, keepdim=True))[0].tolist())

    def relay(self, tensor: Tensor, chain: Sequence[int] | None = None) -> None:
        """`tensor` is empty on the processes that do not hold it."""
        chain = range(self.size) if chain is None else chain
        if len(chain) == 1:
            return
        sizes = [size for (size,) in self._replica.gather_numbers([tensor.nbytes])]
        nbytes = max(sizes) if len(chain) == self.size else self.gather_numbers([max(sizes)])[chain[0]][0]
        holders = [process for process, size in enumerate(sizes) if size and self.index in chain]
        if nbytes:
            self._carry(tensor, nbytes, list(chain), holders)


def _filled(sizes: Mapping[str, int], messages: Mapping[str, Tensor], process: int) -> Tensor:
    spare = next(iter(messages.values()))
    return torch.cat(
        [
            messages[node] if node in messages else spare.repeat(-(-size // max(len(spare), 1)))[:size]
            for node, size in sizes.items()
        ]
    )


def _from_one(source: str, takers: Sequence[int], messages: Mapping[str, Tensor], process: int) -> Tensor:
    return messages.get(source, _NOTHING) if process in takers else _NOTHING
