"""Between two steps of an open run, its members let go of the nodes that leave, and take in those that come.

At each call of the optimizer every process says, in one round, what it is doing and what it needs. All members read
the same rounds at the same steps, so they change their rosters alike.
"""

import signal
import time
import warnings
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch

from ...distributed.sigterm import EXIT_CODE
from ...distributed.topology import Topology
from ...optimizer.announcement import say
from ...optimizer.calls import Call, rates_of, set_rates
from ...optimizer.gradient_checks import MAX_DROPPED_IN_A_ROW
from ...optimizer.schedules.local_steps import LocalSteps
from ..gateway.channels import Link, NodeTransfer
from ..handover import share_handover
from ..open_run import OpenRun
from ..protocol.roster import Member
from .catching_up import CatchingUp, Stepper, from_gateway
from .join_server import JoinServer
from .script_state import ScriptState
from .turnover_log import TurnoverLog

_PAUSE_SECONDS = 0.2


class _Word(NamedTuple):
    """A node's, in one round."""

    call: Call
    leaves: bool
    has_guests: bool
    wants_meeting: bool
    steps: int
    rows: int
    rates: list[float]


class Turnover:
    """Every process must build this, and make the same calls."""

    def __init__(self, optimizer: Stepper, run: OpenRun, topology: Topology, timeout: float) -> None:
        assert isinstance(topology.link, Link)
        self._optimizer: Stepper = weakref.proxy(optimizer)
        self._run, self._roster, self._topology, self._link = run, run.roster, topology, topology.link
        self._everyone = run.connect_steps(timeout)
        self._log = TurnoverLog(run, topology, optimizer._meter.steps, bool(optimizer._schedule.delay))
        self._met: list[Member] = []
        """The members when their scripts last met, unless one has asked for another meeting."""
        self._join_server = JoinServer(self._optimizer, run, self._link, topology.replica, self._log)
        self._rounds: deque[NodeTransfer] = deque()
        self._dropped_in_a_row, run.optimizers = 0, run.optimizers + 1
        self._warned = self._has_withdrawn = False
        share_handover(topology.link)

    @property
    def script(self) -> ScriptState:
        return self._optimizer._script

    def begin(self, call: Call) -> bool:
        """Ahead of a call of the script's. Tells whether that is to be carried out."""
        if self._has_withdrawn and call == Call.STEP:
            raise ValueError(
                "This node has called finish() while the others went on. Call it on every node, or on none."
            )
        if not self.script.is_whole:
            self._run.occupy(None)
        if not self.script.is_whole and call == Call.STEP and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self.script.sigterm.watch()
        if call == Call.STEP:
            self.script.begin_step()
        if self._roster.following and call == Call.STEP and not self._run.is_over:
            self.pass_boundary()
            return False  # the gradient is one of other weights
        while not self._run.is_over:
            self._speak(call)
            theirs = self._follow_eldest(call) if self._roster.is_mixed else call
            if theirs is None:
                return False
            self._record(theirs)
            if theirs == call:
                return True
            self._optimizer._perform(theirs)
            self.end(theirs)
        self._optimizer._meter.steps += call == Call.STEP  # or a loop that counts by them would never end
        return False

    def end(self, call: Call, dropped: bool = False) -> None:
        """After a call was carried out. `dropped` is whether this node's gradient was."""
        if call == Call.FINISH:
            return self._end_of_finish()
        self._log.end_step()
        self._run.notes.step()
        self._dropped_in_a_row = (self._dropped_in_a_row + 1) * dropped
        if self._dropped_in_a_row >= MAX_DROPPED_IN_A_ROW // 2 and self._link.size > 1:
            self._run.notes.unfit(f"Its gradient has not been finite for {self._dropped_in_a_row} steps in a row.")
            raise FloatingPointError(
                f"This node's gradient has not been finite for {self._dropped_in_a_row} steps in a row, so it leaves "
                "the run. Check its data and hardware; if the other nodes say the same, lower the learning rate."
            )
        return None if self.script.is_whole else self.pass_boundary()

    def withdraw(self) -> None:
        """This node's loop has ended, and the others' have not. Its script goes on by itself."""
        self._has_withdrawn = True
        self._optimizer._schedule.progress.abandon()
        self.script.sigterm.release()
        step = self._optimizer._meter.steps
        self._run.exits.withdraw(
            f"This node's loop has ended after step {step} while the others go on, so it has left."
        )

    @torch.no_grad()
    def pass_boundary(self) -> None:
        """Between two steps. A node that is no member returns from this as one, at a later step."""
        schedule = self._optimizer._schedule
        # The last round has come beside a blocking exchange. Otherwise it gets a step to travel behind.
        unread, paused = int(bool(schedule.delay) or isinstance(schedule, LocalSteps)), False
        while True:
            self._take_news(unread)
            if self._roster.following:
                self._rounds.clear()
                CatchingUp(self._optimizer, self._run, self._link, self._topology.replica).run(self._leaves)
                self._log.arrive(self._optimizer._meter.steps, self._unsent_steps())
            schedule.buffers.greet(self._topology, admissions=self._roster.epoch)
            untaken = self._log.note_roster(self._optimizer._meter.steps)
            if self._met != self._roster.members:
                self._met = list(self._roster.members)
                self.script.meet(self._everyone, self._optimizer._meter.steps, untaken)
            if len(self._roster.members) >= (least := self._roster.least_nodes):
                break
            if not paused:
                say(f"Training pauses until there are {least} nodes, as --min_nodes asks.", self._topology)
            time.sleep(_PAUSE_SECONDS)
            self._speak(Call.PAUSE)
            unread, paused = 0, True
        self._roster.paced = self._roster.own.cohort == self._roster.members[0].cohort
        self._log.begin_step()
        if not self.script.is_whole:  # nothing tells a plain loop's next step from its evaluations and saves
            self._run.occupy("its own loop")

    def _leaves(self) -> bool:
        gateway = self._run.gateway
        return self.script.sigterm.received or (gateway is not None and gateway.reporter.asked_to_leave)

    def _unsent_steps(self) -> int:
        schedule = self._optimizer._schedule
        return schedule.progress.unreported_steps if isinstance(schedule, LocalSteps) else 0

    def _speak(self, call: Call) -> None:
        rows, rates = self.script.rows, rates_of(self._optimizer.param_groups)
        steps = self._optimizer._meter.steps
        numbers = [call, self._leaves(), self._join_server.has_guests(), self.script.wants_meeting(steps + 1), steps]
        numbers += [-1 if rows is None else rows, *rates]
        self._rounds.append(self._everyone.start_gather(torch.tensor(numbers, dtype=torch.float64, device="cpu")))

    def _record(self, call: Call) -> None:
        if self._run.gateway is not None:
            self._run.gateway.history.add_call([call, rates_of(self._optimizer.param_groups), None])

    def _follow_eldest(self, call: Call) -> Call | None:
        """A plain loop that came late counts its steps from another start, so the eldest says what each call is."""
        from ..transport.peer import FINISHED  # this needs the extra `open`

        round, members = self._rounds[-1], self._roster.members
        if round.outcome().out:
            self._roster.step_aside()
            self.pass_boundary()
            return None if call == Call.STEP else self._again(call)
        elders = [each for each in members[: members.index(self._roster.own)] if each.cohort != self._roster.own.cohort]
        causes = [round.outcome().causes.get(each.id) for each in elders]
        if FINISHED in causes and all(causes):
            self._run.is_over = True
            self._roster.step_aside()
            self.script.sigterm.release()
            say(
                "The run has ended. This node's loop joined late, and its further steps change nothing.", self._topology
            )
            return None
        eldest, word = next(iter(_words(round).items()))
        if eldest.cohort == self._roster.own.cohort:
            return call
        if Call.NEW_PLAN in (call, word.call):
            raise ValueError("What is trained has changed, and a plain loop that joined late cannot follow that.")
        if word.call == call == Call.STEP and word.rates != rates_of(self._optimizer.param_groups) and not self._warned:
            self._warned = True
            warnings.warn(
                f"This node's learning rate is not the run's, so it takes that of node {eldest.name} while that lives. "
                "Set the rate with a scheduler, or from optimizer.steps().",
                stacklevel=1,
            )
        set_rates(self._optimizer.param_groups, word.rates)
        return word.call

    def _again(self, call: Call) -> Call | None:
        self._speak(call)
        return self._follow_eldest(call) if self._roster.is_mixed else call

    def _take_news(self, unread: int) -> None:
        words: dict[Member, _Word] = {}
        absent: set[str] = set()
        if self._rounds and list(self._rounds[-1].members) != self._roster.members:
            unread = 0  # a log or an evaluation has let a node go, and this round tells what that has cost
        while len(self._rounds) > unread and not self._roster.following:
            round = self._rounds.popleft()
            if round.outcome().out:
                return self._roster.step_aside()
            words, absent = _words(round), absent | round.outcome().causes.keys()
            rows = {each.id: word.rows for each, word in words.items() if word.call == Call.STEP}
            self._log.note_round(words[self._roster.own].steps + 1, rows, round.outcome().causes)
            self._met = [] if any(word.wants_meeting for word in words.values()) else self._met
            self._check_rates(words)
            if absent or any(word.leaves or word.has_guests for word in words.values()):
                unread = 0  # a node that joins knows of no earlier round
        if absent:
            self._roster.drop(absent)
        if leaving := [each for each in self._roster.members if each in words and words[each].leaves]:
            self._part_from(leaving)
        if any(word.has_guests for word in words.values()):
            self._join_server.receive_guests(self.script)
        return None

    def _check_rates(self, words: dict[Member, _Word]) -> None:
        (eldest, theirs), own = next(iter(words.items())), words[self._roster.own]
        if self.script.is_whole and self._run.seat.late and own.rates != theirs.rates:
            raise ValueError(
                f"This node's learning rates {own.rates} are not those of node {eldest.name}, {theirs.rates}. A node "
                "that joins takes over the state of the Trainer's scheduler; set the rate by nothing else."
            )

    def _part_from(self, leaving: list[Member]) -> None:
        if any(self._optimizer._schedule.progress.unsent):  # or their steps of this round would be lost
            self._record(Call.FINISH)
            self._optimizer._perform(Call.FINISH)
        if len(self._roster.members) - len(leaving) < self._roster.least_nodes:
            self.script.save()
        step = self._optimizer._meter.steps
        self._log.note_leaving([each.id for each in leaving])
        if self._roster.own in leaving:
            self._roster.step_aside()  # so that it saves by itself, and holds up nobody
            self.script.save()
            self._optimizer._schedule.progress.abandon()
            self._run.exits.leave(f"This node has handed over after step {step}, and leaves.", EXIT_CODE)
        self._roster.drop([each.id for each in leaving])

    def _end_of_finish(self) -> None:
        gateway, self._roster.paced = self._run.gateway, False
        self._run.notes.finish()
        if not self.script.is_whole:
            self.script.sigterm.release()
            if self.script.sigterm.received:
                signal.raise_signal(signal.SIGTERM)
        if not from_gateway(self._topology.replica, lambda: gateway is None or gateway.history.whole):
            raise RuntimeError(
                "This node was put out of the run in its last steps, and could not get them from another, so its "
                "weights are not the run's. Take the model from another node."
            )


def _words(round: NodeTransfer) -> dict[Member, _Word]:
    """Of the nodes that are there, the eldest first."""
    rows, senders, words = iter(round.real_rows().tolist()), round.outcome().senders, {}
    for member in (each for each in round.members if each.id in senders):
        own: list[Any] = [next(rows) for _ in range(member.processes)]
        call, _, has_guests, _, steps, taken, *rates = own[0]
        leaves, wants_meeting = (any(row[at] for row in own) for at in (1, 3))
        words[member] = _Word(Call(int(call)), leaves, bool(has_guests), wants_meeting, int(steps), int(taken), rates)
    return words
