"""Who is in a run, as its coordinator decides it. `docs/inside/protocol.md` gives the reasons for these rules."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

LEASE_SECONDS = 8.0
"""While a node that was put out may still be alive, the others commit for this long after they last called."""
_LEASE_MARGIN = 1.125  # for clocks that run at unequal rates
SILENT_SECONDS = 15.0
"""A node that has not called for so long counts as gone."""
# How long a change waits for a report: of a suspect whom the majority outlives, of any suspect or follower, and of all.
_FOR_OUTVOTED, _FOR_SUSPECT, _FOR_ANY = 0.3, 1.5, 10.0
# If no node at all calls for longer, the coordinator is paused or cut off, and the rest of that time is no one's fault.
_UNHEARD_SECONDS = 3.0
_MOST_DOUBTED, _MOST_REMEMBERED = 32, 100
_MANY = "many"
View = dict[str, Any]


class Clocks(NamedTuple):
    """Both count seconds."""

    now: Callable[[], float]
    """It never jumps."""
    wall: Callable[[], float]
    """It is roughly the same on all machines."""


@dataclass
class Node:
    """What the coordinator knows of one node."""

    clocks: Clocks
    id: str
    """That of its `launch`, and then after a dot the number of times that it has entered."""
    name: str
    processes: int
    start_nodes: int = 1
    min_nodes: int = 1
    is_fresh: bool = False
    """Whether it waits to start a run anew."""
    figures_heard: float | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    ending: str | None = None
    holds: bool = False
    """Whether it has the run's state, and takes part in the steps."""
    suspects: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For each, the cause and whether it is sick."""
    report: Mapping[str, Any] | None = None
    asked_to_leave: bool = False
    paths: Mapping[str, Any] = field(default_factory=dict)
    """What its `launch` has told of its paths to the others."""

    def __post_init__(self) -> None:
        self.hear()

    def hear(self) -> None:
        """Its `launch` or its gateway has called."""
        self._heard = self.clocks.now()

    @property
    def silence(self) -> float:
        return self.clocks.now() - self._heard

    @property
    def step(self) -> int:
        return self.figures.get("step") or 0

    @property
    def is_gone(self) -> bool:
        return self.ending is not None or self.silence > SILENT_SECONDS

    def describe(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("id", "name", "processes", "min_nodes")}


def launch_of(node: str) -> str:
    return node.partition(".")[0]


def first_view(run: str, founders: Sequence[Mapping[str, Any]]) -> View:
    """Each founder is given as `Node.describe` has it."""
    own = {"run": run, "founding": sum(each["processes"] for each in founders), "number": 0, "follows": None}
    members = {"members": list(founders), "holders": [each["id"] for each in founders]}
    return own | members | {"doubted": [], "reports": {}, "gone": {}}


class Run:
    """The coordinator's side of the protocol: it gathers the nodes' reports, and decides on the next view.

    `view` is what all its nodes know. A coordinator that has not made that itself is not `sure` of it at first.
    """

    def __init__(self, clocks: Clocks, view: View, sure: bool) -> None:
        self._clocks, self.id, self.sure = clocks, str(view["run"]), sure
        self.nodes: dict[str, Node] = {}
        self.late: dict[str, Node] = {}
        """By their `launch`, the nodes that have come since the start and are not in the view."""
        self.arrived: set[str] = set()
        """The founding nodes whose scripts are ready to connect."""
        self.excused: set[str] = set()
        """The founding nodes that are too small for the model."""
        self.facts: dict[str, Any] = {}
        self.events: dict[str, dict[str, Any]] = {}
        self.gone: dict[str, Sequence[Any]] = {}
        self.training, self.called_off = not sure, False
        self.is_stopping = False
        self.furthest = 0
        """The highest step that a member has told of, in the last of the script's `trainings`."""
        self.trainings = 0
        self._ended_at: dict[bool, int] = {}
        """The highest step at which a member's script has ended well, by whether its optimizer had finished."""
        self.changing_since: float | None = None
        self._entering: dict[str, Node] = {}
        self.doubted: set[str] = set()
        """The nodes that were put out, and may be alive without knowing that."""
        self._known_since = self._heard = self._clocks.now()
        self._adopt(view)

    def consider(self, view: View) -> None:
        """Takes a later view that a node has, unless nodes of that have been led into a rival one meanwhile."""
        is_rival = view["follows"] != self.view["number"] and any(each["id"] in self._led for each in view["members"])
        if not self.sure and view["number"] > self.view["number"] and not is_rival:
            self._adopt(view)

    @property
    def is_over(self) -> bool:
        return self.called_off or all(node.is_gone for node in self.nodes.values() if node.holds)

    @property
    def finished(self) -> bool:
        """A script that ends while others train on has not finished the run, however well it ends."""
        none_lost = all(node.ending == "finished" for node in self.nodes.values() if node.holds)
        return self.is_over and any(
            step >= self.furthest and (sure or none_lost) for sure, step in self._ended_at.items()
        )

    @property
    def step(self) -> int:
        return max((node.step for node in self.nodes.values() if node.holds), default=0)

    def everyone(self) -> list[Node]:
        self.late = {key: each for key, each in self.late.items() if not each.is_gone}
        return [*self.nodes.values(), *self.late.values()]

    def note_events(self, events: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Gives those that are new. Every member tells of each."""
        new = {key: dict(each) for each in events if (key := f"{each['id']} {each['event']}") not in self.events}
        self.events = dict(list((self.events | new).items())[-_MOST_REMEMBERED:])
        return list(new.values())

    def note_figures(self, node: Node, figures: Mapping[str, Any]) -> None:
        node.hear()
        node.figures, node.figures_heard = dict(figures), self._clocks.now()
        told = figures.get("training", 0), node.step
        self.trainings, self.furthest = max((self.trainings, self.furthest), told)

    def hear(self, node: Node, leased: bool, holds: bool, suspects: Mapping[str, Any], report: Any) -> None:
        """From a node that has this view."""
        before, self._heard = self._heard, self._clocks.now()
        if self.changing_since is not None:
            self.changing_since += max(0.0, self._heard - max(before + _UNHEARD_SECONDS, self.changing_since))
        self._in_view.setdefault(node.id, leased)
        node.holds |= holds  # a node that stops holding takes a new id, so a call that denies it is an old one
        node.report = node.report if report is None else report
        node.suspects = {**node.suspects, **{other: why for other, why in suspects.items() if other in self.nodes}}
        if node.suspects or report is not None:
            self._begin_change()

    def end(self, launch: str, ending: str, sure: bool = False) -> list[Node]:
        """Whatever this `launch` has entered as will not call again."""
        self.doubted = {each for each in self.doubted if launch_of(each) != launch}
        self._entering = {key: each for key, each in self._entering.items() if launch_of(key) != launch}
        ended = [each for each in self.nodes.values() if launch_of(each.id) == launch and each.ending is None]
        for node in ended:
            node.ending = ending
            if ending != "finished":  # a child of its processes may be keeping their connections open
                self._begin_change()
            elif node.holds:
                self._ended_at[sure] = max(self._ended_at.get(sure, 0), node.step)
        return ended

    def enter(self, node: Node) -> None:
        """A call under an id that has been in a view is an old one, and says nothing of that node's later ids."""
        if node.id not in self.nodes and node.id not in self.gone:
            self.end(launch_of(node.id), "came back")
            self._entering[node.id] = node
            self._begin_change()

    def answer(self, node: str, view: int) -> dict[str, Any]:
        """What a node that has the view of that number must hear.

        One that is out stays `doubted` until it comes back or ends, since this answer may not reach it. A node that
        is in a rival view is out too: it has settled its rounds by other reports.
        """
        if node not in self.nodes or view not in (self.view["number"], self.view["follows"]):
            return {"out": self.gone.get(node, ["the others have gone on without it", False])}
        self._led.add(node)
        return {
            "view": None if view == self.view["number"] else self.view,
            "changing": self.changing_since is not None,
            "doubted": sorted(self.doubted),
            "lease": self.grants_lease(node),
            "leave": self.nodes[node].asked_to_leave or self.is_stopping,
            "stop": self.is_stopping,
        }

    def grants_lease(self, node: str) -> bool:
        """A lease that has never lapsed shows that no other coordinator can have put this view aside."""
        return self._is_settled() or self._in_view.get(node, False)

    def decide(self) -> bool:
        """Whether there is a new view."""
        if self.changing_since is None or not self._is_settled():
            return False
        waited = min(self._clocks.now(), self._heard + _UNHEARD_SECONDS) - self.changing_since
        nodes = self.nodes.values()
        staying = {each.id: each for each in nodes if each.report is not None and each.ending is None}
        witnesses = [each for each in staying.values() if each.holds]
        outvoted = 2 * len(witnesses) >= sum(each.holds for each in nodes)
        for node in (each for each in nodes if each.id not in staying and each.ending is None):
            suspected = any(node.id in each.suspects for each in witnesses)
            least = _FOR_OUTVOTED if suspected and outvoted else _FOR_SUSPECT
            if waited < (least if suspected or not node.holds else _FOR_ANY):
                return False
        while odd := _most_at_odds(staying):
            if waited < _FOR_SUSPECT and odd.holds:  # the others' patience runs out a little later
                return False
            del staying[odd.id]
        if not any(each.holds for each in staying.values()):
            return False
        self._grant(staying)
        return True

    def _adopt(self, view: View) -> None:
        self.view, self.doubted, self.changing_since = view, set(view["doubted"]), None
        self.nodes = {each["id"]: self.nodes.get(each["id"]) or Node(self._clocks, **each) for each in view["members"]}
        self._in_view: dict[str, bool] = {}
        """The nodes that have called in this view, and whether they could still commit then."""
        self._led: set[str] = set()
        """The nodes that have this view, or have been sent it."""
        for node in self.nodes.values():
            node.holds, node.report, node.suspects = node.id in view["holders"], None, {}
        self.gone = dict(list((self.gone | view["gone"]).items())[-_MOST_REMEMBERED:])
        self._entering = {key: each for key, each in self._entering.items() if key not in self.nodes | self.gone}

    def _begin_change(self) -> None:
        if self.changing_since is None:
            self.changing_since = self._clocks.now()

    def _is_settled(self) -> bool:
        """Whether no node can be committing in a view that follows this one, unknown to this coordinator."""
        has_outwaited = self._clocks.now() - self._known_since > LEASE_SECONDS * _LEASE_MARGIN
        self.sure |= self._in_view.keys() == self.nodes.keys() and (has_outwaited or all(self._in_view.values()))
        return self.sure or has_outwaited

    def _grant(self, staying: Mapping[str, Node]) -> None:
        leaving = [each for each in self.nodes.values() if each.id not in staying]
        doubted = self.doubted | {each.id for each in leaving if each.ending is None}
        self.nodes = {**staying, **self._entering}
        self.late = {key: each for key, each in self.late.items() if key not in map(launch_of, self.nodes)}
        changes = {
            # By the clock, so that of two coordinators' views the later wins.
            "number": max(self.view["number"] + 1, int(1000 * self._clocks.wall())),
            "follows": self.view["number"],
            "members": [each.describe() for each in self.nodes.values()],
            "holders": [each.id for each in staying.values() if each.holds],
            "reports": {each.id: each.report for each in staying.values()},
            "gone": {each.id: _cause(each, staying.values()) for each in leaving},
            "doubted": sorted(doubted) if len(doubted) <= _MOST_DOUBTED else [_MANY],
        }
        self.sure = True
        self._adopt(self.view | changes)


def _most_at_odds(nodes: Mapping[str, Node]) -> Node | None:
    """Of nodes that suspect each other, a follower; else the one in most quarrels, the most suspected, the youngest."""
    pairs = [(own, other) for own, node in nodes.items() for other in node.suspects if other in nodes]
    quarrels = Counter(each for pair in set(map(frozenset, pairs)) for each in pair)
    suspected, ages = Counter(other for _, other in pairs), list(nodes)

    def oddness(node: str) -> tuple[int, ...]:
        return not nodes[node].holds, quarrels[node], suspected[node], ages.index(node)

    return nodes[max(quarrels, key=oddness)] if quarrels else None


def _cause(node: Node, witnesses: Collection[Node]) -> Sequence[Any]:
    told = next((each.suspects[node.id] for each in witnesses if node.id in each.suspects), None)
    if told is None and node.ending is None and node.report is not None:
        return "it could not reach the others", False
    return told or (f"it {node.ending}" if node.ending else "it did not answer the coordinator", False)
