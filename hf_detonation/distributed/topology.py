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
    """The R processes that hold this shard, in replica order."""
    replica_ranks: list[list[int]]
    """The ranks of each replica."""

    def start_gather(self, numbers: Sequence[float]) -> Callable[[], Tensor]:
        """Waits for this replica alone. The result waits for the others, and gives a float64 row for each process."""
        here = self.replica.start_gather(torch.tensor(numbers, dtype=torch.float64, device="cpu")).wait()
        transfer = self.link.start_gather(here.flatten())
        return lambda: transfer.wait().view(-1, len(numbers))
