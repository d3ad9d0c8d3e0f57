"""What a replica's gradient counts for, where replicas have unequal parts of a step."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..distributed.topology import Topology

_LEAST_WEIGHT = 1e-6


class Share(NamedTuple):
    """A replica's part of a step. `planned` and `counted` each add up to 1 over the replicas."""

    planned: float
    """Its part of the rows in the long run."""
    counted: Callable[[], float] | None = None
    """Waits for its part of this step's tokens, if that is another."""
    everyone: Mapping[str, float] | None = None
    """Each node's planned part by its id, where some may have none."""

    @classmethod
    def by_processes(cls, topology: Topology) -> "Share":
        return cls(topology.replica.size / sum(topology.shard_sizes))


class Weights(NamedTuple):
    """A share over an equal one, so 1 for equal replicas. Those that rest are left out, here as in the merge."""

    planned: float = 1.0
    counted: float = 1.0
    replicas: int = 1
    """How many do not rest."""
    rests: bool = False
    """Whether this replica has no rows."""
    everyone: Mapping[str, float] | None = None

    @classmethod
    def of(cls, share: Share, replicas: int) -> "Weights":
        if share.everyone is not None:
            replicas = sum(map(bool, share.everyone.values()))
            if not share.planned:
                return cls(replicas=replicas, rests=True, everyone=share.everyone)
        parts = share.planned, share.planned if share.counted is None else share.counted()
        planned, counted = (1.0 if math.isclose(part * replicas, 1) else part * replicas for part in parts)
        return cls(planned, counted, replicas, everyone=share.everyone)

    @property
    def damping(self) -> float:
        """For a gradient that is scaled by its own RMS, which is mostly noise.

        With n times the rows, that RMS is smaller by the root of n, so scaling has given it that much weight already.
        """
        return math.sqrt(self.planned) / max(self.counted, _LEAST_WEIGHT)
