"""The coordinator of an open run. It admits nodes, introduces them to each other, and knows how they are doing.

No weight or payload passes through it. torchft's Lighthouse forms the quorum. That has no authentication, so it
listens on the loopback interface alone, and nodes reach it only through the calls here.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from . import network
from .calls import CALLER, LONGEST_CALL_SECONDS, Address, Server
from .status import describe_run

SILENT_SECONDS = 15.0
"""A node that has not called for so long counts as gone."""
_CALL = timedelta(seconds=LONGEST_CALL_SECONDS / 2)
# The Lighthouse waits so long for nodes that it has heard from lately, and forgets them after so long.
_GATHERING_MS, _FORGETTING_MS = 2000, 4000


@dataclass
class Node:
    id: str
    name: str
    processes: int
    start_nodes: int
    heard: float = field(default_factory=time.monotonic)
    """From its `launch`."""
    figures_heard: float | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    ending: str | None = None

    @property
    def is_gone(self) -> bool:
        return self.ending is not None or time.monotonic() - self.heard > SILENT_SECONDS


@dataclass
class Run:
    nodes: list[Node]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    store: dict[str, str] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    training: bool = False
    called_off: bool = False

    @property
    def is_over(self) -> bool:
        return self.called_off or all(node.is_gone for node in self.nodes)


class Coordinator:
    def __init__(self, address: Address, say: Callable[[str], None] = lambda _: None) -> None:
        os.environ.setdefault("RUST_LOG", "error")
        from torchft.coordination import LighthouseClient, LighthouseServer

        calls = "join", "beat", "put", "get", "record", "compare", "start_training", "call_off", "end", "status"
        self._server = Server(address, {name: getattr(self, name) for name in calls} | _FOR_DOCTOR)
        self.address = Address(address.host, self._server.server_address[1])
        self._lighthouse = LighthouseServer("127.0.0.1:0", 1, _GATHERING_MS, 20, _FORGETTING_MS)
        self._quorums = LighthouseClient(f"http://127.0.0.1:{self._lighthouse.address().rpartition(':')[2]}", _CALL)
        self._say, self._changed = say, threading.Condition()
        self._waiting: dict[str, Node] = {}
        self._run: Run | None = None
        self._arrivals: list[str] = []
        """The run's nodes, in the order in which they came."""

    def serve(self) -> None:
        """Until `stop`, or an interrupt."""
        try:
            self._server.serve_forever(0.1)
        finally:
            self._server.server_close()
            self._lighthouse.shutdown()

    def stop(self) -> None:
        self._server.shutdown()

    def join(self, node: str, name: str, processes: int, start_nodes: int) -> dict[str, Any]:
        """The run and its nodes; or else how many are waiting, and the node must call again."""
        with self._changed:
            if self._run is None or self._run.is_over:
                self._waiting = {key: each for key, each in self._waiting.items() if not each.is_gone}
                if node not in self._waiting:
                    self._waiting[node] = Node(node, self._free_name(name), int(processes), int(start_nodes))
                    self._say(f"Node {self._waiting[node].name} has arrived, with {processes} process(es).")
                self._waiting[node].heard = time.monotonic()
            if node not in self._waiting:
                return self._answer(node)
        try:
            quorum = {each.replica_id for each in self._quorums.quorum(node, _CALL).participants}
        except TimeoutError:
            quorum = set()
        with self._changed:
            present = [each for each in self._waiting.values() if each.id in quorum and not each.is_gone]
            enough = len(present) >= max((each.start_nodes for each in present), default=1)
            if enough and (self._run is None or self._run.is_over):
                # By name, so that a node has the same place whenever the run is started.
                self._run = Run(sorted(present, key=lambda each: each.name))
                self._arrivals, self._waiting = [each.id for each in present], {}
                self._say(f"The run starts with {', '.join(each.name for each in self._run.nodes)}.")
            return self._answer(node)

    def beat(self, node: str, figures: dict[str, Any] | None = None) -> None:
        """`figures` come from the node's training, and nothing from its `launch`."""
        with self._changed:
            if own := self._member(node):
                own.heard = time.monotonic()
                if figures is not None:
                    own.figures, own.figures_heard = dict(figures), own.heard

    def put(self, run: str, key: str, value: str) -> None:
        with self._changed:
            self._named(run).store[key] = value
            self._changed.notify_all()

    def get(self, run: str, key: str) -> str | None:
        """`None` if it is not there yet."""
        with self._changed:
            own = self._named(run)
            self._changed.wait_for(lambda: key in own.store or any(node.is_gone for node in own.nodes), 1.0)
            for node in () if key in own.store else (each for each in own.nodes if each.is_gone):
                raise ValueError(f"Node {node.name} {node.ending or 'fell silent'} before the nodes had connected.")
            return own.store.get(key)

    def record(self, run: str, facts: dict[str, Any]) -> None:
        """What the founding nodes have agreed on. Of a fact that is compared again, the first value stays."""
        with self._changed:
            own = self._named(run)
            own.facts = facts | own.facts

    def compare(self, run: str, facts: dict[str, Any]) -> list[Any] | None:
        """For a later node: the name of the first fact in which it differs, and the run's value."""
        with self._changed:
            known = self._named(run).facts
            return next(([name, known[name]] for name, own in facts.items() if known.get(name, own) != own), None)

    def start_training(self, run: str) -> None:
        with self._changed:
            self._named(run).training = True

    def call_off(self, run: str, sides: list[list[str]]) -> list[str]:
        """The founding nodes differ. Gives those that are to wait for others: the largest side, or the earliest."""
        with self._changed:
            own = self._named(run)
            if own.training:
                return []
            kept = max(sides, key=lambda side: (len(side), -min(map(self._arrivals.index, side))))
            for node in () if own.called_off else own.nodes:
                node.ending = "waits again" if node.id in kept else "was turned away"
                self._say(f"The nodes differ, and node {node.name} {node.ending}.")
            own.called_off = True
            return kept

    def end(self, node: str, ending: str) -> dict[str, bool]:
        with self._changed:
            self._waiting.pop(node, None)
            if (own := self._member(node)) and own.ending is None:
                own.ending = ending
                self._say(f"Node {own.name} {ending}.")
                self._changed.notify_all()
            return {"connected": own is None or own.figures_heard is not None}

    def status(self) -> dict[str, Any]:
        with self._changed:
            waiting = [each for each in self._waiting.values() if not each.is_gone]
            if waiting or self._run is None or self._run.called_off:
                return describe_run("waiting for nodes", [_describe(each, "waiting") for each in waiting])
            state = "training" if self._run.training else "starting"
            nodes = [_describe(each, state) for each in self._run.nodes]
            finished = all(each.ending == "finished" for each in self._run.nodes)
            return describe_run("finished" if finished else "stopped" if self._run.is_over else state, nodes)

    def _answer(self, node: str) -> dict[str, Any]:
        if self._run is None or self._run.is_over:
            return {"waiting": len(self._waiting)}
        nodes = [{"id": each.id, "name": each.name, "processes": each.processes} for each in self._run.nodes]
        return {"run": self._run.id, "nodes": nodes}

    def _free_name(self, name: str) -> str:
        taken = {each.name for each in self._waiting.values()}
        return next(own for own in (name, *(f"{name}-{n + 2}" for n in range(len(taken)))) if own not in taken)

    def _member(self, node: str) -> Node | None:
        return next((each for each in self._run.nodes if each.id == node), None) if self._run else None

    def _named(self, run: str) -> Run:
        if self._run is None or self._run.id != run:
            raise ValueError("The coordinator no longer knows this run. Start the nodes again.")
        return self._run


def _call_back(host: str, port: int) -> dict[str, str | None]:
    """To the caller's own address alone."""
    try:
        if host == CALLER.get():
            network.round_trip_seconds(host, port)
    except OSError as error:
        return {"seen": host, "error": str(error)}
    return {"seen": CALLER.get(), "error": None}


_FOR_DOCTOR: dict[str, Callable[..., Any]] = {"call_back": _call_back, "discard": lambda text: None}


def _describe(node: Node, state: str) -> dict[str, Any]:
    silence = time.monotonic() - (node.figures_heard or node.heard)
    state = node.ending or ("silent" if silence > SILENT_SECONDS else state)
    return node.figures | {"name": node.name, "processes": node.processes, "state": state, "heard_seconds_ago": silence}
