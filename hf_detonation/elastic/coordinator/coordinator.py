"""What the coordinator decides: it admits nodes, founds the run, and settles who is still in.

It keeps nothing that the nodes could not tell a successor. Like `protocol/`, it does no input or output, and reads no
clock but those that it is given. `server.py` puts it on the network.
"""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from ..launching.seat import IDENTITY
from ..protocol import views
from ..protocol.views import Clocks, Node, Run, View, launch_of
from .loss_curve import LossCurve
from .status import describe_event, describe_run

BEAT_SECONDS = 1.0
"""The longest that a node's call is held while there is no news for it."""
# A node that waits for a seat calls again at once. One that has not for so long is not given one.
_FORGETTING_SECONDS = 4.0
_REGATHERING_SECONDS = 6.0
_MOST_FAILED = 32
CALLS = (
    *("join", "arrive", "enter", "beat", "introduce", "record", "compare", "fact", "start_training"),
    *("call_off", "excuse", "outrank", "leave", "stop", "has_node", "is_stopping", "launches", "end", "status"),
    "loss_curve",
)
"""The methods that nodes and commands may call. Each does no harm if it is called twice."""


class Held(NamedTuple):
    """A call that is answered as soon as it `is_ready`, or else after `BEAT_SECONDS`."""

    is_ready: Callable[[], bool]
    answer: Callable[[], Any]


class Coordinator:
    """It founds no run in its first `listening_seconds`, in which the nodes of one that goes on can make it known."""

    def __init__(self, clocks: Clocks, say: Callable[[str], None], listening_seconds: float = 0) -> None:
        self._clocks, self._say = clocks, say
        self._instance, self._founding_from = secrets.token_hex(8), clocks.now() + listening_seconds
        self._waiting: dict[str, Node] = {}
        self._run: Run | None = None
        self._arrivals: list[str] = []
        """The founding nodes, in the order in which they came."""
        self._called_off: set[str] = set()
        self._predecessor: dict[str, Any] | None = None
        self._failed: dict[str, Node] = {}
        """By name, the nodes that have failed and not come back."""
        self._stopped: set[str] = set()
        """Each `launch` that the last `stop` has reached."""
        self._stopping: dict[str, float] = {}
        """Of those, when each was last heard that has not ended."""
        self._curve = LossCurve()

    def tick(self) -> None:
        """Gives the next view if it is due. Call this after every call, and many times a second."""
        if self._run is not None:
            self._run.decide()

    def join(
        self,
        node: str,
        name: str,
        processes: int,
        start_nodes: int,
        min_nodes: int = 1,
        founds: str = "always",
        earlier: str = "",
    ) -> dict[str, Any] | Held:
        """The node's seat; or else how many are waiting, and it must call again. `founds` is that of `Applicant`."""
        own = Node(self._clocks, node, name, int(processes), int(start_nodes), int(min_nodes), founds == "anew")
        if run := self._going_on():
            self._stopped |= {node} if run.is_stopping else set()
        if node in self._stopped:
            return {"over": "stopped"}
        if run:
            return self._seat(run, own)
        if self._clocks.now() < self._founding_from:
            return {"waiting": 1}
        self._waiting = {key: each for key, each in self._waiting.items() if not each.is_gone}
        if founds == "unless finished" and (last := self._run) and last.excused and not last.training:
            own.start_nodes = max(len(last.nodes) - len(last.excused), own.min_nodes)  # it is starting again
        if founds == "with others" and any(each.is_fresh for each in self._waiting.values()):
            founds = "always"
        if founds == "always" and not self._waiting and self._run is not None and self._run.id == earlier:
            founds = "unless finished"
        if founds in ("never", "with others") or (founds, self._how_it_ended()) == ("unless finished", "finished"):
            return {"over": self._how_it_ended()}
        if is_new := node not in self._waiting:
            self._waiting[node] = self._arrived(own, list(self._waiting.values()))
        self._waiting[node].hear()
        present = [each for each in self._waiting.values() if each.silence < _FORGETTING_SECONDS]
        if len(present) >= max(each.start_nodes for each in present):
            self._found(present)

        def answer() -> dict[str, Any]:
            founded = self._going_on()
            return self._seat(founded, own) if founded else {"waiting": len(self._waiting)}

        return Held(lambda: is_new or self._going_on() is not None, answer)

    def arrive(self, run: str, node: str) -> Held:
        """A founding node's script is ready to connect. Gives the names of those whose scripts are not."""
        own = self._named(run)
        own.arrived.add(node)

        def missing() -> list[Node]:
            return [each for each in own.nodes.values() if each.id not in own.arrived and not own.training]

        def answer() -> list[str]:
            for lost in (each for each in own.nodes.values() if each.is_gone and missing()):
                raise ValueError(f"Node {lost.name} {lost.ending or 'fell silent'} before the nodes had connected.")
            return [each.name for each in missing()]

        return Held(lambda: not missing() or any(each.is_gone for each in own.nodes.values()), answer)

    def enter(self, run: str, node: dict[str, Any]) -> dict[str, Any] | Held:
        """For a node that is ready to follow the run: a view that has it. It must call again if there is none yet."""
        own = self._run
        if own is None or (own.id == run and not own.training and not own.is_over):
            return {"over": "stopped"} if own is None and self._clocks.now() > self._founding_from + 30 else {}
        if own.id != run or own.is_over:
            return {"over": self._how_it_ended() if own.id == run else "stopped"}
        entering, launch = Node(self._clocks, **node), launch_of(node["id"])
        others = [each for each in own.everyone() if launch_of(each.id) != launch and each.ending is None]
        entering.name = _free_name(entering.name, others)
        own.enter(entering)
        return Held(
            lambda: entering.id in own.nodes,
            lambda: {"view": own.view} if entering.id in own.nodes else {"out": entering.id in own.gone},
        )

    def beat(
        self, instance: str, run: str, node: str, view: int, news: dict[str, Any], hold: bool
    ) -> dict[str, Any] | Held:
        """A gateway tells its news, and hears of changes. With `hold`, the answer waits for something to happen."""
        own = self._run
        if own is None or (instance, run) != (self._instance, own.id):
            return {"introduce": True}
        if own.called_off and own.training:
            return {"over": "superseded"}
        if (member := own.nodes.get(node)) is not None:
            if news["figures"].get("training", 0) > own.trainings:
                self._curve = LossCurve()
            own.note_figures(member, news["figures"])
            if news["figures"].get("training", 0) == own.trainings:
                self._curve.note(member.name, news["figures"].get("losses") or ())
            for event in own.note_events(news["events"]):
                self._say(describe_event(event))
            if view == own.view["number"]:
                own.hear(member, news["leased"], news["holds"], news["suspects"], news["report"])
        has_reported, leaves = news["report"] is not None, bool(news["leaves"])

        def has_news() -> bool:
            if member is None or not hold or view != own.view["number"]:
                return True
            if not news["leased"] and own.grants_lease(node):  # its rounds wait for that, and the others for them
                return True
            return (own.changing_since is not None and not has_reported) or (
                member.asked_to_leave or own.is_stopping
            ) > leaves

        return Held(has_news, lambda: own.answer(node, view))

    def introduce(self, view: View, step: int, facts: dict[str, Any], events: list[dict[str, Any]]) -> dict[str, Any]:
        """A node tells a coordinator that may not know it of its run. Of two, that with more steps behind it wins."""
        own = self._run
        if own is None or own.id != view["run"]:
            if view["run"] in self._called_off or not (own is None or own.is_over or step > own.step):
                return {"over": "superseded"}
            if own is not None:
                self._called_off.add(own.id)
            own = self._run = Run(self._clocks, view, sure=False)
            where = f" at step {step}" * bool(step)  # a node that is still catching up knows of none
            self._say(f"A run goes on{where}, with {', '.join(n.name for n in own.nodes.values())}.")
        else:
            own.consider(view)
        own.facts = facts | own.facts
        own.note_events(events)
        return {"instance": self._instance}

    def alive(self, launch: str, paths: dict[str, Any]) -> bool:
        """A `launch` tells of its `paths` to the others. Gives whether it is asked to leave."""
        if launch in self._stopping:
            self._stopping[launch] = self._clocks.now()
        own = [each for each in self._everyone() if launch_of(each.id) == launch]
        for each in own:
            each.hear()
            each.paths = paths
        return any((each.asked_to_leave or launch in self._stopped) and not each.holds for each in own)

    def record(self, run: str, facts: dict[str, Any]) -> None:
        """Keeps what the founding nodes have agreed on. Of a fact that is compared again, the first value stays."""
        own = self._named(run)
        own.facts = facts | own.facts

    def compare(self, run: str, facts: dict[str, Any]) -> list[Any] | None:
        """For a later node: the name of the first fact in which it differs, and the run's value."""
        known = self._named(run).facts
        return next(([name, known[name]] for name, own in facts.items() if known.get(name, own) != own), None)

    def fact(self, run: str, name: str) -> dict[str, Any]:
        """The fact's `value` and the run's `step`; nothing if it is not known yet."""
        own = self._run
        if own is not None and (own.id != run or own.is_over):
            return {"over": self._how_it_ended() if own.id == run else "stopped"}
        return {"value": own.facts[name], "step": own.step} if own and name in own.facts else {}

    def start_training(self, run: str) -> None:
        self._named(run).training = True

    def call_off(self, run: str, sides: list[list[str]]) -> list[str]:
        """The founding nodes differ. Gives those that are to wait for others: the largest side, or the earliest."""
        own = self._named(run)
        if own.training:
            return []
        kept = max(sides, key=lambda side: (len(side), -min(map(self._arrivals.index, side))))
        for node in () if own.called_off else own.nodes.values():
            node.figures["state"] = "waits again" if node.id in kept else "was turned away"
            self._say(f"The nodes differ, and node {node.name} {node.figures['state']}.")
        own.called_off = True
        return kept

    def excuse(self, run: str, node: str) -> None:
        """A node is too small for the model. If it is a founder, the others start again without waiting for it."""
        own = self._named(run)
        own.excused |= {node} & own.nodes.keys()

    def outrank(self, run: str, name: str, step: int) -> None:
        """A node has come with a checkpoint from further on than the run is. All then start again, together."""
        own = self._named(run)
        self._say(f"Node {name} has a checkpoint of step {step}, and the run is at {own.step}, so all start again.")
        own.called_off, self._founding_from = True, self._clocks.now() + _REGATHERING_SECONDS
        self._called_off.add(run)

    def leave(self, name: str) -> str:
        """Asks a node to leave, and gives the id of its `launch`."""
        nodes = {each.name: each for each in reversed(self._everyone()) if not each.is_gone}
        if name not in nodes:
            there = f"choose among {', '.join(reversed(nodes))}" if nodes else "none is training"
            raise ValueError(f"The run has no node {name}; {there}.")
        nodes[name].asked_to_leave = True
        return launch_of(nodes[name].id)

    def stop(self, without_saving: bool) -> list[str]:
        """Asks the members to save the same step and leave, and all other nodes to end. Gives each `launch`."""
        run, nodes = self._going_on(), [each for each in self._everyone() if not each.is_gone]
        if run is None and not self._waiting:
            raise ValueError("No run is going on, so there is nothing to stop.")
        if run and not without_saving and any(each.figures.get("saves_at_stop") is False for each in nodes):
            raise ValueError(
                "This run's script has a loop of its own, which cannot be made to save. Take its model with "
                "`hf-detonation fetch`, or wait for its next save. Then add --without_saving."
            )
        self._stopped, self._waiting = {launch_of(each.id) for each in nodes} | self._waiting.keys(), {}
        self._stopping = dict.fromkeys(self._stopped, self._clocks.now())
        if run:
            run.is_stopping = True
            self._say("The run is asked to stop.")
        return sorted(self._stopped)

    def is_stopping(self) -> bool:
        """Whether a node that was asked to stop still saves, or still gives its save to `fetch`."""
        return any(self._clocks.now() - heard < views.SILENT_SECONDS for heard in self._stopping.values())

    def loss_curve(self) -> list[tuple[int, float]]:
        return self._curve.points()

    def has_node(self, node: str) -> bool:
        return any(launch_of(each.id) == node and not each.is_gone for each in self._everyone())

    def launches(self, seconds: float) -> dict[str, str]:
        """By the id of its `launch`, the name of each node that was heard within those last seconds."""
        nodes = self._everyone() if self._going_on() else self._waiting.values()
        return {launch_of(each.id): each.name for each in nodes if each.ending is None and each.silence < seconds}

    def end(
        self,
        node: str,
        ending: str,
        name: str | None = None,
        processes: int = 1,
        sure: bool = False,
        serves: bool = False,
    ) -> dict[str, Any]:
        """From a `launch`, whose processes have all ended. One that failed gives its `name`, to stay in `status`.

        `sure` is whether its optimizer has finished. One that still `serves` a `fetch` calls again after a stop.
        """
        if not serves:
            self._stopping.pop(node, None)
        self._waiting.pop(node, None)
        if name is not None:
            self._failed[name] = Node(self._clocks, node, name, processes, ending=ending)
            self._failed = dict(list(self._failed.items())[-_MOST_FAILED:])
        if (own := self._run) is None:
            return {"step": 0, "stopped": node in self._stopped}
        own.late.pop(node, None)
        for each in own.end(node, ending, sure=sure):
            self._say(f"Node {each.name} {ending}.")
        return {"step": own.step, "finished": own.finished, "stopped": node in self._stopped}

    def status(self) -> dict[str, Any]:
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

    def _going_on(self) -> Run | None:
        return None if self._run is None or self._run.is_over else self._run

    def _everyone(self) -> list[Node]:
        return self._run.everyone() if self._run else []

    def _found(self, nodes: list[Node]) -> None:
        if self._run is not None and IDENTITY in self._run.facts:
            self._predecessor = self._run.facts[IDENTITY] | {"finished": self._run.finished}
        if self._how_it_ended() == "finished":
            self._failed.clear()
        # By name, so that a node has the same place whenever the run is started.
        founders = [each.describe() for each in sorted(nodes, key=lambda each: each.name)]
        self._run = Run(self._clocks, views.first_view(secrets.token_hex(8), founders), sure=True)
        self._arrivals, self._waiting, self._curve = [each.id for each in nodes], {}, LossCurve()
        self._say(f"The run starts with {', '.join(each.name for each in self._run.nodes.values())}.")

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


def _describe(node: Node, state: str, furthest: int = 0) -> dict[str, Any]:
    silence = node.silence if node.figures_heard is None else node.clocks.now() - node.figures_heard
    ending = "left" if node.ending == "finished" and node.step < furthest else node.ending
    state = ending or ("silent" if silence > views.SILENT_SECONDS else node.figures.get("state") or state)
    own = {"name": node.name, "processes": node.processes, "state": state, "heard_seconds_ago": silence}
    return node.figures | own | {"launch": launch_of(node.id), "paths": node.paths}
