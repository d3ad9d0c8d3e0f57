"""Who is in the run: the processes of a launcher, or the nodes that a coordinator has admitted to an open run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from .channel import Channel
    from .topology import Topology


class Membership(Protocol):
    """Every process must make each call. A `lane` has a timeout of its own, and never queues behind another."""

    def connect_world(self, timeout_seconds: float, lane: str = "control") -> Channel:
        """A channel between all processes."""

    def choose_replica(self, world: Channel, shard_size: int | None) -> list[int]:
        """The ranks of `torch.distributed` over which this process is to shard a model."""

    def connect_replicas(self, world: Channel, own_replica: list[int], timeout_seconds: float, lane: str) -> Topology:
        """From the ranks of `torch.distributed` that each process names as its replica."""

    def connect_lane(self, topology: Topology, timeout_seconds: float, lane: str) -> Topology:
        """The same replicas and link, in another lane."""

    def start_training(self) -> None:
        """All is compared, and the first step is about to change the weights."""


def current() -> Membership:
    from ..elastic import open_run  # not at the top, so that `hf-detonation status` need not load torch
    from . import launcher

    return open_run.current() or launcher
