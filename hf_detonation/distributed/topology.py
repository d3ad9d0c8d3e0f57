"""Which processes form a replica, and which hold the same shard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .channel import Channel
from .link import Link
from .shard_link import ShardLink


@dataclass(frozen=True)
class Topology:
    """The channels of one process, for replicas that a launcher has fixed. An open run has a subclass."""

    world: Channel
    """Every process; for comparisons at start-up."""
    replica: Channel
    """The S processes of this replica."""
    link: Link
    """A member from each of the R replicas, in their order."""
    torch_replicas: list[list[int]]
    """The replicas that `torch.distributed` knows of, by its ranks."""

    @staticmethod
    def alone(replica: Channel) -> "Topology":
        """Give the topology of a replica as if there were no other."""
        return Topology(replica, replica, ShardLink(None), [list(range(replica.size))])

    @property
    def replica_ranks(self) -> list[list[int]]:
        """The ranks of each replica in the `world`."""
        return self.torch_replicas

    @property
    def shard_sizes(self) -> list[int]:
        return [len(ranks) for ranks in self.replica_ranks]

    def start_gather(self, numbers: Sequence[float], stand_ins: bool = False) -> Callable[[], Tensor]:
        """Waits for this replica alone. The result waits for the others, and gives a float64 row for each process.

        A node that has gone has no rows, or with `stand_ins` copies of another's.
        """
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        transfer = self.link.start_gather(self.replica.start_gather(own).wait().flatten())
        return lambda: transfer.wait().view(-1, len(numbers))
