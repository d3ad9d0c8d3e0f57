"""What a process of an open run knows of its node, and the ways in which the node speaks to the outside."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from .launching.launch_notes import LaunchNotes
from .launching.seat import Seat
from .launching.status_files import StatusFiles
from .protocol.roster import Member, Roster
from .transport.launch_client import CoordinatorCalls

if TYPE_CHECKING:
    from .gateway.gateway import Gateway


class OwnNode:
    """The state that the parts of an `OpenRun` share. Each process of the node has its own."""

    def __init__(self, seat: Seat) -> None:
        self.seat, self.process = seat, int(os.environ.get("LOCAL_RANK", "0"))
        members = [Member.of(each, place) for place, each in enumerate(seat.nodes)]
        self.roster = Roster(members, members[seat.node], following=seat.late)
        self.node_size = self.roster.own.processes
        self.timeout_seconds = DEFAULT_TIMEOUT_SECONDS
        """How long the collectives of other libraries wait."""
        self.facts: dict[str, Any] = {}
        """All that the nodes have compared."""
        self.gateway: Gateway | None = None
        """The node's first process has this, once it has connected."""
        self.identity: str | None = None
        """What the run's checkpoints know it by. Until training starts, that of a state which the script has loaded."""
        self.loaded_own_state = False
        """Whether the script has loaded a state of this very run, which may be further on than the members are."""
        self.optimizers = 0
        """How many optimizers have begun to train."""
        self.is_training = False
        """Whether an optimizer has begun its first step."""
        self.is_over = False
        """Whether the run has ended, while this node's own loop has not."""
        self.client = CoordinatorCalls(seat.id)
        self.files = StatusFiles(seat.folder) if seat.folder else None
        """A process that no `launch` has started has none."""
        self.notes = LaunchNotes(self.files, self.process)
        if self.files:
            self.files.end_with_launch()
            atexit.register(self.notes.last_error)

    @property
    def is_arriving(self) -> bool:
        """Whether this node came late, and has yet to be admitted."""
        return self.seat.late and not self.roster.epoch

    @property
    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of processes, as a script is to see them.

        Until it is admitted, a late node stands in a founder's place, so that its loaders and schedule are the run's.
        """
        if self.is_arriving or self.seat.is_trial:
            return min(self.seat.first_rank + self.process, self.seat.founding - 1), self.seat.founding
        cohort = self.roster.cohort
        sizes = [each.processes for each in cohort]
        return sum(sizes[: cohort.index(self.roster.own)]) + self.process, sum(sizes)

    def occupy(self, occupation: str | None) -> str | None:
        """Tell the others what the script does outside a step, for which they wait longer. Gives the one before."""
        if self.gateway is None:
            return None
        before, self.gateway.peer_table.occupation = self.gateway.peer_table.occupation, occupation
        return before

    @contextmanager
    def occupied(self, occupation: str) -> Iterator[None]:
        before = self.occupy(occupation)
        try:
            yield
        finally:
            self.occupy(before)

    def say(self, text: str) -> None:
        """Print a line once for the node."""
        if self.process == 0:
            print(f"hf_detonation: {text}", flush=True)

    def tell(self, method: str, **arguments: Any) -> Any:
        """Call the coordinator. Gives `None` if it does not answer, since the run goes on without it."""
        with suppress(OSError, ValueError):
            return None if self.seat.is_trial else self.client.call(method, run=self.seat.run, **arguments)
