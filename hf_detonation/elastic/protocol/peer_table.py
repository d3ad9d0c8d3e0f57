"""A node's side of the protocol: its view, its peers, its rounds, and what it holds against whom."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...distributed.waiting import NoAnswer
from . import views
from .failure_detector import FailureDetector
from .peer import Header, Peer, Transport
from .rounds import Ledger, Round
from .views import View

# If there has been no tick for so long, this node was paused.
_OVERSLEPT_SECONDS = 3.0
_FOR_COORDINATOR_SECONDS = 30.0
_MOST_CAUSES = 100
_STREAMS = (False, True)


class PeerTable:
    """The transport feeds it messages and ticks, and the reporter the coordinator's answers. `lock` guards all of it.

    `handlers` take the messages that belong to no round, by their kind.
    """

    def __init__(self, transport: Transport, clock: Callable[[], float], timeout_seconds: float) -> None:
        self.transport, self.clock, self.timeout_seconds = transport, clock, timeout_seconds
        self.lock, self.detector = threading.Condition(), FailureDetector(clock)
        self.handlers: dict[str, Callable[[Peer, Header, np.ndarray], None]] = {}
        self.on_view: Callable[[], None] = lambda: None
        self.on_suspicion: Callable[[], None] = lambda: None
        """Called when the coordinator must hear the `news` at once."""
        self.id, self.peers = "", dict[str, Peer]()
        self.view: View | None = None
        """`None` while this node is in none."""
        self.holds = False
        """Whether this node has the run's state, and takes part in the steps."""
        self.suspects: dict[str, tuple[str, bool]] = {}
        self.causes: dict[str, tuple[str, bool, float]] = {}
        """Of the nodes that have gone, this one too: why, whether they were sick, and how long that held up a round."""
        self.ledger = self._new_ledger()
        self._lease_until, self._ticked = 0.0, clock()
        self._has_coordinator, self._is_leaving = True, False
        self._pulse: dict[str, Any] = {"kind": "pulse", "occupation": None, "caught_up": 0}
        transport.set_pulse(self._pulse)

    @property
    def may_commit(self) -> bool:
        return self.view is not None and (not self.view["doubted"] or self.clock() < self._lease_until)

    @property
    def occupation(self) -> str | None:
        """What this node's script does, if that is no part of a step. The others then wait longer for it."""
        return self._pulse["occupation"]

    @occupation.setter
    def occupation(self, occupation: str | None) -> None:
        if occupation != self.occupation:
            self._change_pulse(occupation=occupation)

    def note_catching_up(self) -> None:
        """This node has got a little further, so members that wait for it go on waiting."""
        self._change_pulse(caught_up=self._pulse["caught_up"] + 1)

    def begin(self, own: str, view: View, holds: bool) -> None:
        """Enters a view, under an id that this node has not had before."""
        with self.lock:
            self.step_out()
            self.id, self.holds = own, holds
            self.ledger = self._new_ledger()
            self._install(view)

    def step_out(self, cause: str | None = None, sick: bool = False, error: Exception | None = None) -> None:
        """Leaves the view. The open rounds end without the others, or with the `error`."""
        with self.lock:
            self._note_causes({} if cause is None else {self.id: (cause, sick, 0.0)})
            self.view, self.holds, self.suspects = None, False, {}
            self.ledger.abandon(error)
            self._part_from(list(self.peers.values()))
            self.on_view()
            self.lock.notify_all()

    def say_goodbye(self, cause: str) -> None:
        """On both streams, so that a peer has every message of this node's before it takes it for gone."""
        with self.lock:
            self._is_leaving = True
            for large in _STREAMS:
                self.transport.send(list(self.peers.values()), {"kind": "goodbye", "cause": cause}, large=large)

    def send(self, peer: Peer, header: Header, *bodies: np.ndarray, large: bool | None = None) -> None:
        """Sends a message that belongs to no round."""
        self.transport.send([peer], header, *bodies, large=large)

    def start(self, round: Round, bodies: Mapping[str, np.ndarray]) -> None:
        """Sends this node's messages of a round. The round's `outcome` is set when it is committed."""
        with self.lock:
            round.began = self.clock()
            self.ledger.start(round, bodies)
            if any(peer.goodbye for peer in self.peers.values()):
                self._watch()

    def accuse(self, node: str, cause: str, sick: bool = False) -> None:
        """Asks for a view without that node."""
        with self.lock:
            if node in self.peers and node not in self.suspects:
                self.suspects[node] = cause, sick
                self.on_suspicion()
                self.lock.notify_all()

    def receive(self, peer: Peer, header: Header, body: np.ndarray) -> None:
        try:
            with self.lock:
                if self.peers.get(peer.id) is peer:
                    peer.connected, peer.heard = True, self.clock()
                    self._take(peer, header, body)
        except (KeyError, TypeError, ValueError, OverflowError):
            self.accuse(peer.id, "it sent a message that makes no sense", sick=True)

    def lose(self, peer: Peer, cause: str) -> None:
        """The transport has found that nothing more will come from that peer."""
        with self.lock:
            if self.peers.get(peer.id) is peer and peer.goodbye is None and not self._is_leaving:
                self.accuse(peer.id, cause)

    def tick(self, has_coordinator: bool) -> None:
        """Some time has passed. `has_coordinator` is whether the transport reaches it."""
        with self.lock:
            before, self._ticked, self._has_coordinator = self._ticked, self.clock(), has_coordinator
            if self._ticked - before > _OVERSLEPT_SECONDS:
                self.detector.renew()
            if not has_coordinator:
                self.detector.excuse_silence()
            self._watch()
            self._give_up_if_stuck()

    def news(self) -> dict[str, Any]:
        """What the coordinator must know to decide on the next view."""
        with self.lock:
            report = self.ledger.freeze() if self.ledger.frozen else None
            return {"holds": self.holds, "leased": self.may_commit, "suspects": dict(self.suspects), "report": report}

    def take_answer(self, answer: Mapping[str, Any], asked_at: float) -> None:
        """The coordinator's answer to `news` that were told at that time, in the view that this node still has."""
        with self.lock:
            if "out" in answer:
                return self.step_out(*answer["out"])
            self._lease_until = asked_at + views.LEASE_SECONDS if answer["lease"] else self._lease_until
            if answer["view"] is not None:
                self._install(answer["view"])
            assert self.view is not None
            self.view["doubted"] = answer["doubted"]
            if answer["changing"]:
                self.ledger.freeze()
            return self.ledger.advance()

    def awaited(self) -> str:
        """Whom this node's rounds wait for, in words."""
        with self.lock:
            if self._needs_coordinator():
                return "the coordinator, which must say who is still in the run"
            for round in self.ledger.open_rounds():
                for node in self.ledger.unheard(round) or self.ledger.unconfirmed(round):
                    peer = self.peers[node]
                    if not self._has_coordinator and self.clock() - peer.heard > _OVERSLEPT_SECONDS:
                        return f"the coordinator, without which it does not reach node {peer.name}"
                    return f"node {peer.name}" + (f", which is in {peer.occupation}" if peer.occupation else "")
            return ""

    def _install(self, view: View) -> None:
        waited = max((self.clock() - each.began for each in self.ledger.open_rounds()), default=0.0)
        self._note_causes({node: (cause, sick, waited) for node, (cause, sick) in view["gone"].items()})
        members = {each["id"]: each for each in view["members"]}
        self._part_from([peer for peer in self.peers.values() if peer.id not in members])
        for node in [each for each in members if each != self.id and each not in self.peers]:
            self.peers[node] = Peer(node, members[node]["name"], self.clock())
            self.transport.connect(self.id, self.peers[node])
        self.view, self.suspects = view, {node: why for node, why in self.suspects.items() if node in members}
        self.ledger.install(view["number"], members, view["reports"])
        self.on_view()
        self.lock.notify_all()

    def _new_ledger(self) -> Ledger:
        def send(nodes: Sequence[str], header: Header, *bodies: np.ndarray) -> None:
            self.transport.send([self.peers[node] for node in nodes], header, *bodies)

        return Ledger(self.id, send, partial(self.accuse, sick=True), lambda: self.may_commit, self.lock)

    def _change_pulse(self, **changes: Any) -> None:
        with self.lock:
            self._pulse = self._pulse | changes
            self.transport.set_pulse(self._pulse)

    def _note_causes(self, causes: Mapping[str, tuple[str, bool, float]]) -> None:
        self.causes = dict(list({**self.causes, **causes}.items())[-_MOST_CAUSES:])

    def _part_from(self, peers: list[Peer]) -> None:
        for peer in peers:
            self.transport.disconnect(self.peers.pop(peer.id))

    def _take(self, peer: Peer, header: Header, body: np.ndarray) -> None:
        match header["kind"]:
            case "data" | "confirm":
                self.ledger.receive(peer.id, header, body)
            case "pulse":
                peer.moved = peer.heard if header["caught_up"] != peer.caught_up else peer.moved
                peer.caught_up = header["caught_up"]
                peer.occupation = header["occupation"] and str(header["occupation"])[:100]
                peer.was_occupied = peer.heard if peer.occupation else peer.was_occupied
            case "goodbye":
                peer.goodbyes += 1
                if peer.goodbyes == len(_STREAMS):
                    peer.goodbye = str(header["cause"])[:200]
                    self._watch()
                    self.lock.notify_all()
            case kind:
                self.handlers[kind](peer, header, body)

    def _needs_coordinator(self) -> bool:
        return self.ledger.frozen or bool(self.suspects) or not self.may_commit

    def _watch(self) -> None:
        found = list(self.detector.silent(self.peers, self.timeout_seconds))
        if self._needs_coordinator():
            self.detector.excuse()
        found += self.detector.holding_up(self.ledger, self.peers)
        for node, cause in found:
            self.accuse(node, cause)

    def _give_up_if_stuck(self) -> None:
        for round in self.ledger.open_rounds():
            moved = max([round.began, self.detector.woke, *(peer.moved for peer in self.peers.values())])
            if self.clock() - moved > round.timeout_seconds + _FOR_COORDINATOR_SECONDS:
                self.step_out(error=NoAnswer(f"No answer from {self.awaited()}."))
                return
