"""How many of a step's rows each node takes. Every node computes the same split from the same reports."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median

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

    `capacities` gives the first split. With `measures` it then follows the nodes' speeds, and the data loaders may ask
    for `ahead` steps beyond the present one.
    """

    def __init__(self, topology: Topology, rows: int, capacities: Sequence[int], ahead: int, measures: bool) -> None:
        self._topology, self._rows, self._sizes = topology, rows, topology.shard_sizes
        self._measures, self._lag = measures and topology.link.size > 1, ahead + _TRAVEL_STEPS
        self._speeds: Sequence[float] = capacities
        self._in_force: deque[Sequence[float]] = deque([self._speeds] * self._lag)
        """For the steps from `_first` on."""
        self._first = 0
        self._reports: deque[Callable[[], Tensor]] = deque()
        self._measured: list[deque[float]] = [deque(maxlen=_MEASURED_STEPS) for _ in self._sizes]
        self._tokens_per_row: deque[float] = deque(maxlen=_COUNTED_STEPS)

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
            self._take_in(self._reports.popleft()(), warming_up=self._first + len(self._in_force) == self._lag)
            self._in_force.append(self._speeds)
        while self._measures and self._first < step:
            self._in_force.popleft()
            self._first += 1

    def _take_in(self, reports: Tensor, warming_up: bool) -> None:
        if len(set(reports[:, 3].tolist())) > 1:
            raise ValueError(
                "The nodes draw their rows in different orders, so some rows would be trained twice and others never. "
                "Give all nodes the same seed, and set no other one before training."
            )
        of_nodes = reports[[ranks[0] for ranks in self._topology.replica_ranks]]
        self._tokens_per_row.append((of_nodes[:, 1].sum() / of_nodes[:, 0].sum()).item())
        if warming_up or of_nodes[:, 0].sum() < self._rows:  # a short step says little
            return
        for measured, size, (rows, _, seconds, _) in zip(self._measured, self._sizes, of_nodes.tolist(), strict=True):
            if rows:
                measured.append(-(-rows // size) * size / max(seconds, 1e-9))
        slowest = min(median(own) for own in self._measured if own)
        speeds = [median(own) if own else slowest for own in self._measured]
        if self._seconds(speeds, speeds) < (1 - _LEAST_GAIN) * self._seconds(self._speeds, speeds):
            self._speeds = speeds

    def _seconds(self, assumed: Sequence[float], true: Sequence[float]) -> float:
        shares = split_rows(self._rows, assumed, self._sizes)
        return max(-(-own // size) * size / speed for own, size, speed in zip(shares, self._sizes, true, strict=True))
