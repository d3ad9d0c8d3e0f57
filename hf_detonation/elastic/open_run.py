"""A process of an open run. Its node is a torch world of its own, and only the gateways join the nodes."""

import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from ..distributed.channel import Channel
from ..distributed.topology import Topology
from ..distributed.waiting import THIS_NODE
from ..optimizer.state.shared_state import SharedState
from .exits import Exits
from .fetching.offers import MODEL, Offer, model_files, write_offer
from .figures import FIGURES
from .founding import Founding
from .gateway.lanes import EXCHANGES
from .gateway.node_link import NodeLink, NodeTopology
from .joining.hooks import OpenRunHooks
from .launching.run_record import finished_message
from .launching.seat import IDENTITY, Seat
from .node_lanes import NodeLanes
from .own_node import OwnNode

_PAYLOADS = "payloads"


def joins_as_new(what_is: str) -> str:
    """Tell the user why a late node does not go on from a state of its own."""
    return (
        f"{what_is} of another run, so this node joins as new, and deletes none of it. To go on from there instead, "
        "stop the run, move that checkpoint to a folder of its own, and have this node's script resume from that "
        "folder, before any other node starts."
    )


def current() -> "OpenRun | None":
    """Give this process's open run, if it is in one."""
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


class OpenRun(OwnNode):
    """The `Run` of a node that a coordinator has seated. Other nodes may come and go while it trains."""

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.trained_before = ""
        """What the script's last call of `train` was, if there was one."""
        self._lanes = NodeLanes(self)
        self.exits = Exits(self, self._lanes)
        self.founding = Founding(self, self._lanes, self.exits)
        FIGURES.wanted = True

    @property
    def checkpoint_identity(self) -> str:
        return self.identity or self.seat.run

    def node_name(self, topology: Topology, replica: int) -> str:
        return self.roster.cohort[replica].name

    def report_trouble(self, trouble: str | None) -> None:
        if self.gateway is not None:
            self.gateway.reporter.trouble = trouble

    def excuse(self, cause: str) -> None:
        self.notes.unfit(cause)
        self.tell("excuse", node=self.seat.id)

    def step_hooks(self, shared_state: SharedState) -> OpenRunHooks:
        return OpenRunHooks(shared_state, self, self._lanes, self.exits)

    def process_name(self, world: Channel) -> str:
        return f"{self.roster.own.id} {self.process}"

    def started_together(self, topology: Topology) -> Channel:
        return topology.replica

    def expects_other_nodes(self, topology: Topology) -> bool:
        return True

    def connect_world(self, timeout_seconds: float, lane: str = "control") -> Channel:
        return self.founding.connect_world(timeout_seconds, lane)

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
        return self._connect_topology(world, timeout_seconds, lane)

    def connect_lane(self, topology: Topology, timeout_seconds: float, lane: str) -> Topology:
        return self._connect_topology(topology.world, timeout_seconds, lane)

    def _connect_topology(self, world: Channel, timeout_seconds: float, lane: str) -> Topology:
        replica = Channel(self._lanes.inside(timeout_seconds, lane), THIS_NODE)
        exchanges = self._lanes.lane(EXCHANGES, timeout_seconds) if lane == _PAYLOADS else None
        link = NodeLink(self._lanes.lane(f"{lane} link", timeout_seconds), lane == _PAYLOADS, replica, exchanges)
        return NodeTopology.of(world, link)

    def as_founded(self, name: str, own: Any) -> Any:
        return self.founding.as_founded(name, own)

    @contextmanager
    def saving_model(self, folder: Path) -> Iterator[None]:
        before = model_files(folder)
        yield
        if written := [name for name, own in model_files(folder).items() if before.get(name) != own]:
            self.note_saved(MODEL, folder, written=written)

    def note_saved(self, kind: str, folder: Path, step: int | None = None, written: Sequence[str] = ()) -> None:
        own = folder.absolute()
        if self.files and self.process == 0 and self.is_training and not own.is_relative_to(self.files.present_models):
            step = FIGURES.step if step is None else step
            write_offer(self.files, kind, Offer(self.checkpoint_identity, step, str(own), self.optimizers, written))

    def note_loaded(self, identity: str | None) -> None:
        if not self.optimizers:
            self.identity = identity

    def start_training(self) -> None:
        if self.seat.is_trial:
            if self.identity is None:  # a plain loop that has loaded no state, and would start over
                self.exits.leave(finished_message("This command's run"), 0)
            self.exits.start_again("This script has something to train.")
        if not self.is_training and IDENTITY not in self.facts:  # a plain loop
            loaded = self.identity
            self.identify(loaded or self.seat.run, setup=None)
            self.loaded_own_state = loaded == self.identity and not self.seat.fresh
            if loaded not in (None, self.identity):
                self.say(joins_as_new("The state that this script has loaded is"))
        if not self.is_training and not self.seat.late and self.process == 0:
            self.tell("start_training")
        if not self.is_training and self.files:
            self.files.put(self.files.trained)
            self.files.put(self.files.running(self.process), str(os.getpid()))
            if not self.seat.late:
                self.files.put(self.files.member)
        if self.gateway is not None:
            self.gateway.peer_table.detector.training = True
        self.is_training = self.roster.tolerant = True

    def identify(self, identity: str, setup: str | None, folder: str = "") -> None:
        """The founders give the run its identity, and a late node learns it."""
        own = {"identity": identity, "setup": setup, "folder": folder, "began": time.time_ns()}
        own = own if self.is_arriving else self.connect_world(self.timeout_seconds, "accelerate").gather_json(own)[0]
        self.identity = self.as_founded(IDENTITY, own)["identity"]

    def close(self) -> None:
        """Say farewell to the other nodes, as the process does at its exit."""
        self._lanes.close()
