"""The contract through which a process learns its place in a run, whichever kind of run that is.

A launcher's run has the processes that it started with (`launcher.LaunchedRun`). An open run has the nodes that its
coordinator has admitted so far (`elastic.open_run.OpenRun`). Importing this module does not load torch.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from .channel import Channel
    from .topology import Topology

_Value = TypeVar("_Value")


class Run(Protocol):
    """A run, as one of its processes sees it. Every process must make each call that connects.

    A `lane` names a set of connections that has a timeout of its own, and never queues behind another.
    """

    @property
    def is_arriving(self) -> bool:
        """Whether this node came after the run began, and has yet to be admitted."""

    @property
    def checkpoint_identity(self) -> str | None:
        """What the run's checkpoints know it by, or `None` where whoever saves the first one chooses that."""

    @property
    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of processes, as a script is to see them."""

    def node_name(self, topology: Topology, replica: int) -> str:
        """Give the name by which a message calls the node of a replica."""

    def report_trouble(self, trouble: str | None) -> None:
        """Show what is wrong with this node wherever the run's state is shown. `None` says that it is over."""

    def excuse(self, cause: str) -> None:
        """Note that this node is about to fail because it is too small, so that others need not wait for it."""

    def step_hooks(self, shared_state: Any) -> Any:
        """Give the `StepHooks` for an optimizer with this `SharedState`, or `None` if the defaults suit the run."""

    def process_name(self, world: Channel) -> str:
        """Give a name for this process that stays the same while others come and go."""

    def started_together(self, topology: Topology) -> Channel:
        """Give the processes that start and fail with this one, and whose first writes the model for them."""

    def expects_other_nodes(self, topology: Topology) -> bool:
        """Tell whether the run has several replicas, or may come to have them."""

    def connect_world(self, timeout_seconds: float, lane: str = "control") -> Channel:
        """Give a channel between all processes."""

    def choose_replica(self, world: Channel, shard_size: int | None) -> list[int]:
        """Give the ranks of `torch.distributed` over which this process is to shard a model."""

    def connect_replicas(self, world: Channel, own_replica: list[int], timeout_seconds: float, lane: str) -> Topology:
        """Connect the replicas and the link, from the ranks that each process names as its replica."""

    def connect_lane(self, topology: Topology, timeout_seconds: float, lane: str) -> Topology:
        """Give the same replicas and link in another lane."""

    def as_founded(self, name: str, own: _Value) -> _Value:
        """Give a value that the nodes which begin a run work out alike, and that a late node must get from them."""

    def note_saved(self, kind: str, folder: Path, step: int | None = None) -> None:
        """Note that this node's disk has a new "checkpoint", or that one of those is the "best"."""

    def saving_model(self, folder: Path) -> AbstractContextManager[None]:
        """Note the files of a model that loads by itself, which are written within this."""

    def note_loaded(self, identity: str | None) -> None:
        """Note that the script has loaded a state which the run of this `identity` has saved."""

    def start_training(self) -> None:
        """Note that all is compared, and that the first step is about to change the weights."""


def _launched_run() -> Run:
    from .launcher import LAUNCHED_RUN

    return LAUNCHED_RUN


_find: Callable[[], Run] = _launched_run


def install(find: Callable[[], Run]) -> None:
    """Have `current_run` ask `find` from now on. Until then, the run is a launcher's."""
    global _find
    _find = find


def current_run() -> Run:
    """Give the run that this process is in. A script that runs by itself is a launcher's run of one process."""
    return _find()
