"""What a node tells the coordinator, and which of its answers it takes. `gateway/reporter.py` makes the calls."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .peer_table import PeerTable
from .views import View

_MOST_EVENTS = 100


class Call(NamedTuple):
    """A call of one of the `Coordinator`'s methods, and how things stood when it was made."""

    method: str
    arguments: dict[str, Any]
    view: View
    made_at: float
    events: list[dict[str, Any]]


class Beats:
    """A node always has one held call under way. Only the answers to those are taken, so that they act in order.

    `facts` are what a new coordinator must learn. `superseded` is called if another run has won over this one.
    """

    def __init__(
        self,
        table: PeerTable,
        facts: Mapping[str, Any],
        figures: Callable[[], Mapping[str, Any]],
        superseded: Callable[[], None],
    ) -> None:
        self._table, self._facts, self._figures, self._superseded = table, facts, figures, superseded
        self.asked_to_leave = self.asked_to_stop = False
        self._events: deque[dict[str, Any]] = deque(maxlen=_MOST_EVENTS)
        self._unsent: list[dict[str, Any]] = []
        self._instance, self._is_unknown = "", False

    def note(self, event: dict[str, Any]) -> None:
        """Keeps an event for `status`."""
        with self._table.lock:
            self._events.append(event)
            self._unsent = [*self._unsent, event][-_MOST_EVENTS:]

    def next_call(self, hold: bool) -> Call | None:
        """Gives the next held call, or else an urgent one. A node that is in no view has nothing to tell."""
        table = self._table
        with table.lock:
            if (view := table.view) is None:
                return None
            figures, now = self._figures(), table.clock()
            if hold and self._is_unknown:
                known = {"step": figures.get("step", 0), "facts": dict(self._facts), "events": list(self._events)}
                return Call("introduce", {"view": view, **known}, view, now, self._unsent)
            news = table.news() | {"figures": figures, "events": self._unsent, "leaves": self.asked_to_leave}
            place = {"instance": self._instance, "run": view["run"], "node": table.id, "view": view["number"]}
            return Call("beat", {"news": news, "hold": hold, **place}, view, now, self._unsent)

    def take(self, call: Call, answer: Mapping[str, Any]) -> None:
        """Acts on the answer to a held call, unless this node has left that view meanwhile."""
        with self._table.lock:
            if self._table.view is not call.view:
                return
            self._is_unknown = "introduce" in answer
            if self._is_unknown:
                return
            if "instance" in answer:
                self._instance = answer["instance"]
            elif "over" in answer:
                self._superseded()
            else:
                self.asked_to_stop |= answer.get("stop", False)
                self.asked_to_leave |= answer.get("leave", False)
                self._table.take_answer(answer, call.made_at)
            self._unsent = [] if self._unsent is call.events else self._unsent
