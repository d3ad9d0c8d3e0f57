"""The threads that make a gateway's calls to the coordinator. `protocol/beats.py` decides what they say."""

import threading
from collections.abc import Callable
from typing import Any

from ..figures import FIGURES
from ..protocol.beats import Beats
from ..protocol.peer_table import PeerTable
from ..transport.calls import Caller

_RETRY_SECONDS = 0.25


class Reporter:
    """`facts` are what a new coordinator must learn. `superseded` is called if another run has won over this."""

    def __init__(self, client: Caller, peer_table: PeerTable, facts: dict[str, Any], superseded: Callable[[], None]):
        self._client, self._peer_table = client, peer_table
        self._beats = Beats(peer_table, facts, self._figures, superseded)
        self.activity: str | None = None
        """For `status`, if this node is not simply training."""
        self.trouble: str | None = None
        """For `status`, beside that."""
        self.awaited = ""
        """For `status`, whom the script has been waiting for, once that has taken long."""
        self._started, self._closed, self._urgent = False, threading.Event(), threading.Event()
        peer_table.on_suspicion = self._urgent.set

    @property
    def asked_to_leave(self) -> bool:
        return self._beats.asked_to_leave

    @property
    def asked_to_stop(self) -> bool:
        """Whether all members are to leave, at one step."""
        return self._beats.asked_to_stop

    def start(self) -> None:
        self._started = True
        for work in (self._keep_listening, self._keep_alerting):
            threading.Thread(target=work, name="hf_detonation reporter", daemon=True).start()

    def note(self, event: dict[str, Any]) -> None:
        self._beats.note(event)

    def close(self) -> None:
        """Ends after a last report."""
        self._closed.set()
        if self._started:
            self._try(hold=False)
        self._urgent.set()

    def _keep_listening(self) -> None:
        """The coordinator holds each call until it has news, so a node hears of a change at once."""
        while not self._closed.is_set():
            if not self._try(hold=True):
                with self._peer_table.lock:
                    self._peer_table.lock.wait(_RETRY_SECONDS)

    def _keep_alerting(self) -> None:
        while self._urgent.wait() and not self._closed.is_set():
            self._urgent.clear()
            self._try(hold=False)

    def _try(self, hold: bool) -> bool:
        if (call := self._beats.next_call(hold)) is None:
            return False
        try:
            answer = self._client.call(call.method, **call.arguments)
        except (OSError, ValueError):
            return False
        with self._peer_table.lock:
            if hold and not self._closed.is_set():
                self._beats.take(call, answer)
        return True

    def _figures(self) -> dict[str, Any]:
        state = self.activity or (f"waiting for {self.awaited}" if self.awaited else None)
        state = f"{state or 'training'}; {self.trouble}" if self.trouble else state
        return (FIGURES.latest if self._peer_table.holds else {}) | {"state": state}
