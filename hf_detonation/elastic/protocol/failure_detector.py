"""Decides when a node stops waiting for another one."""

from collections.abc import Callable, Collection, Iterator, Mapping

from .peer import Peer
from .rounds import Ledger

SILENCE_SECONDS = 10.0
"""Each node sends each other something every second, and any chunk of a long message counts too."""
CONNECTING_SECONDS = 20.0
HOLDING_UP_SECONDS = 300.0
"""For a living node that stands still in a step. Or `_SLOWER` times a long step, if that is more."""
_SLOWER = 3
# A node may be unable to confirm because a third holds it up, and that one is to be named first.
_CONFIRMING_SECONDS = 2.0


class FailureDetector:
    """Names the peers that are silent or hold up a round, each with the cause."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.training = False
        """Before that, a node is waited for until the timeout."""
        self.woke = self._listening_since = self._excused = clock()
        self._clock, self._step_seconds = clock, 0.0

    def note_steps(self, recent: Collection[float]) -> None:
        """Takes the times of the latest steps. The longest may have been a hiccup."""
        self._step_seconds = sorted(recent)[-min(2, len(recent))]

    def renew(self) -> None:
        """This node was paused, and could hear nothing."""
        self.woke = self._listening_since = self._excused = self._clock()

    def excuse(self) -> None:
        """So far, all have waited for the coordinator."""
        self._excused = self._clock()

    def excuse_silence(self) -> None:
        """The coordinator is out of reach, and with it the relay, so silence is no fault of a peer's."""
        self._listening_since = self._excused = self._clock()

    def silent(self, peers: Mapping[str, Peer], timeout_seconds: float) -> Iterator[tuple[str, str]]:
        now, limit = self._clock(), min(SILENCE_SECONDS, timeout_seconds) if self.training else timeout_seconds
        for peer in peers.values():
            silence = now - max(peer.heard, self._listening_since)
            if not peer.connected and silence > CONNECTING_SECONDS:
                yield peer.id, "no connection to it could be made, not even through the coordinator"
            elif peer.connected and peer.goodbye is None and silence > limit:
                yield peer.id, f"nothing was heard from it for {limit:.0f} s"

    def holding_up(self, ledger: Ledger, peers: Mapping[str, Peer]) -> Iterator[tuple[str, str]]:
        now = self._clock()
        for round in ledger.open_rounds():
            unheard = ledger.unheard(round)
            # One node's callback holds all up, so it is not counted against those that could only wait for it.
            occupied = max((peers[each].was_occupied for each in round.members if each in peers), default=0.0)
            for peer in (peers[each] for each in unheard or ledger.unconfirmed(round) * round.confirmed):
                waited = now - max(round.began, peer.moved, self._excused)
                if peer.goodbye is not None:
                    yield peer.id, peer.goodbye
                    continue
                limits = [(round.timeout_seconds, waited)]
                if round.paced and self._step_seconds:
                    limits.append((max(HOLDING_UP_SECONDS, _SLOWER * self._step_seconds), min(waited, now - occupied)))
                for limit, seconds in limits:
                    if seconds > limit + _CONFIRMING_SECONDS * (not unheard):
                        yield peer.id, f"it held the others up for {limit:.0f} s"
