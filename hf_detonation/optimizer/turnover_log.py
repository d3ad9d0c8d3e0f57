"""Says who has come and gone, and what that cost, in this node's log and to the coordinator."""

import time
from collections import Counter, deque
from collections.abc import Collection, Mapping
from statistics import median
from typing import Any

from ..distributed.topology import Topology
from ..membership.figures import FIGURES
from ..membership.open_run import OpenRun
from ..membership.status import describe_event
from .announcement import say

_RECENT_STEPS = 20


class TurnoverLog:
    def __init__(self, run: OpenRun, topology: Topology) -> None:
        self._run, self._topology = run, topology
        self._known = {each.id: each for each in run.roster.members}
        self._rows: dict[str, int] = {}
        """Of each node, in its last step."""
        self._missed: Counter[str] = Counter()
        self._leaving: set[str] = set()
        self._how: dict[str, str] = {}
        self._arrivals: list[dict[str, Any]] = []
        """Their cost shows in the step that follows."""
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._began: float | None = None
        self._ended = time.monotonic()
        self._version = run.roster.version

    @property
    def step_seconds(self) -> float:
        return median(self._steps) if self._steps else float("inf")

    def begin_step(self) -> None:
        self._began = time.monotonic()

    def end_step(self) -> None:
        roster, now = self._run.roster, time.monotonic()
        for event in self._arrivals:
            self._report(event | {"seconds": max(now - self._ended - min(self.step_seconds, now), 0.0)})
        # Not the first step, which may compile, nor the first after a change.
        if self._began is not None and self._version == roster.version:
            self._steps.append(now - self._began)
            if self._run.contacts is not None:
                self._run.contacts.presence.patience.note_steps(self._steps)
        self._arrivals, self._ended, self._version = [], now, roster.version

    def note_round(self, rows: Mapping[str, int], absent: Collection[str]) -> None:
        self._rows |= rows
        self._missed.update(list(absent))
        if absent and self._steps:  # that step waited for them
            self._steps.remove(max(self._steps))

    def note_leaving(self, nodes: Collection[str]) -> None:
        self._leaving.update(nodes)

    def note_arrivals(self, how: Mapping[str, str]) -> None:
        self._how |= how

    def arrive(self, step: int) -> None:
        """This node has."""
        self._known, self._began = {each.id: each for each in self._run.roster.members}, None
        FIGURES.step = step
        say(f"This node has joined after step {step}, as one of {len(self._known)}.", self._topology)

    def note_roster(self, step: int, unsent_steps: int) -> None:
        """`unsent_steps` are those of the present round of local steps."""
        members, contacts = {each.id: each for each in self._run.roster.members}, self._run.contacts
        for node, member in ((node, member) for node, member in self._known.items() if node not in members):
            cause, _, seconds = (contacts.presence.causes if contacts else {}).get(node, ("it has gone", False, 0.0))
            rows, steps = self._rows.pop(node, -1), max(self._missed.pop(node, 0), unsent_steps)
            event = {"id": node, "name": member.name, "step": step}
            if node in self._leaving:
                self._report(event | {"event": "left", "cause": "it was asked to", "seconds": 0.0, "rows": 0})
            else:
                lost = None if rows < 0 and steps else rows * steps
                self._report(event | {"event": "was lost", "cause": cause, "seconds": seconds, "rows": lost})
        for node in (node for node in members if node not in self._known):
            event = {"id": node, "name": members[node].name, "step": step, "event": "joined", "rows": 0}
            self._arrivals.append(event | {"cause": self._how.pop(node)})
        self._known, self._leaving = members, set()

    def _report(self, event: dict[str, Any]) -> None:
        say(describe_event(event), self._topology)
        if self._run.contacts is not None:
            self._run.contacts.reporter.note(event)
