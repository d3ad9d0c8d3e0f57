"""The channels of an open run, whose nodes may have unequal numbers of processes."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .channel import RELAY_BYTES, Channel, Transfer, as_bytes, on_host, rows_per_part
from .gateway import Lane, Route
from .waiting import OTHER_NODES

_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


class _GatewayChannel(Channel):
    def __init__(self, lane: Lane, size: int, index: int) -> None:
        super().__init__(None, OTHER_NODES)
        self.lane, self.size, self.index = lane, size, index
        self._sizes, self._node, self._process = lane.connections.sizes, lane.connections.node, lane.connections.process
        self._processes = range(self._sizes[self._node])
        self._others = [node for node in range(len(self._sizes)) if node != self._node]

    def start(self, own: Tensor, route: Route, shape: Sequence[int], like: Tensor) -> Transfer:
        """The result has this `shape`, and the type and device of `like`."""
        before = self.lane.bytes_sent
        arrival, result = self.lane.start(own, route)
        self.bytes_sent += self.lane.bytes_sent - before
        return Transfer(self.peers, arrival, result.view(like.dtype).view(*shape), like.device)

    def start_sum(self, payload: Tensor) -> Transfer:
        raise AssertionError("a gateway gathers, and each node adds up for itself")

    def _start_gather(self, payload: Tensor, speakers: Sequence[int]) -> Transfer:
        """`speakers` gives, for each node, how many of its first processes have a say."""
        own, size = as_bytes(payload.detach().to("cpu", copy=True).contiguous()), payload.nbytes
        route = Route(
            [size * (process < speakers[self._node]) for process in self._processes],
            torch.cat,
            size * speakers[self._node],
            None,
            {node: size * speakers[node] for node in self._others if size},
            _in_order,
            [size * self.size for _ in self._processes],
        )
        return self.start(own[: route.handed_in[self._process]], route, (self.size, len(payload)), payload)

    def _carry(self, tensor: Tensor, nbytes: int, nodes: Sequence[int], holders: Sequence[int]) -> None:
        """Down a chain of `nodes`, between the processes that are `holders` on each. The very first is the source."""
        place, holds = nodes.index(self._node), self._process in holders
        whole = tensor.detach().contiguous()
        for start in range(0, nbytes, RELAY_BYTES):
            size = min(RELAY_BYTES, nbytes - start)
            part = as_bytes(whole)[start : start + size] if holds else _NOTHING
            given = [size * (process == holders[0]) for process in self._processes]
            taken = [size * (process in holders[0 if place else 1 :]) for process in self._processes]
            nothing, onward = [0] * len(given), nodes[place + 1 : place + 2]
            routes = [Route(given, torch.cat, size, onward, {}, _in_order, nothing if place else taken)]
            if place:
                arriving = Route(nothing, torch.cat, 0, [], {nodes[place - 1]: size}, _in_order, taken)
                routes = [arriving, *routes[: len(onward)]]
            for route in routes:
                own = part.cpu() if route.handed_in[self._process] else _NOTHING
                if len(result := self.start(own, route, (route.handed_back[self._process],), _NOTHING).wait()):
                    part.copy_(result)
        if holds and not tensor.is_contiguous():
            tensor.detach().copy_(whole)


class World(_GatewayChannel):
    """Its members are all processes, node after node."""

    def __init__(self, lane: Lane) -> None:
        ends = lane.connections
        self._firsts = [0, *accumulate(ends.sizes)]
        super().__init__(lane, self._firsts[-1], self._firsts[ends.node] + ends.process)

    def start_gather(self, payload: Tensor) -> Transfer:
        return self._start_gather(payload, self._sizes)

    def gather_to_first(self, tensor: Tensor) -> Tensor | None:
        size = tensor.nbytes
        route = Route(
            [size for _ in self._processes],
            torch.cat,
            size * len(self._processes),
            [0] if self._node else [],
            {node: size * self._sizes[node] for node in self._others if size and not self._node},
            _in_order,
            [size * self.size * (self._node == process == 0) for process in self._processes],
        )
        shape = (0,) if self.index else (self.size, *tensor.shape)
        result = self.start(as_bytes(on_host(tensor.detach().contiguous())), route, shape, tensor).wait()
        return None if self.index else result

    def relay(self, tensor: Tensor, chain: Sequence[int] | None = None) -> None:
        chain = range(self.size) if chain is None else chain
        if len(chain) == 1 or tensor.numel() == 0:
            return
        nodes = list(dict.fromkeys(bisect_right(self._firsts, rank) - 1 for rank in chain))
        places = (rank - self._firsts[self._node] for rank in chain)
        # A gateway carries the tensor even if it is no member of the chain, and has none of that size.
        nbytes = tensor.nbytes if len(chain) == self.size else self.gather_numbers([tensor.nbytes])[chain[0]][0]
        if holders := [place for place in places if place in self._processes]:
            self._carry(tensor, nbytes, nodes, holders)
        if len(chain) < self.size:
            self.total(0)


class Link(_GatewayChannel):
    """Its members are the nodes. The first process speaks for each, and all of its processes hear the answer."""

    whole_nodes = True

    def __init__(self, lane: Lane, world: World, replica: Channel) -> None:
        super().__init__(lane, len(lane.connections.sizes), lane.connections.node)
        self._world, self._replica = world, replica

    def start_gather(self, payload: Tensor) -> Transfer:
        return self._start_gather(payload, [1] * self.size)

    def common_parts(self, tensors: Sequence[Tensor], sharded: Sequence[bool], most_entries: int) -> list[Tensor]:
        """Cut wherever any node's shards end, so that each part lies on one process of every node."""
        tensors = [torch.atleast_1d(tensor) for tensor in tensors]
        # A node of one process may hold whole what the others shard, so each says what its processes add.
        added = [len(tensor) * (own or not self._process) for tensor, own in zip(tensors, sharded, strict=True)]
        everyone = iter(self._world.gather_numbers(added))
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
        if self.index in chain:
            sizes = [size for (size,) in self._replica.gather_numbers([tensor.nbytes])]
            self._carry(tensor, max(sizes), list(chain), [process for process, size in enumerate(sizes) if size])
        if len(chain) < self.size:
            self.total(0)


def _in_order(messages: dict[int, Tensor], process: int) -> Tensor:
    return torch.cat([messages[node] for node in sorted(messages)])
