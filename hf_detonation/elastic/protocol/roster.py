"""The nodes that take part in an open run's rounds. It changes only at points that all of them reach together."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple


class Member(NamedTuple):
    """A node that takes part in the rounds."""

    id: str
    """A node that comes back has a new one."""
    name: str
    processes: int
    min_nodes: int
    cohort: str
    """Shared by the nodes whose scripts stand at the same place. A plain loop that came late has its own."""
    seat: int
    """A small number that no other member has, and that decides which blocks it owns when they are merged in stages."""

    @classmethod
    def of(cls, described: Mapping[str, Any], seat: int, cohort: str = "") -> "Member":
        return cls(described["id"], described["name"], described["processes"], described["min_nodes"], cohort, seat)


class Departed(RuntimeError):
    """Some work needed nodes that are gone."""

    def __init__(self, message: str, absent: Collection[str]) -> None:
        super().__init__(message)
        self.absent = absent


class Roster:
    """One process's list of the members, in which the eldest node comes first."""

    def __init__(self, members: Sequence[Member], own: Member, following: bool) -> None:
        self.members, self.own = list(members), own
        self.following = following
        """Whether this node is no member. It is then alone here, and takes the exchanges from a member."""
        self.epoch = 0
        """Counts the admissions and the farewells. Rounds are numbered anew in each."""
        self.seats = len(members)
        """How many seats the run has needed at its largest."""
        self.version = 0
        """Counts this process's changes."""
        self.tolerant = False
        """Whether a round may do without a node. Not before training, nor amid work that needs them all."""
        self.paced = False
        """Whether the rounds that start now belong to regular steps."""
        self.on_change: Callable[[], None] = lambda: None
        self._hidden: set[str] = set()

    @property
    def cohort(self) -> list[Member]:
        return [each for each in self.members if each.cohort == self.own.cohort and each.id not in self._hidden]

    @property
    def nodes_by_rank(self) -> list[str]:
        """The id of the node of each process in the `cohort`."""
        return [each.id for each in self.cohort for _ in range(each.processes)]

    @property
    def least_nodes(self) -> int:
        return max(each.min_nodes for each in self.members)

    @property
    def is_mixed(self) -> bool:
        return any(each.cohort != self.own.cohort for each in self.members)

    def free_seats(self) -> Iterator[int]:
        return (seat for seat in count() if all(each.seat != seat for each in self.members))

    def drop(self, absent: Collection[str], known_to_all: bool = True) -> None:
        """Let go of some members. Unless that is `known_to_all`, they stay for the rounds with other cohorts."""
        if known_to_all or not self.is_mixed:
            self.members = [each for each in self.members if each.id not in absent]
        self._hidden = {each.id for each in self.members} & {*self._hidden, *absent}
        self._changed()

    def renew(self, members: Sequence[Member], own: str, epoch: int, seats: int) -> None:
        self.seats = seats
        self.members, self.epoch, self.following = list(members), epoch, False
        self.own = next(each for each in members if each.id == own)
        self._changed()

    def step_aside(self) -> None:
        """Go on as a node that is no member."""
        if not self.following:
            self.members, self.following = [self.own], True
            self._changed()

    def _changed(self) -> None:
        self.version += 1
        self.on_change()
