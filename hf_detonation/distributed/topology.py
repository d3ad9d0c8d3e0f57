"""Which processes form a replica, and which hold the same shard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .channel import Channel


@dataclass(frozen=True)
class Topology:
    world: Channel
    """Every process; for comparisons at start-up."""
    replica: Channel
    """The S processes of this replica."""
    link: Channel
    """The R processes that hold this shard, in replica order; or, if it has `whole_nodes`, the R replicas."""
    launched_ranks: list[list[int]]
    """Those of each replica, where a launcher has fixed them."""

    @property
    def replica_ranks(self) -> list[list[int]]:
        """The ranks of each replica."""
        return self.link.ranks_of_members() or self.launched_ranks

    @property
    def shard_sizes(self) -> list[int]:
        return [len(ranks) for ranks in self.replica_ranks]

    @property
    def torch_replicas(self) -> list[list[int]]:
        """The replicas that `torch.distributed` knows of, by its ranks. In an open run, that is this one alone."""
        return [list(range(self.replica.size))] if self.link.whole_nodes else self.replica_ranks

    def start_gather(self, numbers: Sequence[float], stand_ins: bool = False) -> Callable[[], Tensor]:
        """Waits for this replica alone. The result waits for the others, and gives a float64 row for each process.

        A node that has gone has no rows, or with `stand_ins` copies of another's.
        """
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.link.whole_nodes:
            gathering = self.world.start_gather(own)
            return gathering.wait if stand_ins else gathering.real_rows
        transfer = self.link.start_gather(self.replica.start_gather(own).wait().flatten())
        return lambda: transfer.wait().view(-1, len(numbers))
