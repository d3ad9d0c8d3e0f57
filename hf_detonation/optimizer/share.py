"""What a replica's gradient counts for, where replicas have unequal parts of a step."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..distributed.topology import Topology

_LEAST_WEIGHT = 1e-6


class Share(NamedTuple):
    """Both parts add up to 1 over the replicas."""

    planned: float
    """Its part of the rows in the long run."""
    counted: Callable[[], float] | None = None
    """Waits for its part of this step's tokens, if that is another."""

    @classmethod
    def by_processes(cls, topology: Topology) -> "Share":
        return cls(topology.replica.size / sum(topology.shard_sizes))


class Weights(NamedTuple):
    """A share over an equal one, so 1 for equal replicas."""

    planned: float = 1.0
    counted: float = 1.0

    @classmethod
    def of(cls, share: Share, replicas: int) -> "Weights":
        parts = share.planned, share.planned if share.counted is None else share.counted()
        return cls(*(1.0 if math.isclose(part * replicas, 1) else part * replicas for part in parts))

    @property
    def damping(self) -> float:
        """For a gradient that is scaled by its own RMS, which is mostly noise.

        With n times the rows, that RMS is smaller by the root of n, so scaling has given it that much weight already.
        """
        return math.sqrt(self.planned) / max(self.counted, _LEAST_WEIGHT)
