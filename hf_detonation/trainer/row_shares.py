"""How many of a step's rows each node takes. Every node computes the same split from the same reports."""

import heapq
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from statistics import median
from typing import Any

from torch import Tensor

from ..distributed.topology import Topology

# A report gets a step to travel behind, before the step after that needs it.
_TRAVEL_STEPS = 2
# The median of so many steps ignores a pause, and follows a lasting change within a few.
_MEASURED_STEPS = 5
_COUNTED_STEPS = 20
# A split changes only if the step then gets this much shorter.
_LEAST_GAIN = 0.02


def split_rows(rows: int, speeds: Sequence[float], sizes: Sequence[int]) -> list[int]:
    """The split whose slowest node ends first. A node's `sizes` processes each take as long as the one with most rows.

    While there are enough, every process gets a row, so that a slow node's speed stays known.
    """
    rounds = [max(1, int(rows * speed / sum(speeds) / size) - 1) for speed, size in zip(speeds, sizes, strict=True)]
    if sum(own * size for own, size in zip(rounds, sizes, strict=True)) > rows:
        rounds = [int(sum(sizes) <= rows)] * len(sizes)
    shares = [own * size for own, size in zip(rounds, sizes, strict=True)]
    ends = [
        ((share + size) / speed, node)
        for node, (share, size, speed) in enumerate(zip(shares, sizes, speeds, strict=True))
    ]
    heapq.heapify(ends)
    left = rows - sum(shares)
    while left:
        _, node = heapq.heappop(ends)
        taken = min(sizes[node], left)
        shares[node], left = shares[node] + taken, left - taken
        heapq.heappush(ends, ((shares[node] + sizes[node]) / speeds[node], node))
    return shares


class RowShares:
    """Steps count from this object's first. Every process must build it, and make the same calls.

    `capacities` gives the first split. In an open run it then follows the nodes' speeds, and the data loaders may ask
    for `ahead` steps beyond the present one.
    """

    def __init__(self, topology: Topology, rows: int, capacities: Sequence[int], ahead: int) -> None:
        self._topology, self._rows, self._lag = topology, rows, ahead + _TRAVEL_STEPS
        self._nodes, self._sizes = topology.link.identities(), topology.shard_sizes
        self._speeds: Sequence[float] = capacities
        self._measured: dict[str, deque[float]] = {}
        """A node gets an entry after its first step, which says little."""
        self._tokens_per_row: deque[float] = deque(maxlen=_COUNTED_STEPS)
        self._restart(0)

    def regroup(self, step: int) -> bool:
        """Whether the nodes have changed. A new one is taken to be as fast, for its processes, as the others are."""
        if (nodes := self._topology.link.identities()) == self._nodes:
            return False
        known, usual = dict(zip(self._nodes, self._speeds, strict=True)), sum(self._speeds) / sum(self._sizes)
        self._nodes, self._sizes = nodes, self._topology.shard_sizes
        self._speeds = [known.get(node, usual * size) for node, size in zip(nodes, self._sizes, strict=True)]
        self._measured = {node: own for node, own in self._measured.items() if node in nodes}
        self._restart(step)
        return True

    def state_dict(self) -> dict[str, Any]:
        """For a node that joins, and then regroups with the others."""
        return {name: getattr(self, name) for name in ("_nodes", "_sizes", "_speeds", "_measured", "_tokens_per_row")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.state_dict()})

    def of_step(self, step: int, rows: int) -> list[int]:
        """The last step of an epoch may have fewer `rows`."""
        return split_rows(rows, self._in_force[step - self._first] if self._measures else self._speeds, self._sizes)

    def planned(self, step: int) -> float:
        """This node's part of a whole step, and never quite nothing."""
        shares = [max(share, 0.5) for share in self.of_step(step, self._rows)]
        return shares[self._topology.link.index] / sum(shares)

    @property
    def tokens_per_row(self) -> float | None:
        """Of the latest steps that all nodes have reported."""
        return sum(self._tokens_per_row) / len(self._tokens_per_row) if self._tokens_per_row else None

    def report(self, rows: int, tokens: int, busy_seconds: float, order: int) -> None:
        """At the end of each step, for this node. `order` is a checksum of all the step's rows."""
        if self._measures:
            self._reports.append(self._topology.start_gather([rows, tokens, busy_seconds, order]))

    def begin(self, step: int) -> None:
        """Waits for the reports of the step before the last."""
        while len(self._reports) >= _TRAVEL_STEPS:
            if len(reports := self._reports.popleft()()) == sum(self._sizes):  # or a node has gone
                self._take_in(reports)
            self._in_force.append(self._speeds)
        while self._measures and self._first < step:
            self._in_force.popleft()
            self._first += 1

    def _restart(self, step: int) -> None:
        # A launcher's split stays fixed, so that its runs can be repeated bit for bit.
        self._measures = self._topology.link.whole_nodes and len(self._nodes) > 1
        self._in_force: deque[Sequence[float]] = deque([self._speeds] * self._lag)
        """For the steps from `_first` on."""
        self._first = step
        self._reports: deque[Callable[[], Tensor]] = deque()

    def _take_in(self, reports: Tensor) -> None:
        if len(set(reports[:, 3].tolist())) > 1:
            raise ValueError(
                "The nodes draw their rows in different orders, so some rows would be trained twice and others never. "
                "Give all nodes the same seed, and set no other one before training."
            )
        of_nodes = reports[[0, *accumulate(self._sizes[:-1])]]
        self._tokens_per_row.append((of_nodes[:, 1].sum() / of_nodes[:, 0].sum()).item())
        for node, size, (rows, _, seconds, _) in zip(self._nodes, self._sizes, of_nodes.tolist(), strict=True):
            if node not in self._measured:
                self._measured[node] = deque(maxlen=_MEASURED_STEPS)
            elif rows and of_nodes[:, 0].sum() >= self._rows:  # a short step says little
                self._measured[node].append(-(-rows // size) * size / max(seconds, 1e-9))
        if not (known := {node: median(own) for node, own in self._measured.items() if own}):
            return
        speeds = [known.get(node, min(known.values())) for node in self._nodes]
        if self._seconds(speeds, speeds) < (1 - _LEAST_GAIN) * self._seconds(self._speeds, speeds):
            self._speeds = speeds

    def _seconds(self, assumed: Sequence[float], true: Sequence[float]) -> float:
        shares = split_rows(self._rows, assumed, self._sizes)
        return max(-(-own // size) * size / speed for own, size, speed in zip(shares, self._sizes, true, strict=True))
