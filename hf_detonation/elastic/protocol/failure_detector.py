"""When a gateway stops waiting for another node."""

import time
from collections.abc import Collection, Iterator, Mapping

from ..transport.node_group import CONNECTING_SECONDS
from ..transport.peer import UNREACHABLE, Peer
from .rounds import Ledger

SILENCE_SECONDS = 10.0
"""Each node sends each other something every second, and any frame of a long message counts too."""
HOLDING_UP_SECONDS = 300.0
"""For a living node that stands still in a step. Or `_SLOWER` times a long step, if that is more."""
_SLOWER = 3
# A node may be unable to confirm because a third holds it up, and that one is to be named first.
_CONFIRMING_SECONDS = 2.0


class FailureDetector:
    def __init__(self) -> None:
        self.training = False
        """Before that, a node is waited for until the timeout."""
        self.woke = self._excused = time.monotonic()
        self._step_seconds = 0.0

    def note_steps(self, recent: Collection[float]) -> None:
        """The longest may have been a hiccup."""
        self._step_seconds = sorted(recent)[-min(2, len(recent))]

    def renew(self) -> None:
        """This node was paused, and could hear nothing."""
        self.woke = self._excused = time.monotonic()

    def excuse(self) -> None:
        """So far, all have waited for the coordinator."""
        self._excused = time.monotonic()

    def silent(self, peers: Mapping[str, Peer], timeout_seconds: float) -> Iterator[tuple[str, str]]:
        """Each with the cause."""
        now, limit = time.monotonic(), min(SILENCE_SECONDS, timeout_seconds) if self.training else timeout_seconds
        for peer in peers.values():
            silence = now - max(peer.heard, self.woke)
            if not peer.connected and silence > CONNECTING_SECONDS:
                yield peer.id, UNREACHABLE
            elif peer.connected and peer.goodbye is None and silence > limit:
                yield peer.id, f"nothing was heard from it for {limit:.0f} s"

    def holding_up(self, ledger: Ledger, peers: Mapping[str, Peer]) -> Iterator[tuple[str, str]]:
        for round in ledger.open_rounds():
            unheard = ledger.unheard(round)
            # One node's callback holds all up, so it is not counted against those that could only wait for it.
            occupied = max((peers[each].was_occupied for each in round.members if each in peers), default=0.0)
            for peer in (peers[each] for each in unheard or ledger.unconfirmed(round) * round.confirmed):
                waited = time.monotonic() - max(round.began, peer.moved, self._excused)
                if peer.goodbye is not None:
                    yield peer.id, peer.goodbye
                    continue
                limits = [(round.timeout_seconds, waited)]
                if round.paced and self._step_seconds:
                    in_step = min(waited, time.monotonic() - occupied)
                    limits.append((max(HOLDING_UP_SECONDS, _SLOWER * self._step_seconds), in_step))
                for limit, seconds in limits:
                    if seconds > limit + _CONFIRMING_SECONDS * (not unheard):
                        yield peer.id, f"it held the others up for {limit:.0f} s"
