"""The coordinator of an open run. It admits nodes, introduces them to each other, and settles who is still in.

No weight or payload passes through it, and it keeps nothing that the nodes could not tell a successor. torchft's
Lighthouse forms the founding quorum. That has no authentication, so it listens on the loopback interface alone, and
nodes reach it only through the calls here.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ...distributed import network
from ..launching.seat import IDENTITY
from ..protocol import views
from ..protocol.views import Node, Run, View, launch_of
from ..transport.calls import CALLER, LONGEST_CALL_SECONDS, Address, Server
from .status import describe_event, describe_run

BEAT_SECONDS = 1.0
"""The longest that a node's call is held while there is no news for it."""
_CALL = timedelta(seconds=LONGEST_CALL_SECONDS / 2)
# The Lighthouse waits so long for nodes that it has heard from lately, and forgets them after so long.
_GATHERING_MS, _FORGETTING_MS = 2000, 4000
_REGATHERING_SECONDS, _TICK_SECONDS = 6.0, 0.05
_MOST_FAILED = 32
_CALLS = (
    *("join", "enter", "beat", "introduce", "alive", "put", "get", "record", "compare", "fact"),
    *("start_training", "call_off", "outrank", "leave", "has_node", "end", "status"),
)


class Coordinator:
    """It founds no run in its first `listening_seconds`, in which the nodes of one that goes on can make it known."""

    def __init__(self, address: Address, say: Callable[[str], None] = lambda _: None, listening_seconds: float = 0):
        os.environ.setdefault("RUST_LOG", "error")
        from torchft.coordination import LighthouseClient, LighthouseServer

        self._server = Server(address, {name: getattr(self, name) for name in _CALLS} | _FOR_DOCTOR)
        self.address = Address(address.host, self._server.server_address[1])
        self._lighthouse = LighthouseServer("127.0.0.1:0", 1, _GATHERING_MS, 20, _FORGETTING_MS)
        self._quorums = LighthouseClient(f"http://127.0.0.1:{self._lighthouse.address().rpartition(':')[2]}", _CALL)
        self._say, self._changed = say, threading.Condition()
        self._instance, self._founding_from = secrets.token_hex(8), time.monotonic() + listening_seconds
        self._waiting: dict[str, Node] = {}
        self._run: Run | None = None
        self._arrivals: list[str] = []
        """The founding nodes, in the order in which they came."""
        self._called_off: set[str] = set()
        self._predecessor: dict[str, Any] | None = None
        self._failed: dict[str, Node] = {}
        """By name, the nodes that have failed and not come back."""

    def serve(self) -> None:
        """Until `stop`, or an interrupt."""
        try:
            self._server.serve_forever(0.1)
        finally:
            self._server.server_close()
            self._lighthouse.shutdown()

    def stop(self) -> None:
        self._server.shutdown()

    def join(
        self,
        node: str,
        name: str,
        processes: int,
        start_nodes: int,
        min_nodes: int = 1,
        founds: str = "always",
        earlier: str = "",
    ) -> dict[str, Any]:
        """The node's seat; or else how many are waiting, and it must call again. `founds` is that of `Applicant`."""
        own = Node(node, name, int(processes), int(start_nodes), int(min_nodes), is_fresh=founds == "anew")
        with self._changed:
            if self._run is not None and not self._run.is_over:
                return self._seat(self._run, own)
            if time.monotonic() < self._founding_from:
                return {"waiting": 1}
            if founds == "with others" and any(each.is_fresh and not each.is_gone for each in self._waiting.values()):
                founds = "always"
            alone = all(each.is_gone for each in self._waiting.values())
            if founds == "always" and alone and self._run is not None and self._run.id == earlier:
                founds = "unless finished"
            if founds in ("never", "with others") or (founds, self._how_it_ended()) == ("unless finished", "finished"):
                return {"over": self._how_it_ended()}
            self._waiting = {key: each for key, each in self._waiting.items() if not each.is_gone}
            if node not in self._waiting:
                self._waiting[node] = self._arrived(own, list(self._waiting.values()))
            self._waiting[node].heard = time.monotonic()
        try:
            quorum = {each.replica_id for each in self._quorums.quorum(node, _CALL).participants}
        except TimeoutError:
            quorum = set()
        with self._changed:
            present = [each for each in self._waiting.values() if each.id in quorum and not each.is_gone]
            enough = present and len(present) >= max(each.start_nodes for each in present)
            if enough and (self._run is None or self._run.is_over):
                if self._run is not None and IDENTITY in self._run.facts:
                    self._predecessor = self._run.facts[IDENTITY] | {"finished": self._run.finished}
                if self._how_it_ended() == "finished":
                    self._failed.clear()
                # By name, so that a node has the same place whenever the run is started.
                self._run = Run.found(sorted(present, key=lambda each: each.name))
                self._arrivals, self._waiting = [each.id for each in present], {}
                self._say(f"The run starts with {', '.join(each.name for each in self._run.nodes.values())}.")
            if self._run is None or self._run.is_over:
                return {"waiting": len(self._waiting)}
            return self._seat(self._run, own)

    def enter(self, run: str, node: dict[str, Any]) -> dict[str, Any]:
        """For a node that is ready to follow the run: a view that has it. It must call again if there is none yet."""
        with self._changed:
            own = self._run
            if own is None or (own.id == run and not own.training and not own.is_over):
                return {"over": "stopped"} if own is None and time.monotonic() > self._founding_from + 30 else {}
            if own.id != run or own.is_over:
                return {"over": self._how_it_ended() if own.id == run else "stopped"}
            entering, launch = Node(**node), launch_of(node["id"])
            others = [each for each in own.everyone() if launch_of(each.id) != launch and each.ending is None]
            entering.name = _free_name(entering.name, others)
            own.enter(entering)
            self._wait_for(own, lambda: entering.id in own.nodes)
            return {"view": own.view} if entering.id in own.nodes else {"out": entering.id in own.gone}

    def beat(self, instance: str, run: str, node: str, view: int, news: dict[str, Any], hold: bool) -> dict[str, Any]:
        """From a gateway. With `hold`, the answer waits a little for something to happen."""
        with self._changed:
            own = self._run
            if own is None or (instance, run) != (self._instance, own.id):
                return {"introduce": True}
            if own.called_off and own.training:
                return {"over": "superseded"}
            if (member := own.nodes.get(node)) is not None:
                own.note_figures(member, news["figures"])
                for event in own.note_events(news["events"]):
                    self._say(describe_event(event))
                if view == own.view["number"]:
                    own.hear(member, news["leased"], news["holds"], news["suspects"], news["report"])

                def has_news() -> bool:
                    assert member is not None
                    to_report = own.changing_since is not None and news["report"] is None
                    return not hold or view != own.view["number"] or to_report or member.asked_to_leave > news["leaves"]

                self._wait_for(own, has_news)
            if (member := own.nodes.get(node)) is None:
                own.doubted.discard(node)
                return {"out": own.gone.get(node, ["the others have gone on without it", False])}
            return {
                "view": None if view == own.view["number"] else own.view,
                "changing": own.changing_since is not None,
                "doubted": sorted(own.doubted),
                "lease": own.may_lease(member),
                "leave": member.asked_to_leave,
            }

    def introduce(self, view: View, step: int, facts: dict[str, Any], events: list[dict[str, Any]]) -> dict[str, Any]:
        """A node tells a coordinator that may not know it of its run. Of two, that with more steps behind it wins."""
        with self._changed:
            own = self._run
            if own is None or own.id != view["run"]:
                if view["run"] in self._called_off or not (own is None or own.is_over or step > own.step):
                    return {"over": "superseded"}
                if own is not None:
                    self._called_off.add(own.id)
                own = self._run = Run(view, sure=False)
                where = f" at step {step}" * bool(step)  # a node that is still catching up knows of none
                self._say(f"A run goes on{where}, with {', '.join(n.name for n in own.nodes.values())}.")
            elif not own.sure and view["number"] > own.view["number"]:
                own.adopt(view)
            own.facts = facts | own.facts
            own.note_events(events)
            return {"instance": self._instance}

    def alive(self, node: str) -> bool:
        """From a `launch`. Tells whether it is asked to leave."""
        with self._changed:
            own = [each for each in (self._run.everyone() if self._run else ()) if launch_of(each.id) == node]
            for each in own:
                each.heard = time.monotonic()
            return any(each.asked_to_leave and not each.holds for each in own)

    def put(self, run: str, key: str, value: str) -> None:
        """`key` starts with the id of the node, and a space."""
        with self._changed:
            self._named(run).store[key] = value
            self._changed.notify_all()

    def get(self, run: str, key: str) -> str | None:
        """`None` if it is not there yet."""
        with self._changed:
            own = self._named(run)

            def lost() -> list[Node]:
                return [] if own.training else [each for each in own.nodes.values() if each.is_gone]

            self._changed.wait_for(lambda: key in own.store or lost(), BEAT_SECONDS)
            for node in () if key in own.store else lost():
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

    def fact(self, run: str, name: str) -> dict[str, Any]:
        """Its `value` and the run's `step`; nothing if it is not known yet."""
        with self._changed:
            own = self._run
            if own is not None and (own.id != run or own.is_over):
                return {"over": self._how_it_ended() if own.id == run else "stopped"}
            return {"value": own.facts[name], "step": own.step} if own and name in own.facts else {}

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
            for node in () if own.called_off else own.nodes.values():
                node.figures["state"] = "waits again" if node.id in kept else "was turned away"
                self._say(f"The nodes differ, and node {node.name} {node.figures['state']}.")
            own.called_off = True
            return kept

    def outrank(self, run: str, name: str, step: int) -> None:
        """A node has come with a checkpoint from further on than the run is. All then start again, together."""
        with self._changed:
            own = self._named(run)
            self._say(f"Node {name} has a checkpoint of step {step}, and the run is at {own.step}, so all start again.")
            own.called_off, self._founding_from = True, time.monotonic() + _REGATHERING_SECONDS
            self._called_off.add(run)

    def leave(self, name: str) -> str:
        """Gives the id of its `launch`."""
        with self._changed:
            nodes = [each for each in (self._run.everyone() if self._run else ()) if not each.is_gone]
            if name not in (names := [each.name for each in nodes]):
                there = f"choose among {', '.join(names)}" if names else "none is training"
                raise ValueError(f"The run has no node {name}; {there}.")
            nodes[names.index(name)].asked_to_leave = True
            self._changed.notify_all()
            return launch_of(nodes[names.index(name)].id)

    def has_node(self, node: str) -> bool:
        with self._changed:
            return any(launch_of(n.id) == node and not n.is_gone for n in (self._run.everyone() if self._run else ()))

    def end(
        self, node: str, ending: str, name: str | None = None, processes: int = 1, sure: bool = False
    ) -> dict[str, Any]:
        """From a `launch`, whose processes have all ended. One that failed gives its `name`, to stay in `status`.

        `sure` is whether its optimizer has finished.
        """
        with self._changed:
            self._waiting.pop(node, None)
            if name is not None:
                self._failed[name] = Node(node, name, processes, ending=ending)
                self._failed = dict(list(self._failed.items())[-_MOST_FAILED:])
            if (own := self._run) is None:
                return {"step": 0}
            own.late.pop(node, None)
            ended = own.end(node, ending, sure=sure)
            for each in ended:
                self._say(f"Node {each.name} {ending}.")
            self._changed.notify_all()
            return {"step": own.step, "finished": own.finished}

    def status(self) -> dict[str, Any]:
        with self._changed:
            own, waiting = self._run, [each for each in self._waiting.values() if not each.is_gone]
            if own is None or own.called_off or (waiting and own.is_over):
                state, nodes, events = "waiting for nodes", [_describe(each, "waiting") for each in waiting], []
            else:
                state, events = "training" if own.training else "starting", list(own.events.values())
                nodes = [_describe(each, state if each.holds else "joining", own.furthest) for each in own.everyone()]
                state = self._how_it_ended() if own.is_over else state
            by_name = {node["name"]: node for node in nodes}
            for name, node in self._failed.items():
                by_name[name] = by_name.get(name, _describe(node, "")) | {"state": node.ending}
            return describe_run(state, list(by_name.values()), events)

    def _wait_for(self, run: Run, condition: Callable[[], bool]) -> None:
        self._changed.notify_all()
        deadline = time.monotonic() + BEAT_SECONDS
        while True:
            if run.decide():
                self._changed.notify_all()
            if condition() or (left := deadline - time.monotonic()) <= 0:
                return
            self._changed.wait(left if run.changing_since is None else _TICK_SECONDS)

    def _seat(self, run: Run, node: Node) -> dict[str, Any]:
        seat = {name: run.view[name] for name in ("run", "founding")} | {"predecessor": self._predecessor}
        if node.id in run.nodes:
            return seat | {"nodes": run.view["members"]}
        if node.id not in run.late:
            run.late[node.id] = self._arrived(node, [each for each in run.everyone() if not each.is_gone])
        return seat | {"nodes": [run.late[node.id].describe()], "late": True}

    def _arrived(self, node: Node, others: list[Node]) -> Node:
        node.name = _free_name(node.name, others)
        self._failed.pop(node.name, None)
        self._say(f"Node {node.name} has arrived, with {node.processes} process(es).")
        return node

    def _how_it_ended(self) -> str:
        return "finished" if self._run is not None and self._run.finished else "stopped"

    def _named(self, run: str) -> Run:
        if self._run is None or self._run.id != run:
            raise ValueError("The coordinator does not know this run.")
        return self._run


def _free_name(name: str, others: list[Node]) -> str:
    taken = {each.name for each in others}
    return next(own for own in (name, *(f"{name}-{n + 2}" for n in range(len(taken)))) if own not in taken)


def _call_back(host: str, port: int) -> dict[str, str | None]:
    """To the caller's own address alone."""
    try:
        if host == CALLER.get():
            network.round_trip_seconds(host, port)
    except OSError as error:
        return {"seen": host, "error": str(error)}
    return {"seen": CALLER.get(), "error": None}


_FOR_DOCTOR: dict[str, Callable[..., Any]] = {"call_back": _call_back, "discard": lambda text: None}


def _describe(node: Node, state: str, furthest: int = 0) -> dict[str, Any]:
    silence = time.monotonic() - (node.figures_heard or node.heard)
    ending = "left" if node.ending == "finished" and node.step < furthest else node.ending
    state = ending or ("silent" if silence > views.SILENT_SECONDS else node.figures.get("state") or state)
    return node.figures | {"name": node.name, "processes": node.processes, "state": state, "heard_seconds_ago": silence}
