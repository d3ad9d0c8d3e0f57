"""Brings a node that is no member to where the run is.

It starts from a member's snapshot, or from its own state if it was only put out for a moment. Then it replays the calls
that the members have made since, until they admit it.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ...distributed import json_values
from ...distributed.channel import Channel
from ...distributed.sigterm import EXIT_CODE
from ...optimizer.terms import Terms
from ..gateway.node_link import NodeLink
from ..handover import HANDOVER
from ..protocol.roster import Member
from . import snapshot_file
from .calls import Call
from .participant import Participant, from_gateway


class CatchingUp:
    """One attempt to become a member. Every process of the node must build this, and call `run`."""

    def __init__(self, own: Participant, link: NodeLink, replica: Channel) -> None:
        self._own, self._node, self._link, self._replica = own, own.node, link, replica
        self._has_own_steps = not own.node.is_arriving
        """Whether the state is still the one that this node had as a member, which its script can save."""

    @torch.no_grad()
    def run(self, is_leaving: Callable[[], bool]) -> None:
        """Return once this node is a member, or end its script if it cannot become one."""
        own = self._own
        self._node.roster.step_aside()
        while True:
            event = from_gateway(self._replica, self._next_event)
            if self._replica.anywhere(is_leaving()):
                self._save_own_steps()
                own.exits.leave("This node leaves before it has joined.", EXIT_CODE)
            if "error" in event:
                self._node.notes.unfit(event["error"])
                raise ValueError(event["error"])
            if "over" in event:
                if event["over"] != "finished":
                    self._save_own_steps()  # nobody else may have them
                own.exits.end_without_run(event["over"])
            if "outranked" in event:
                own.exits.outrank(own.state.steps)
            if "snapshot" in event:
                self._restore(Path(event["snapshot"]), event["state"], event["commits"])
            elif "call" in event:
                self._replay(*event["call"])
            elif "welcome" in event and self._enter(event["welcome"], event["id"]):
                return

    def _save_own_steps(self) -> None:
        gateway = self._node.gateway
        if self._has_own_steps and from_gateway(self._replica, lambda: gateway is not None and gateway.history.whole):
            self._own.script.save()

    def _next_event(self) -> dict[str, Any]:
        """Ask the gateway's follower what to do next."""
        from ..launching.applicant import RunOver
        from .follower import TurnedAway

        node, gateway = self._node, self._node.gateway
        assert gateway is not None
        steps = self._own.state.steps * (node.is_arriving and node.loaded_own_state and not gateway.history.calls)
        try:
            return gateway.follower.next_event({"facts": node.facts, "terms": self._own.terms, "steps": steps})
        except RunOver as error:
            return {"over": error.ending}
        except (TurnedAway, OSError) as error:
            return {"error": str(error)}

    def _restore(self, path: Path, snapshot: Mapping[str, Any], commits: int) -> None:
        """Load a snapshot that was taken after so many `commits`."""
        self._has_own_steps = False
        self._link.exchanges.started = commits
        self._own.state.restore(snapshot, lambda parts: snapshot_file.read(path, parts, self._replica))
        self._replica.barrier()
        if self._replica.index == 0:
            path.unlink()
        self._own.script.draw_near(json_values.unpack_text(snapshot["place"]))

    def _replay(self, kind: int, rates: list[float], terms: list[Any] | None) -> None:
        own, call, new_terms = self._own, Call(kind), Terms(*terms) if terms else None
        if call == Call.NEW_PLAN:
            return self._start_over("the run has changed what it trains")
        self._has_own_steps, own.rates = False, rates
        if self._node.gateway is not None:
            self._node.gateway.history.add_call([kind, rates, terms])
        if call == Call.STEP:
            own.script.pass_step()
        own.replay(call, new_terms)
        if own.state.has_lost_masks():
            self._start_over("the run has changed which weights get no gradient")
        return None

    def _enter(self, welcome: Mapping[str, Any], own_id: str) -> bool:
        """Become a member, if this node's state is the members'. Tells whether it is."""
        own, node = self._own, self._node
        if own.state.fingerprint() != welcome["fingerprint"]:
            self._start_over("its weights are not the run's")
            return False
        HANDOVER.update(welcome["handover"])
        own.script.adopt(json_values.unpack_text(welcome["values"]))
        own.rates = welcome["rates"]
        node.roster.renew([Member(*each) for each in welcome["members"]], own_id, welcome["epoch"], welcome["seats"])
        if node.gateway is not None:
            node.gateway.follower.arrive()
            node.gateway.reporter.activity = None
        return True

    def _start_over(self, trouble: str) -> None:
        """Have the follower ask for a new snapshot."""
        if self._node.gateway is not None:
            self._node.gateway.follower.start_over(trouble)
