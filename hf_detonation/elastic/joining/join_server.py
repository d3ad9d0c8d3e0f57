"""What the members do between two steps for the nodes that want to join: offer a snapshot, or admit them."""

import secrets
from functools import reduce
from pathlib import Path
from typing import Any

from ...distributed import json_values
from ...distributed.channel import Channel
from ..gateway.node_link import NodeLink
from ..handover import HANDOVER
from ..protocol.history import LEAST_BYTES
from ..protocol.roster import Member
from . import snapshot_file
from .calls import Call
from .participant import Participant, from_gateway
from .terms import admitting
from .turnover_log import TurnoverLog

# Where a snapshot is no larger than the exchanges of so many steps, the members wait for it: that is quicker.
_WAITED_FOR_STEPS = 8
# What a member remembers for a node that is away for a moment, unless one is copying a larger snapshot.
_MOST_HISTORY_BYTES = 1 << 32
Requests = dict[str, dict[str, Any]]
"""What each node that wants to join asks for, by its id."""


class JoinServer:
    """Every process of every member has one. A request comes to one member, and all of them answer it together."""

    def __init__(self, own: Participant, link: NodeLink, replica: Channel, log: TurnoverLog) -> None:
        self._own, self._node, self._link, self._replica, self._log = own, own.node, link, replica, log
        self._followers: set[str] = set()
        """The nodes that follow this one from its snapshot."""

    def has_requests(self) -> bool:
        """Tell whether a node has asked this one for something that it can have now. Only the gateway knows."""
        gateway, state = self._node.gateway, self._own.state
        if gateway is None:
            return False
        members = {each.id for each in self._node.roster.members}
        self._followers = self._followers.intersection(gateway.peer_table.peers) - members
        state.set_followed(bool(self._followers))
        if not gateway.history.calls % 64:  # a history that is larger than a snapshot is of no use
            size = snapshot_file.nbytes(state.parts())
            most = size if gateway.source.is_copied else min(size, _MOST_HISTORY_BYTES)
            gateway.history.most_bytes = max(most, LEAST_BYTES)
        gateway.history.least_commits = state.most_rounds_in_flight()
        return bool(gateway.source.wishes) and state.can_snapshot()

    def answer_requests(self) -> None:
        """Offer snapshots to the nodes that ask for one, and admit those that have caught up. A collective."""
        own, gateway, roster = self._own, self._node.gateway, self._node.roster
        told = self._link.gather_json(gateway.source.take_wishes() if gateway and self.has_requests() else {})
        if not self._link.take_stock():
            return
        known = {each.id for each in roster.members}
        requests = {node: request for theirs in told for node, request in theirs.items() if node not in known}
        copying = self._refuse_unfit({node: each for node, each in requests.items() if each["want"] == "snapshot"})
        terms = reduce(admitting, (each["terms"] for each in copying.values()), own.state.terms)
        if terms != own.state.terms:
            own.record(Call.NEW_TERMS, terms)
            own.replay(Call.NEW_TERMS, terms)
        size = snapshot_file.nbytes(own.state.parts())
        waited_for = size <= _WAITED_FOR_STEPS * own.state.replayed_bytes_per_step(self._link.size)
        if served_here := [node for node, each in copying.items() if each["source"] == roster.own.id]:
            self._offer_snapshot(served_here, size, waited_for)
        how = f"the others waited while it copied a snapshot of {size / 1e6:,.1f} MB"
        entering = {node: each for node, each in requests.items() if each["want"] == "admission"}
        if entering := entering | {node: each | {"how": how} for node, each in copying.items() if waited_for}:
            self._admit(entering)

    def _refuse_unfit(self, requests: Requests) -> Requests:
        """Give the requests for a snapshot that can be granted, and tell the other nodes why theirs cannot."""
        refusal, gateway, fit = self._own.script.refusal(), self._node.gateway, {}
        if self._node.optimizers > 1:
            refusal = "the script has trained with several optimizers, and a node can only follow the first."
        for node, request in requests.items():
            is_ahead = request["steps"] > self._own.state.steps
            if not (refusal or is_ahead):
                fit[node] = request
            elif gateway is not None and request["source"] == self._node.roster.own.id:
                gateway.source.tell([node], {"what": "refusal", "why": refusal} if refusal else {"what": "outranked"})
        return fit

    def _offer_snapshot(self, nodes: list[str], size: int, waited_for: bool) -> None:
        """Start to write a snapshot, and tell the nodes from where in the history it goes on."""
        gateway, state = self._node.gateway, self._own.state

        def new_file() -> str:
            assert gateway is not None
            (path := gateway.folder / f"outgoing-{secrets.token_hex(4)}").touch()
            return str(path)

        path = Path(from_gateway(self._replica, new_file))
        written = snapshot_file.start_writing(path, state.parts(), self._replica)
        if gateway is None:
            return
        history = gateway.history
        history.most_bytes = max(history.most_bytes, size)
        rate = 0 if waited_for else state.replayed_bytes_per_step(self._link.size) / self._log.step_seconds
        commits = self._link.exchanges.started - state.rounds_in_flight()
        place = {"calls": history.calls, "commits": commits, "hash": history.hash_after(commits)}
        snapshot = state.snapshot() | {"place": json_values.pack_text(self._own.script.place())}
        self._followers.update(nodes)
        gateway.source.offer(
            nodes, path, written, {"bytes": size, "bytes_per_second": rate, **place, "state": snapshot}
        )

    def _admit(self, requests: Requests) -> None:
        """Add the nodes to the roster, and leave them a welcome in the history, with all that they must take over."""
        own, gateway, roster = self._own, self._node.gateway, self._node.roster
        fingerprint = own.state.fingerprint()
        values, cohort = json_values.pack_text(own.script.values()), roster.members[0].cohort
        new = [
            Member.of(request["member"], seat, cohort if own.script.is_whole else node)
            for (node, request), seat in zip(requests.items(), roster.free_seats(), strict=False)
        ]
        members, seats = [*roster.members, *new], max(roster.seats, *(each.seat + 1 for each in new))
        if gateway is not None:
            welcome = {"calls": gateway.history.calls, "epoch": roster.epoch + 1, "members": members, "seats": seats}
            welcome |= {"fingerprint": fingerprint, "values": values, "rates": own.rates, "handover": dict(HANDOVER)}
            with gateway.peer_table.lock:
                gateway.history.welcomes |= dict.fromkeys(requests, welcome)
        self._log.note_arrivals({node: request["how"] for node, request in requests.items()})
        if not roster.following:
            roster.renew(members, roster.own.id, roster.epoch + 1, seats)
