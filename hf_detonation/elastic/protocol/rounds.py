"""Receive, commit, apply: no node uses the messages of a round until every member holds them all.

`docs/inside/protocol.md` explains it.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from .peer import Header

Key = tuple[int, int]
"""A round's place in its lane: the roster's epoch, and its number within that."""
Report = Mapping[str, Sequence[int]]
"""For each lane, the last round of which a node holds every message."""
NOTHING = np.empty(0, np.uint8)
_BEFORE_ALL: Key = (0, 0)


@dataclass(eq=False)
class Round:
    """Every member sends each other one a message, which may be empty."""

    lane: str
    key: Key
    sender: str
    members: Sequence[str]
    label: str
    """What all must take the round for."""
    expected: Mapping[str, int]
    """The bytes of the messages that are not empty."""
    timeout_seconds: float
    paced: bool
    """Whether it belongs to a step, so that a node that is far behind the others' pace may be put out."""
    began: float = 0.0
    """Set as it starts."""
    outcome: "Future[dict[str, np.ndarray] | None]" = field(default_factory=Future)
    """The messages of the others that count, by sender; `None` if this node is out."""
    confirmed: bool = False
    bodies: Mapping[str, np.ndarray] = field(default_factory=dict)
    """This node's messages to those members that are not in its view yet."""


class Ledger:
    """Keeps one node's open rounds, for as long as it is in the view.

    `send` takes some nodes, a header and a body. `accuse` hears of a message that does not fit its round.
    """

    def __init__(
        self,
        own: str,
        send: Callable[..., None],
        accuse: Callable[[str, str], None],
        may_commit: Callable[[], bool],
        lock: threading.Condition,
    ) -> None:
        self._own, self._send, self._accuse, self._may_commit, self._lock = own, send, accuse, may_commit, lock
        self._view, self._members = -1, frozenset([own])
        self.frozen = self.abandoned = False
        self._error: Exception | None = None
        self._open: dict[str, deque[Round]] = defaultdict(deque)
        self._inbox: dict[tuple[str, Key], dict[str, tuple[str, np.ndarray]]] = defaultdict(dict)
        self._held: dict[str, Key] = {}
        self._decided: dict[str, Key] = {}
        self._confirmations: dict[str, dict[str, tuple[int, Key]]] = defaultdict(dict)

    def start(self, round: Round, bodies: Mapping[str, np.ndarray]) -> None:
        with self._lock:
            if self.abandoned or round.sender != self._own:
                self._end(round)
                return
            self._open[round.lane].append(round)
            round.bodies = {each: bodies.get(each, NOTHING) for each in round.members if each != self._own}
            self._send_bodies(round)
            self._advance(round.lane)

    def receive(self, sender: str, header: Header, body: np.ndarray) -> None:
        lane, (epoch, number) = str(header["lane"]), header["key"]
        key = int(epoch), int(number)
        with self._lock:
            if self.abandoned or sender not in self._members:
                return
            if header["kind"] == "confirm":
                self._confirmations[sender][lane] = int(header["view"]), key
            elif key > self._decided.get(lane, _BEFORE_ALL):
                self._inbox[lane, key].setdefault(sender, (str(header["label"]), body))
            self._advance(lane)

    def freeze(self) -> Report:
        """Confirm nothing more until the next view, so that the report stays true."""
        with self._lock:
            self.frozen = True
            return dict(self._held)

    def install(self, view: int, members: Collection[str], reports: Mapping[str, Report]) -> None:
        """A round that all who stay had confirmed may have been used somewhere, so it keeps the old members."""
        with self._lock:
            for lane, rounds in self._open.items():
                for round in list(rounds):
                    staying = (each for each in round.members if each in members and each in self._members)
                    if all(tuple(reports[each].get(lane, _BEFORE_ALL)) >= round.key for each in staying):
                        self._commit(round)
                    else:
                        round.confirmed = False
            self._view, self._members, self.frozen = view, frozenset(members), False
            self._held = dict(self._decided)
            self._confirmations = defaultdict(dict, {n: own for n, own in self._confirmations.items() if n in members})
            for round in self.open_rounds():  # a node may be admitted before it has the view with all its fellows
                self._send_bodies(round)
            self.advance()

    def advance(self) -> None:
        with self._lock:
            for lane in list(self._open):
                self._advance(lane)

    def abandon(self, error: Exception | None = None) -> None:
        """This node is out; or with an `error`, it gives up."""
        with self._lock:
            self.abandoned, self._error = True, self._error or error
            for round in self.open_rounds():
                self._end(round)
            self._open.clear()
            self._inbox.clear()

    def open_rounds(self) -> list[Round]:
        with self._lock:
            return [round for rounds in self._open.values() for round in rounds]

    def unheard(self, round: Round) -> list[str]:
        """Those whose messages are missing."""
        with self._lock:
            return [other for other in self._others(round) if other not in self._inbox.get((round.lane, round.key), ())]

    def unconfirmed(self, round: Round) -> list[str]:
        with self._lock:
            told = ((other, self._confirmations[other].get(round.lane)) for other in self._others(round))
            return [other for other, own in told if own is None or own[0] != self._view or own[1] < round.key]

    def _send_bodies(self, round: Round) -> None:
        header, bodies = {"kind": "data", "lane": round.lane, "key": round.key, "label": round.label}, round.bodies
        round.bodies = {each: body for each, body in bodies.items() if each not in self._members}
        for _, alike in groupby((each for each in bodies if each in self._members), lambda each: id(bodies[each])):
            others = list(alike)
            self._send(others, header, bodies[others[0]])

    def _end(self, round: Round) -> None:
        if self._error is None:
            round.outcome.set_result(None)
        else:
            round.outcome.set_exception(self._error)

    def _others(self, round: Round) -> Iterator[str]:
        return (each for each in round.members if each in self._members and each != self._own)

    def _advance(self, lane: str) -> None:
        rounds, told = self._open.get(lane, ()), dict[str, None]()
        for round in () if self.frozen else (each for each in rounds if not each.confirmed):
            if self.unheard(round) or not self._fits(round):
                break
            round.confirmed, self._held[lane] = True, max(round.key, self._held.get(lane, _BEFORE_ALL))
            told.update(dict.fromkeys(self._others(round)))
        if told:
            self._send(list(told), {"kind": "confirm", "lane": lane, "key": self._held[lane], "view": self._view})
        while rounds and rounds[0].confirmed and not self.unconfirmed(rounds[0]) and self._may_commit():
            self._commit(rounds[0])

    def _fits(self, round: Round) -> bool:
        inbox = self._inbox.get((round.lane, round.key), {})
        said: Any = ((other, *inbox[other]) for other in self._others(round))
        odd = [
            other for other, label, body in said if (label, len(body)) != (round.label, round.expected.get(other, 0))
        ]
        for other in odd:
            self._accuse(other, "it runs other steps than the rest: its message was not the one expected")
        return not odd

    def _commit(self, round: Round) -> None:
        self._open[round.lane].remove(round)
        self._decided[round.lane] = max(round.key, self._decided.get(round.lane, _BEFORE_ALL))
        inbox = self._inbox.pop((round.lane, round.key), {})
        round.outcome.set_result({other: inbox[other][1] for other in self._others(round)})
