"""Data without a length. Each process reads its own, and the shortest ends the epoch for all."""

import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch import Tensor

from ..distributed.topology import Topology


class Stream:
    """One pass, `count` batches at a time. Every process must make the same calls."""

    def __init__(self, batches: Iterator[Any], count: int, topology: Topology, ended: bool = False) -> None:
        self._batches, self._count, self._topology = batches, count, topology
        self._ahead: tuple[list[Any], Callable[[], Tensor]] | None = None
        self._nodes: list[str] = []
        self.ended = ended

    def read_ahead(self) -> None:
        """How many batches each process has for the next step then travels behind this one."""
        if self._ahead is None and not self.ended:
            own = list(islice(self._batches, self._count))
            self._ahead = own, self._topology.start_gather([len(own)])
            self._nodes = self._topology.link.identities()

    def take(self) -> list[Any]:
        """The next batches, equally many on every process."""
        self.read_ahead()
        if self._ahead is None:
            return []
        (own, arrival), self._ahead = self._ahead, None
        if self._nodes != self._topology.link.identities():  # one that has joined since was not asked
            arrival = self._topology.start_gather([len(own)])
        counts = arrival().flatten().int().tolist()
        if min(counts) < max(counts):
            warnings.warn(
                f"The stream of rank {counts.index(min(counts))} has ended, so this pass over the data ends for all, "
                "and leaves the other ranks' remaining rows unread. Give the data files of equal size, and a number "
                "of them that the processes divide.",
                stacklevel=2,
            )
        self.ended = min(counts) < self._count
        return own[: min(counts)]
