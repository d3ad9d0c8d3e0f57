"""What the members do between two steps for the nodes that follow them: take a snapshot, or admit them."""

import secrets
from functools import reduce
from pathlib import Path
from typing import Any

from ...distributed import json_values
from ...distributed.channel import Channel
from ...optimizer.calls import Call, rates_of
from ...optimizer.exchange import drift
from ...optimizer.state import shared_state
from ...optimizer.terms import Terms
from ..gateway.channels import Link
from ..handover import HANDOVER
from ..open_run import OpenRun
from ..protocol.history import LEAST_BYTES
from ..protocol.roster import Member
from .catching_up import Stepper, describe, from_gateway
from .script_state import ScriptState
from .turnover_log import TurnoverLog

# Where a snapshot is no larger than the exchanges of so many steps, the members wait for it: that is quicker.
_WAITED_FOR_STEPS = 8
# What a member remembers for a node that is away for a moment, unless one is copying a larger snapshot.
_MOST_HISTORY_BYTES = 1 << 32
Wishes = dict[str, dict[str, Any]]


class JoinServer:
    def __init__(self, optimizer: Stepper, run: OpenRun, link: Link, replica: Channel, log: TurnoverLog) -> None:
        self._optimizer, self._run, self._link, self._replica, self._log = optimizer, run, link, replica, log
        self._guests: set[str] = set()
        """The nodes that follow this one from its snapshot."""

    def has_guests(self) -> bool:
        """The exchanges of a loaded state are in no history, so a snapshot waits until they are applied."""
        gateway, schedule = self._run.gateway, self._optimizer._schedule
        if gateway is None:
            return False
        self._guests = self._guests.intersection(gateway.peer_table.peers) - {m.id for m in self._run.roster.members}
        for exchange in schedule.exchanges:
            exchange.marks.is_followed = bool(self._guests)
        size = shared_state.nbytes(schedule.params) if not gateway.history.calls % 64 else None
        if size is not None:
            most = size if gateway.source.is_copied else min(size, _MOST_HISTORY_BYTES)
            gateway.history.most_bytes = max(most, LEAST_BYTES)
        in_flight = len(schedule.progress.pending) + bool(schedule.delay)
        gateway.history.least_commits = in_flight * max(each.rounds for each in schedule.exchanges)
        return bool(gateway.source.wishes) and all(each.sending for each in schedule.progress.pending)

    def receive_guests(self, script: ScriptState) -> None:
        """A collective of all members."""
        gateway, roster = self._run.gateway, self._run.roster
        told = self._link.gather_json(gateway.source.take_wishes() if gateway and self.has_guests() else {})
        if not self._link.take_stock():
            return
        known = {each.id for each in roster.members}
        wishes = {node: wish for own in told for node, wish in own.items() if node not in known}
        copying = self._screen({n: wish for n, wish in wishes.items() if wish["want"] == "snapshot"}, script)
        terms = reduce(Terms.admitting, (wish["terms"] for wish in copying.values()), self._optimizer._terms)
        if terms != self._optimizer._terms:
            if gateway is not None:
                gateway.history.add_call([Call.NEW_TERMS, rates_of(self._optimizer.param_groups), terms])
            self._optimizer._perform(Call.NEW_TERMS, terms)
        size = shared_state.nbytes(self._optimizer._schedule.params)
        waited_for = size <= _WAITED_FOR_STEPS * self._bytes_per_step()
        if own := [node for node, wish in copying.items() if wish["source"] == roster.own.id]:
            self._offer(own, size, waited_for)
        how = f"the others waited while it copied a snapshot of {size / 1e6:,.1f} MB"
        entering = {node: wish for node, wish in wishes.items() if wish["want"] == "admission"}
        if entering := entering | {node: wish | {"how": how} for node, wish in copying.items() if waited_for}:
            self._admit(entering, script)

    def _screen(self, wishes: Wishes, script: ScriptState) -> Wishes:
        """Those that may have a snapshot."""
        refusal, gateway, fit = script.refusal(), self._run.gateway, {}
        if self._run.optimizers > 1:
            refusal = "the script has trained with several optimizers, and a node can only follow the first."
        for node, wish in wishes.items():
            ahead = wish["steps"] > self._optimizer._meter.steps
            if not (refusal or ahead):
                fit[node] = wish
            elif gateway is not None and wish["source"] == self._run.roster.own.id:
                gateway.source.tell([node], {"what": "refusal", "why": refusal} if refusal else {"what": "outranked"})
        return fit

    def _bytes_per_step(self) -> float:
        """What a follower must get."""
        schedule = self._optimizer._schedule
        return sum(each.history_bytes(self._link.size) for each in schedule.exchanges) / schedule.sync_every

    def _offer(self, nodes: list[str], size: int, waited_for: bool) -> None:
        gateway, schedule = self._run.gateway, self._optimizer._schedule

        def new_file() -> str:
            assert gateway is not None
            (path := gateway.folder / f"outgoing-{secrets.token_hex(4)}").touch()
            return str(path)

        path = Path(from_gateway(self._replica, new_file))
        written = shared_state.start_writing(path, schedule.params, self._replica)
        if gateway is None:
            return
        history, pending = gateway.history, schedule.progress.pending
        history.most_bytes = max(history.most_bytes, size)
        unapplied = sum(schedule.exchanges[each.fragment].rounds for each in pending)
        rate = 0 if waited_for else self._bytes_per_step() / self._log.step_seconds
        commits = self._link.exchanges.started - unapplied
        place = {"calls": history.calls, "commits": commits, "hash": history.hash_after(commits)}
        description = {"bytes": size, "bytes_per_second": rate, **place, "state": describe(self._optimizer)}
        self._guests.update(nodes)
        gateway.source.offer(nodes, path, written, description)

    def _admit(self, wishes: Wishes, script: ScriptState) -> None:
        gateway, roster, optimizer = self._run.gateway, self._run.roster, self._optimizer
        fingerprint = drift.fingerprint_of(optimizer._schedule.params, self._link, self._replica)
        values, cohort = json_values.pack_text(script.values()), roster.members[0].cohort
        new = [
            Member.of(wish["member"], seat, cohort if script.is_whole else node)
            for (node, wish), seat in zip(wishes.items(), roster.free_seats(), strict=False)
        ]
        members, seats = [*roster.members, *new], max(roster.seats, *(each.seat + 1 for each in new))
        if gateway is not None:
            welcome = {"calls": gateway.history.calls, "epoch": roster.epoch + 1, "members": members, "seats": seats}
            welcome |= {"fingerprint": fingerprint, "values": values, "rates": rates_of(optimizer.param_groups)}
            welcome["handover"] = dict(HANDOVER)
            with gateway.peer_table.lock:
                gateway.history.welcomes |= dict.fromkeys(wishes, welcome)
        self._log.note_arrivals({node: wish["how"] for node, wish in wishes.items()})
        if not roster.following:
            roster.renew(members, roster.own.id, roster.epoch + 1, seats)
