"""A gateway's calls to the coordinator: it reports, and hears of changes."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ..figures import FIGURES
from ..protocol.peer_table import PeerTable
from ..transport.calls import Caller

_RETRY_SECONDS = 0.25
_MOST_EVENTS = 100


class Reporter:
    """`facts` are what a new coordinator must learn. `superseded` is called if another run has won over this."""

    def __init__(self, client: Caller, peer_table: PeerTable, facts: dict[str, Any], superseded: Callable[[], None]):
        self._client, self._peer_table, self._facts, self._superseded = client, peer_table, facts, superseded
        self.asked_to_leave = False
        self.activity: str | None = None
        """For `status`, if this node is not simply training."""
        self.trouble: str | None = None
        """For `status`, beside that."""
        self.awaited = ""
        """For `status`, whom the script has been waiting for, once that has taken long."""
        self._events: deque[dict[str, Any]] = deque(maxlen=_MOST_EVENTS)
        self._unsent: list[dict[str, Any]] = []
        self._started = False
        self._instance, self._closed, self._urgent = "", threading.Event(), threading.Event()
        peer_table.on_suspicion = self._urgent.set

    def start(self) -> None:
        self._started = True
        for work in (self._keep_listening, self._keep_alerting):
            threading.Thread(target=work, name="hf_detonation reporter", daemon=True).start()

    def note(self, event: dict[str, Any]) -> None:
        with self._peer_table.lock:
            self._events.append(event)
            self._unsent = [*self._unsent, event][-_MOST_EVENTS:]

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
        """Only the answers to held calls are taken, so that they take effect in order."""
        table = self._peer_table
        with table.lock:
            own, view, events, began = table.id, table.view, self._unsent, time.monotonic()
            if view is None:
                return False
            news = table.news() | {"figures": self._figures(), "events": events, "leaves": self.asked_to_leave}
        try:
            place = {"run": view["run"], "node": own, "view": view["number"]}
            answer = self._client.call("beat", instance=self._instance, news=news, hold=hold, **place)
            if hold and answer.get("introduce"):
                step, facts, known = self._figures().get("step", 0), dict(self._facts), list(self._events)
                answer = self._client.call("introduce", view=view, step=step, facts=facts, events=known)
        except (OSError, ValueError):
            return False
        with table.lock:
            if hold and table.view is view and not self._closed.is_set():
                self._take(answer, began)
                self._unsent = [] if self._unsent is events else self._unsent
        return True

    def _figures(self) -> dict[str, Any]:
        state = self.activity or (f"waiting for {self.awaited}" if self.awaited else None)
        state = f"{state or 'training'}; {self.trouble}" if self.trouble else state
        return (FIGURES.latest if self._peer_table.holds else {}) | {"state": state}

    def _take(self, answer: dict[str, Any], asked_at: float) -> None:
        if "instance" in answer:
            self._instance = answer["instance"]
        elif "over" in answer:
            self._superseded()
        else:
            self.asked_to_leave |= answer.get("leave", False)
            self._peer_table.take_answer(answer, asked_at)
