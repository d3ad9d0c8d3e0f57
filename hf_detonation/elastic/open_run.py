"""A process of an open run. Its node is a torch world of its own, and only the gateways join the nodes."""

import atexit
import json
import os
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist

from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from ..distributed import agreement, launcher
from ..distributed.channel import Channel
from ..distributed.topology import Topology
from ..distributed.waiting import THIS_NODE, NoAnswer, waiting_for
from .figures import FIGURES
from .gateway.channels import Link, World
from .gateway.lanes import EXCHANGES, STEPS, Connections, Lane
from .launching.launch_notes import LaunchNotes
from .launching.run_record import FINISHED_ELSEWHERE, finished_message
from .launching.seat import IDENTITY, Seat
from .launching.status_files import StatusFiles
from .protocol.roster import Departed, Member, Roster
from .transport.frames import break_off

if TYPE_CHECKING:
    from .gateway.gateway import Gateway

FIRST_STEP = "the step at which it began"
_FAREWELL_SECONDS = 10.0
_PAYLOADS = "payloads"
# In these a script may keep the others waiting for as long as it likes.
_UNPACED = ("accelerate", "roll call", "dispute")


def joins_as_new(what_is: str) -> str:
    return (
        f"{what_is} of another run, so this node joins as new, and deletes none of it. To go on from there instead, "
        "stop the run, move that checkpoint to a folder of its own, and have this node's script resume from that "
        "folder, before any other node starts."
    )


def current() -> "OpenRun | None":
    return _of(os.getpid()) if Seat.taken() else None


def joined() -> "OpenRun":
    """Give this process's run, in code that only an open run reaches."""
    return _of(os.getpid())


@cache
def _of(process_id: int) -> "OpenRun":
    """A forked child has none of its parent's threads."""
    seat = Seat.taken()
    assert seat is not None
    return OpenRun(seat)


class OpenRun:
    def __init__(self, seat: Seat) -> None:
        from .transport.calls import Address, Client  # these need the extra `open`

        self.seat, self.process = seat, int(os.environ.get("LOCAL_RANK", "0"))
        members = [Member.of(each, place) for place, each in enumerate(seat.nodes)]
        self.roster = Roster(members, members[seat.node], following=seat.late)
        self.node_size = self.roster.own.processes
        self.timeout_seconds = DEFAULT_TIMEOUT_SECONDS
        """For the collectives of other libraries."""
        self.facts: dict[str, Any] = {}
        """All that the nodes have compared."""
        self.gateway: Gateway | None = None
        """On the gateway, once it has connected."""
        self.identity: str | None = None
        """What the run's checkpoints know it by. Until training starts, that of a state which the script has loaded."""
        self.loaded_own_state = False
        """Whether the script has loaded a state of this very run, which may be further on than the members are."""
        self.optimizers = 0
        """How many have begun to train."""
        self.is_over = False
        """Whether the run has ended, while this node's own loop has not."""
        self.trained_before = ""
        """What the script's last call of `train` was, if there was one."""
        self._client, self._files = (
            Client(Address.parse(seat.coordinator)),
            StatusFiles(seat.folder) if seat.folder else None,
        )
        self.notes = LaunchNotes(self._files, self.process)
        self._lanes: dict[str, Lane] = {}
        self._connections: Connections | None = None
        self._closed = self._training = False
        FIGURES.wanted = True
        if self._files:
            self._files.end_with_launch()
            atexit.register(self.notes.last_error)

    @property
    def is_arriving(self) -> bool:
        """Whether this node came late, and has yet to be admitted."""
        return self.seat.late and not self.roster.epoch

    @property
    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of processes, as a script is to see them.

        Until it is admitted, a late node stands in a founder's place, so that its loaders and schedule are the run's.
        """
        if self.is_arriving or self.seat.is_trial:
            return min(self.seat.first_rank + self.process, self.seat.founding - 1), self.seat.founding
        cohort = self.roster.cohort
        sizes = [each.processes for each in cohort]
        return sum(sizes[: cohort.index(self.roster.own)]) + self.process, sum(sizes)

    def connect_world(self, timeout_seconds: float, lane: str = "control") -> Channel:
        return _Admitting(self._lane(f"{lane} world", timeout_seconds), self)

    def choose_replica(self, world: Channel, shard_size: int | None) -> list[int]:
        processes = self.node_size
        if shard_size not in (None, processes):
            warnings.warn(
                f"shard_size={shard_size} does not apply in an open run, where a node's {processes} process(es) "
                "always form one replica. For smaller replicas, launch several nodes on the machine.",
                stacklevel=2,
            )
        return list(range(processes))

    def connect_replicas(self, world: Channel, own_replica: list[int], timeout_seconds: float, lane: str) -> Topology:
        if len(own_replica) != self.node_size:
            raise ValueError(
                f"The model is not sharded over this node's {self.node_size} processes, which in an open run "
                "form one replica. Use DetonationPlugin, or launch a node with --num_processes 1 for each."
            )
        return self.connect_lane(Topology(world, world, world, []), timeout_seconds, lane)

    def connect_lane(self, topology: Topology, timeout_seconds: float, lane: str) -> Topology:
        replica = Channel(self._inside(timeout_seconds, lane), THIS_NODE)
        exchanges = self._lane(EXCHANGES, timeout_seconds) if lane == _PAYLOADS else None
        link = Link(self._lane(f"{lane} link", timeout_seconds), lane == _PAYLOADS, replica, exchanges)
        return Topology(topology.world, replica, link, [])

    def connect_steps(self, timeout_seconds: float) -> World:
        """All members' processes, for a round at each call of the optimizer."""
        return World(self._lane(STEPS, timeout_seconds), whole_run=True)

    def start_training(self) -> None:
        if self.seat.is_trial:
            if self.identity is None:  # a plain loop that has loaded no state, and would start over
                self.leave(finished_message("This command's run"), 0)
            self.start_again("This script has something to train.")
        if not self._training and IDENTITY not in self.facts:  # a plain loop
            loaded = self.identity
            self.identify(loaded or self.seat.run, setup=None)
            self.loaded_own_state = loaded == self.identity and not self.seat.fresh
            if loaded not in (None, self.identity):
                self.say(joins_as_new("The state that this script has loaded is"))
        if not self._training and not self.seat.late and self.process == 0:
            self._tell("start_training")
        if not self._training and self._files:
            self._files.put(self._files.trained)
            self._files.put(self._files.running(self.process), str(os.getpid()))
            if not self.seat.late:
                self._files.put(self._files.member)
        if self.gateway is not None:
            self.gateway.peer_table.detector.training = True
        self._training = self.roster.tolerant = True

    def identify(self, identity: str, setup: str | None, folder: str = "") -> None:
        """The founders give the run its identity, and a late node learns it."""
        own = {"identity": identity, "setup": setup, "folder": folder, "began": time.time_ns()}
        own = own if self.is_arriving else self.connect_world(self.timeout_seconds, "accelerate").gather_json(own)[0]
        self.identity = self.as_founded(IDENTITY, own)["identity"]

    def occupy(self, occupation: str | None) -> str | None:
        """Tell the others what the script does outside a step, for which they wait longer. Gives the one before."""
        if self.gateway is None:
            return None
        before, self.gateway.peer_table.occupation = self.gateway.peer_table.occupation, occupation
        return before

    @contextmanager
    def occupied(self, occupation: str) -> Iterator[None]:
        before = self.occupy(occupation)
        try:
            yield
        finally:
            self.occupy(before)

    def admit(self, facts: Mapping[str, Any]) -> None:
        """The founding nodes leave their facts with the coordinator, and a later node compares its own with those."""
        facts = {name: value for name, value in json.loads(json.dumps(facts)).items() if name not in self.facts}
        if not facts or self._training:
            return
        self.facts.update(facts)
        if not self.seat.late:
            if self.place[0] == 0:
                self._tell("record", facts=facts)
        elif found := self._tell("compare", facts=facts):  # a member compares them too
            from .joining.follower import difference

            self.notes.unfit(why := difference(found[0], found[1], facts[found[0]]))
            raise ValueError(why)

    def note_plan(self, facts: Mapping[str, Any]) -> None:
        """Facts that may change as the run goes on. A node that joins must have the present ones."""
        self.facts.update(json.loads(json.dumps(facts)))

    def as_founded(self, name: str, own: Any) -> Any:
        if not self.seat.late:
            self.admit({name: own})
        if not self.is_arriving:
            return own
        self.facts[name] = self._ask(name)["value"]
        return self.facts[name]

    def steps_so_far(self) -> int:
        """For a late node: the run has taken at least these."""
        answer = self._ask(FIRST_STEP)
        return max(answer["value"], answer["step"])

    def settle(self, everyone: Sequence[Mapping[str, Any]]) -> None:
        """Founding nodes differ. Those that are in the right end here, and their `launch` waits for others."""
        if self._training or not self._files:
            return
        sides: dict[str, list[str]] = {}
        for node, each in enumerate(self.seat.nodes):
            own = everyone[sum(self.seat.sizes[:node]) :][: each["processes"]]
            texts = {json.dumps(facts, sort_keys=True) for facts in own}
            sides.setdefault(texts.pop() if len(texts) == 1 else each["id"], []).append(each["id"])
        if len(sides) == 1:
            return
        kept = self._tell("call_off", sides=list(sides.values())) or []
        self.connect_world(_FAREWELL_SECONDS, "dispute").barrier()  # all have asked, before another run replaces this
        if self.seat.id in kept:
            self.start_again("Another node differed from this one, and was turned away.")

    def outrank(self, steps: int) -> NoReturn:
        if self.process == 0:
            self._tell("outrank", name=self.roster.own.name, step=steps)
        self.start_again(f"This node has a checkpoint of step {steps}, which the run has not reached.")

    def end_without_run(self, ending: str) -> NoReturn:
        if ending != "finished" or (self.seat.has_model and self.is_arriving):
            self.start_again(f"The run has {ending}, and all its members are gone.")
        self.fail(FINISHED_ELSEWHERE)

    def fail(self, why: str) -> NoReturn:
        """Every process of the node must call this. Starting it again would not help."""
        self.notes.unfit(why)
        self.leave(why, 1)

    def start_again(self, why: str) -> NoReturn:
        """Every process of the node must call this. Its `launch` then waits for a seat in another run."""
        if not self._files:
            raise RuntimeError(f"{why} Start this node again.")
        self.say(why)
        self.close("its script has failed")
        self._files.start_again()

    def leave(self, why: str, code: int) -> NoReturn:
        """Every process of the node must call this. Its `launch` exits with the `code`, which torchrun would decry."""
        self.say(why)
        if self._files and self.process == 0:
            self._files.put(self._files.left, str(code))
        if self.gateway is not None:
            self.gateway.folders.finish_serving()
        self.close("it has left")
        if self.process == 0 and not self.seat.is_trial:
            with suppress(OSError, ValueError):
                self._client.call("end", node=self.seat.id, ending="left")
        raise SystemExit(0 if self._files else code)

    def withdraw(self, why: str) -> None:
        """As `leave`, but the script goes on, with collectives that cover this node alone."""
        self.say(why)
        self._disconnect("it has left", _FAREWELL_SECONDS)
        self.is_over = True
        self.roster.step_aside()
        self.notes.unfinished()

    def _disconnect(self, cause: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for lane in self._lanes.values():
            lane.drain(deadline - time.monotonic())
        if self.gateway is not None:
            self.gateway.close(cause)

    def close(self, cause: str | None = None) -> None:
        if self._closed or self._connections is None:
            return
        from .transport.peer import FINISHED

        self._closed, error = True, getattr(sys, "last_value", None)  # which an uncaught error leaves
        ending = "its script has failed" if error else FINISHED if self.notes.is_finished else "its script has stopped"
        self._disconnect(cause or ending, 0.5 if error else _FAREWELL_SECONDS)
        if self._connections.inside is not None:
            # gloo drops what it has not sent yet as it closes a connection.
            with suppress(RuntimeError):
                Channel(self._connections.inside, THIS_NODE).meet(1.0 if error else _FAREWELL_SECONDS)
            break_off(self._connections.inside)
        for lane in self._lanes.values():
            lane.close()
        if self._files:
            self._files.running(self.process).unlink(missing_ok=True)
            if not self._training and self.process == 0 and _is_about_other_nodes(error):
                self._files.again.touch()

    def _superseded(self) -> None:
        """From another thread."""
        assert self.gateway is not None
        why = "Another run, with more steps behind it, has taken this one's place."
        if self._files and self._training and not self._closed:
            self.say(why)
            self._files.start_again()
        self.gateway.peer_table.step_out(error=NoAnswer(why))

    def say(self, text: str) -> None:
        if self.process == 0:
            print(f"hf_detonation: {text}", flush=True)

    def _ask(self, name: str) -> dict[str, Any]:
        deadline = time.monotonic() + self.timeout_seconds
        while "value" not in (answer := self._tell("fact", name=name) or {}):
            if "over" in answer:
                self.end_without_run(answer["over"])
            if time.monotonic() > deadline:
                raise ValueError(f"The run has not told {name}. Start this node with the same script as the others.")
            time.sleep(0.2)
        return answer

    def _tell(self, method: str, **arguments: Any) -> Any:
        """The run goes on without its coordinator."""
        with suppress(OSError, ValueError):
            return None if self.seat.is_trial else self._client.call(method, run=self.seat.run, **arguments)

    def _lane(self, name: str, timeout_seconds: float) -> Lane:
        self._connections = self._connections or self._connect(timeout_seconds)
        if name not in self._lanes:
            self._lanes[name] = Lane(name, self._connections, timeout_seconds, paced=not name.startswith(_UNPACED))
        self._lanes[name].timeout_seconds = timeout_seconds
        if self.gateway is not None and not name.startswith(_UNPACED):
            self.gateway.peer_table.timeout_seconds = timeout_seconds
        return self._lanes[name]

    def _inside(self, timeout_seconds: float, lane: str) -> Any:
        processes = self.node_size
        if processes == 1:
            return None
        if not dist.is_initialized():
            launcher.check_launch()
        with waiting_for(THIS_NODE):
            return launcher.own_group([list(range(processes))], timeout_seconds, "gloo", lane)

    def _connect(self, timeout_seconds: float) -> Connections:
        from .gateway.gateway import Gateway

        if self._files:
            self._files.connected.touch()
        inside = self._inside(timeout_seconds, "gateway")
        try:
            with agreement.together(Channel(inside, THIS_NODE)):
                if self.process == 0:
                    self.gateway = Gateway(self.seat, self.facts, timeout_seconds, self._superseded)
        except RuntimeError as error:
            if self._files and self.process == 0 and _is_about_other_nodes(error):
                self._files.again.touch()
            raise
        atexit.register(self.close)
        return Connections(self.roster, self.process, inside, self.gateway)


def _is_about_other_nodes(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, Departed | NoAnswer):
        error = error.__cause__
    return error is not None and THIS_NODE not in str(error) and "timeout" not in str(error)


class _Admitting(World):
    def __init__(self, lane: Lane, run: OpenRun) -> None:
        super().__init__(lane, whole_run=False)
        self._run = run

    def on_agreement(self, facts: Mapping[str, Any]) -> None:
        self._run.admit(facts)

    def on_dispute(self, everyone: Sequence[Mapping[str, Any]]) -> None:
        self._run.settle(everyone)
