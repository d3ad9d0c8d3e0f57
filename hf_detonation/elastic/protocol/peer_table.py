"""A gateway's place in the run: its view, its connections to the others, and what it holds against them."""

import threading
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...distributed.waiting import WAITS, NoAnswer
from ..transport.frames import Header, Seal
from ..transport.node_group import Dialler
from ..transport.peer import Peer
from .failure_detector import FailureDetector
from .rounds import Ledger, Round
from .views import View

_TICK_SECONDS, _PULSE_SECONDS, _GOODBYE_SECONDS = 0.25, 1.0, 3.0
# A watcher that has slept this long was paused with its process.
_OVERSLEPT_SECONDS = 3.0
_FOR_COORDINATOR_SECONDS = 30.0
_NAMING_SECONDS = 10.0
_MOST_CAUSES = 100


class PeerTable:
    """`handlers` take the messages that belong to no round, by their kind. `lock` guards all of this."""

    def __init__(self, dialler: Dialler, seal: Seal, timeout_seconds: float) -> None:
        self._dialler, self._seal, self.timeout_seconds = dialler, seal, timeout_seconds
        self.lock, self.detector = threading.Condition(), FailureDetector()
        self.handlers: dict[str, Callable[[Peer, Header, np.ndarray], None]] = {}
        self.on_view: Callable[[], None] = lambda: None
        self.urgent = threading.Event()
        """Set when the coordinator must hear something at once."""
        self.id, self.peers = "", dict[str, Peer]()
        self.view: View | None = None
        """`None` while this node is in none."""
        self.holds = self.catching_up = False
        self.occupation: str | None = None
        """What this node's script does, if that is no part of a step."""
        self.awaited = ""
        """Whom the script has been waiting for, once that has taken long."""
        self.suspects: dict[str, tuple[str, bool]] = {}
        self.causes: dict[str, tuple[str, bool, float]] = {}
        """Of the nodes that have gone, this one too: why, whether they were sick, and how long that held up a round."""
        self.lease_until = 0.0
        self._ledger = self._new_ledger()
        self._closing: list[threading.Thread] = []
        self._closed, self._named = threading.Event(), set[str]()
        self._watcher = threading.Thread(target=self._keep_watching, name="hf_detonation watcher", daemon=True)
        self._watcher.start()

    @property
    def may_commit(self) -> bool:
        return self.view is not None and (not self.view["doubted"] or time.monotonic() < self.lease_until)

    @property
    def ledger(self) -> Ledger:
        return self._ledger

    def begin(self, own: str, view: View, holds: bool) -> None:
        with self.lock:
            self.step_out()
            self.id, self.holds = own, holds
            self._ledger = self._new_ledger()
            self.install(view)

    def install(self, view: View) -> None:
        with self.lock:
            waited = max((time.monotonic() - each.began for each in self._ledger.open_rounds()), default=0.0)
            self._note_causes({node: (cause, sick, waited) for node, (cause, sick) in view["gone"].items()})
            members = {each["id"]: each for each in view["members"]}
            self._part_from([peer for peer in self.peers.values() if peer.id not in members])
            for node in members.keys() - self.peers.keys() - {self.id}:
                self.peers[node] = Peer(self.id, members[node], self._dialler, self._seal, self._deliver, self._lost)
            self.view, self.suspects = view, {node: why for node, why in self.suspects.items() if node in members}
            self._ledger.install(view["number"], members, view["reports"])
            self._named.clear()
            self.on_view()
            self.lock.notify_all()

    def step_out(self, cause: str | None = None, sick: bool = False, error: Exception | None = None) -> None:
        """The open rounds end without the others, or with the `error`."""
        with self.lock:
            self._note_causes({} if cause is None else {self.id: (cause, sick, 0.0)})
            self.view, self.holds, self.suspects = None, False, {}
            self._ledger.abandon(error)
            self._part_from(list(self.peers.values()))
            self.on_view()
            self.lock.notify_all()

    def accuse(self, node: str, cause: str, sick: bool = False) -> None:
        with self.lock:
            if node in self.peers and node not in self.suspects:
                self.suspects[node] = cause, sick
                self.urgent.set()
                self.lock.notify_all()

    def close(self, cause: str) -> None:
        """gloo drops what it has not sent yet as it closes a connection, so the others must answer first."""
        with self.lock:
            peers = [each for each in self.peers.values() if each.connected and each.id not in self.suspects]
            for name, pipe in (item for peer in peers for item in peer.pipes.items()):
                pipe.send({"kind": "goodbye", "cause": cause, "pipe": name})
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for farewells in (peer.farewells for peer in peers for _ in peer.pipes):
            farewells.acquire(timeout=max(deadline - time.monotonic(), 0))
        self._closed.set()
        self.step_out(error=NoAnswer("This node has left the run."))
        for thread in (self._watcher, *self._closing):
            thread.join(5)

    def _new_ledger(self) -> Ledger:
        def send(node: str, *message: Any) -> None:
            self.peers[node].send(*message)

        return Ledger(self.id, send, partial(self.accuse, sick=True), lambda: self.may_commit, self.lock)

    def _note_causes(self, causes: Mapping[str, tuple[str, bool, float]]) -> None:
        self.causes = dict(list({**self.causes, **causes}.items())[-_MOST_CAUSES:])

    def _part_from(self, peers: list[Peer]) -> None:
        """In the background, since their threads may be waiting for the lock."""
        self._closing = [thread for thread in self._closing if thread.is_alive()]
        for peer in peers:
            del self.peers[peer.id]
            self._closing.append(threading.Thread(target=peer.close, name="hf_detonation parting", daemon=True))
            self._closing[-1].start()

    def _deliver(self, peer: Peer, header: Header, body: np.ndarray) -> None:
        try:
            with self.lock:
                if self.peers.get(peer.id) is peer:
                    self._take(peer, header, body)
        except (KeyError, TypeError, ValueError, OverflowError):
            self.accuse(peer.id, "it sent a message that makes no sense", sick=True)

    def _take(self, peer: Peer, header: Header, body: np.ndarray) -> None:
        match header["kind"]:
            case "data" | "confirm":
                self._ledger.receive(peer.id, header, body)
            case "pulse":
                peer.progressed = time.monotonic() if header["catching_up"] else peer.progressed
                peer.occupation = header["occupation"] and str(header["occupation"])[:100]
                peer.was_occupied = time.monotonic() if peer.occupation else peer.was_occupied
            case "goodbye":
                peer.pipes[header["pipe"]].send({"kind": "farewell"})
                peer.goodbyes.add(header["pipe"])
                if len(peer.goodbyes) == len(peer.pipes):
                    peer.goodbye = str(header["cause"])[:200]
                    self._watch()
                    self.lock.notify_all()
            case "farewell":
                peer.farewells.release()
            case kind:
                self.handlers[kind](peer, header, body)

    def _lost(self, peer: Peer, cause: str) -> None:
        peer.farewells.release(len(peer.pipes))
        with self.lock:
            if self.peers.get(peer.id) is peer and peer.goodbye is None and not self._closed.is_set():
                self.accuse(peer.id, cause)

    def start(self, round: Round, bodies: Mapping[str, np.ndarray]) -> None:
        with self.lock:
            self._ledger.start(round, bodies)
            if any(peer.goodbye for peer in self.peers.values()):
                self._watch()

    def _keep_watching(self) -> None:
        woke = pulsed = time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            with self.lock:
                slept, woke = time.monotonic() - woke, time.monotonic()
                if slept > _OVERSLEPT_SECONDS:
                    self.detector.renew()
                if woke - pulsed >= _PULSE_SECONDS:
                    pulsed, progress, self.catching_up = woke, self.catching_up, False
                    for peer in (each for each in self.peers.values() if each.connected and each.goodbye is None):
                        peer.send({"kind": "pulse", "catching_up": progress, "occupation": self.occupation})
                self._watch()
                self._give_up_if_stuck(woke)
            self._name_awaited()

    def _name_awaited(self) -> None:
        waited = time.perf_counter() - since if (since := WAITS.since) else 0.0
        with self.lock:
            self.awaited = self._awaited() if waited > min(_NAMING_SECONDS, WAITS.patience_seconds) else ""
        if self.awaited and self.awaited not in self._named:
            self._named.add(self.awaited)
            warnings.warn(
                f"This node has waited {waited:.0f} s for {self.awaited}, and goes on waiting. If that lasts, look at "
                "the log, the data and the network there.",
                stacklevel=1,
            )

    def _watch(self) -> None:
        found = list(self.detector.silent(self.peers, self.timeout_seconds))
        if self._ledger.frozen or self.suspects or not self.may_commit:
            self.detector.excuse()
        found += self.detector.holding_up(self._ledger, self.peers)
        for node, cause in found:
            self.accuse(node, cause)

    def _give_up_if_stuck(self, now: float) -> None:
        for round in self._ledger.open_rounds():
            moved = max([round.began, self.detector.woke, *(peer.moved for peer in self.peers.values())])
            if now - moved > round.timeout_seconds + _FOR_COORDINATOR_SECONDS:
                self.step_out(error=NoAnswer(f"No answer from {self._awaited()}."))
                return

    def _awaited(self) -> str:
        if self._ledger.frozen or self.suspects or not self.may_commit:
            return "the coordinator, which must say who is still in the run"
        for round in self._ledger.open_rounds():
            for node in self._ledger.unheard(round) or self._ledger.unconfirmed(round):
                peer = self.peers[node]
                return f"node {peer.name}" + (f", which is in {peer.occupation}" if peer.occupation else "")
        return ""
