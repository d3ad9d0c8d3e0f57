"""How a node's optimizer gets to where the run is: from a snapshot, or its own state, by replaying the calls since."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from ...distributed import json_values
from ...distributed.channel import Channel
from ...distributed.parameters import local
from ...distributed.sigterm import EXIT_CODE
from ...optimizer.calls import Call, set_rates
from ...optimizer.exchange import drift
from ...optimizer.exchange.node_exchange import NodeExchange
from ...optimizer.schedules.schedule import Schedule
from ...optimizer.state import shared_state
from ...optimizer.state.state_kinds import is_private
from ...optimizer.terms import Terms
from ..gateway.channels import Link
from ..handover import HANDOVER
from ..open_run import OpenRun
from ..protocol.roster import Member
from .script_state import ScriptState


class Stepper(Protocol):
    """The optimizer, as those who replay its calls need it."""

    param_groups: list[dict[str, Any]]
    _schedule: Any
    _terms: Any
    _own_terms: Any
    _errors: dict[str, torch.Tensor]
    _meter: Any
    _script: ScriptState

    def _perform(self, call: Call, terms: Terms | None = None) -> None: ...
    def _rebuild(self, terms: Terms) -> None: ...


def from_gateway(replica: Channel, work: Callable[[], Any]) -> Any:
    """The gateway's result, on every process of the node."""
    return replica.gather_json(work() if replica.index == 0 else None)[0]


def describe(optimizer: Stepper) -> dict[str, Any]:
    """What goes with a snapshot's tensors."""
    schedule: Schedule = optimizer._schedule
    return {
        "terms": optimizer._terms,
        "steps": optimizer._meter.steps,
        "place": json_values.pack_text(optimizer._script.place()),
        "progress": schedule.progress.state_dict(),
        "params": [[p.state["step"], "anchor" in p.state, shared_state.marking_kinds(p)] for p in schedule.params],
        "peaks": [[each.peak for each in own.screenings] for own in _exchanges(schedule)],
    }


class CatchingUp:
    """Every process of the node must build this, and call `run`."""

    def __init__(self, optimizer: Stepper, run: OpenRun, link: Link, replica: Channel) -> None:
        self._optimizer, self._run, self._link, self._replica = optimizer, run, link, replica
        self._script = optimizer._script
        self._untouched = not run.is_arriving

    @torch.no_grad()
    def run(self, is_leaving: Callable[[], bool]) -> None:
        """Returns once this node is a member."""
        self._run.roster.step_aside()
        while True:
            event = from_gateway(self._replica, self._next_event)
            if self._replica.anywhere(is_leaving()):
                if self._untouched and self._is_whole():
                    self._script.save()
                self._run.exits.leave("This node leaves before it has joined.", EXIT_CODE)
            if "error" in event:
                self._run.notes.unfit(event["error"])
                raise ValueError(event["error"])
            if "over" in event:
                if event["over"] != "finished" and self._untouched and self._is_whole():
                    self._script.save()  # nobody else may have these steps
                self._run.exits.end_without_run(event["over"])
            if "outranked" in event:
                self._run.exits.outrank(self._optimizer._meter.steps)
            if "snapshot" in event:
                self._load(Path(event["snapshot"]), event["state"], event["commits"])
                self._script.draw_near(json_values.unpack_text(event["state"]["place"]))
            elif "call" in event:
                self._replay(event["call"])
            elif "welcome" in event and self._enter(event["welcome"], event["id"]):
                return

    def _is_whole(self) -> bool:
        gateway = self._run.gateway
        return from_gateway(self._replica, lambda: gateway is not None and gateway.history.whole)

    def _next_event(self) -> dict[str, Any]:
        from ..launching.applicant import RunOver
        from .follower import TurnedAway  # these need the extra `open`

        run, gateway = self._run, self._run.gateway
        assert gateway is not None
        steps = self._optimizer._meter.steps * (run.is_arriving and run.loaded_own_state and not gateway.history.calls)
        try:
            return gateway.follower.next_event(
                {"facts": run.facts, "terms": self._optimizer._own_terms, "steps": steps}
            )
        except RunOver as error:
            return {"over": error.ending}
        except (TurnedAway, OSError) as error:
            return {"error": str(error)}

    def _load(self, path: Path, state: Mapping[str, Any], commits: int) -> None:
        optimizer, self._untouched = self._optimizer, False
        params, progress = optimizer._schedule.params, optimizer._schedule.progress
        for param, (step, has_anchor, kinds) in zip(params, state["params"], strict=True):
            param.state.clear()
            param.state |= {"step": 0} | {
                kind: param.new_state(kind) for kind in kinds + ["own_mask"] * ("mask" in kinds)
            }
            param.prepare_state()
            param.state["step"] = 0 if is_private("step", param.settings) else step
            if has_anchor:
                param.keep_anchor()
        optimizer._errors.clear()
        shared_state.read(path, params, self._replica)
        for param in (param for param in params if "anchor" in param.state):
            local(param.tensor).copy_(param.state["anchor"])
        progress.load_state_dict(state["progress"] | {"unreported_drops": 0, "present": [False] * len(params)})
        optimizer._meter.steps = state["steps"]
        optimizer._rebuild(Terms(*state["terms"]))
        for exchange, peaks in zip(_exchanges(optimizer._schedule), state["peaks"], strict=True):
            for screening, peak in zip(exchange.screenings, peaks, strict=True):
                screening.peak = peak
        optimizer._schedule.updater.note_change()
        self._link.exchanges.started = commits
        optimizer._schedule.await_pending()
        if self._replica.total(0) == self._replica.index:
            path.unlink()

    def _replay(self, call: list[Any]) -> None:
        kind, rates, terms = call
        if kind == Call.NEW_PLAN:
            return self._start_over("the run has changed what it trains")
        self._untouched = False
        set_rates(self._optimizer.param_groups, rates)
        if self._run.gateway is not None:
            self._run.gateway.history.add_call(call)
        if kind == Call.STEP:
            self._script.pass_step()
        exchanges = self._optimizer._schedule.exchanges
        self._optimizer._perform(Call(kind), terms and Terms(*terms))
        if any(each.marks.masks.is_lost for each in exchanges):
            self._start_over("the run has changed which weights get no gradient")
        return None

    def _enter(self, welcome: Mapping[str, Any], own: str) -> bool:
        run, schedule = self._run, self._optimizer._schedule
        if drift.fingerprint_of(schedule.params, self._link, self._replica) != welcome["fingerprint"]:
            self._start_over("its weights are not the run's")
            return False
        HANDOVER.update(welcome["handover"])
        self._script.adopt(json_values.unpack_text(welcome["values"]))
        set_rates(self._optimizer.param_groups, welcome["rates"])
        run.roster.renew([Member(*each) for each in welcome["members"]], own, welcome["epoch"], welcome["seats"])
        if run.gateway is not None:
            run.gateway.follower.arrive()
            run.gateway.reporter.activity = None
        return True

    def _start_over(self, trouble: str) -> None:
        if self._run.gateway is not None:
            self._run.gateway.follower.start_over(trouble)


def _exchanges(schedule: Schedule) -> list[NodeExchange]:
    return [each for each in schedule.exchanges if isinstance(each, NodeExchange)]
