"""The facts that a run's first nodes leave with the coordinator, and that later nodes compare or take over."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from .exits import Exits
from .gateway.channels import World
from .gateway.lanes import Lane
from .node_lanes import FAREWELL_SECONDS, NodeLanes
from .own_node import OwnNode

FIRST_STEP = "the step at which it began"


class Founding:
    """Keeps the node's `facts` in line with those of the founders, until training starts."""

    def __init__(self, node: OwnNode, lanes: NodeLanes, exits: Exits) -> None:
        self._node, self._lanes, self._exits = node, lanes, exits

    def connect_world(self, timeout_seconds: float, lane: str) -> World:
        """Give a channel between all processes, on which whatever they agree on becomes a fact of the run."""
        return _Admitting(self._lanes.lane(f"{lane} world", timeout_seconds), self)

    def admit(self, facts: Mapping[str, Any]) -> None:
        """The founding nodes leave their facts with the coordinator, and a later node compares its own with those."""
        node = self._node
        facts = {name: value for name, value in json.loads(json.dumps(facts)).items() if name not in node.facts}
        if not facts or node.is_training:
            return
        node.facts.update(facts)
        if not node.seat.late:
            if node.place[0] == 0:
                node.tell("record", facts=facts)
        elif found := node.tell("compare", facts=facts):  # a member compares them too
            from .joining.follower import difference

            node.notes.unfit(why := difference(found[0], found[1], facts[found[0]]))
            raise ValueError(why)

    def as_founded(self, name: str, own: Any) -> Any:
        """A founder records its `own` value, and a node that is arriving gets the founders' in its place."""
        node = self._node
        if not node.seat.late:
            self.admit({name: own})
        if not node.is_arriving:
            return own
        node.facts[name] = self._ask(name)["value"]
        return node.facts[name]

    def steps_so_far(self) -> int:
        """Tell a late node how many steps the run has taken at least."""
        answer = self._ask(FIRST_STEP)
        return max(answer["value"], answer["step"])

    def settle(self, everyone: Sequence[Mapping[str, Any]]) -> None:
        """Settle a dispute among the founders. Those in the right end here, and their `launch` waits for others."""
        node = self._node
        if node.is_training or not node.files:
            return
        sides: dict[str, list[str]] = {}
        for place, each in enumerate(node.seat.nodes):
            own = everyone[sum(node.seat.sizes[:place]) :][: each["processes"]]
            texts = {json.dumps(facts, sort_keys=True) for facts in own}
            sides.setdefault(texts.pop() if len(texts) == 1 else each["id"], []).append(each["id"])
        if len(sides) == 1:
            return
        kept = node.tell("call_off", sides=list(sides.values())) or []
        self.connect_world(FAREWELL_SECONDS, "dispute").barrier()  # all have asked, before another run replaces this
        if node.seat.id in kept:
            self._exits.start_again("Another node differed from this one, and was turned away.")

    def _ask(self, name: str) -> dict[str, Any]:
        deadline = time.monotonic() + self._node.timeout_seconds
        while "value" not in (answer := self._node.tell("fact", name=name) or {}):
            if "over" in answer:
                self._exits.end_without_run(answer["over"])
            if time.monotonic() > deadline:
                raise ValueError(f"The run has not told {name}. Start this node with the same script as the others.")
            time.sleep(0.2)
        return answer


class _Admitting(World):
    def __init__(self, lane: Lane, founding: Founding) -> None:
        super().__init__(lane, whole_run=False)
        self._founding = founding

    def on_agreement(self, facts: Mapping[str, Any]) -> None:
        self._founding.admit(facts)

    def on_dispute(self, everyone: Sequence[Mapping[str, Any]]) -> None:
        self._founding.settle(everyone)
