"""A process of an open run. Its node is a torch world of its own, and only the gateways join the nodes."""

import atexit
import json
import os
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from ..distributed import agreement
from ..distributed.channel import Channel
from ..distributed.gateway import Connections, Lane, break_off
from ..distributed.gateway_channels import Link, World
from ..distributed.topology import Topology
from ..distributed.waiting import THIS_NODE, waiting_for
from . import launcher
from .figures import FIGURES
from .seat import Seat

_BEAT_SECONDS = 1.0
_FAREWELL_SECONDS = 10.0
# Payloads have connections of their own, so that a few numbers never queue behind them.
_SMALL, _PAYLOADS = "small", "payloads link"


def current() -> "OpenRun | None":
    return _of(os.getpid()) if Seat.taken() else None


@cache
def _of(process_id: int) -> "OpenRun":
    """A forked child has none of its parent's threads."""
    seat = Seat.taken()
    assert seat is not None
    return OpenRun(seat)


class OpenRun:
    def __init__(self, seat: Seat) -> None:
        from .calls import Address, Client  # these need the extra `open`

        self.seat, self.process = seat, int(os.environ.get("LOCAL_RANK", "0"))
        self.rank, self.size = sum(seat.sizes[: seat.node]) + self.process, sum(seat.sizes)
        self.node_size = seat.sizes[seat.node]
        self.timeout_seconds = DEFAULT_TIMEOUT_SECONDS
        """For the collectives of other libraries."""
        self._client = Client(Address.parse(seat.coordinator))
        self._lanes: dict[str, Lane] = {}
        self._connections: dict[str, Connections] = {}
        self._closed, self._training = threading.Event(), False
        self._compared: set[str] = set()
        FIGURES.wanted = True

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
        sizes = self.seat.sizes
        if len(own_replica) != self.node_size:
            raise ValueError(
                f"The model is not sharded over this node's {self.node_size} processes, which in an open run "
                "form one replica. Use DetonationPlugin, or launch a node with --num_processes 1 for each."
            )
        ranks = [list(range(sum(sizes[:node]), sum(sizes[: node + 1]))) for node in range(len(sizes))]
        return self.connect_lane(Topology(world, world, world, ranks), timeout_seconds, lane)

    def connect_lane(self, topology: Topology, timeout_seconds: float, lane: str) -> Topology:
        assert isinstance(topology.world, World)
        replica = Channel(self._inside(timeout_seconds, lane), THIS_NODE)
        link = Link(self._lane(f"{lane} link", timeout_seconds), topology.world, replica)
        return Topology(topology.world, replica, link, topology.replica_ranks)

    def start_training(self) -> None:
        if self.seat.late:
            raise ValueError(
                "This node fits the run, but the run began without it, and takes no further node. Start all nodes "
                "again, with a --start_nodes that counts this one; they go on from the last checkpoint if they resume."
            )
        if not self._training and self.rank == 0:
            self._tell("start_training")
        self._training = True

    def admit(self, facts: Mapping[str, Any]) -> None:
        """The founding nodes leave their facts with the coordinator, and a later node compares its own with those."""
        facts = {name: value for name, value in facts.items() if name not in self._compared}
        self._compared.update(facts)
        if not facts or self._training:
            return
        if not self.seat.late:
            if self.rank == 0:
                self._tell("record", facts=facts)
        elif difference := self._client.call("compare", run=self.seat.run, facts=facts):
            name, theirs = difference
            raise ValueError(
                f"This node is turned away, since it differs in {name}: the run has {theirs}, and this node has "
                f"{facts[name]}. Start every node with the same packages, script, settings, model and data."
            )

    def settle(self, everyone: Sequence[Mapping[str, Any]]) -> None:
        """Founding nodes differ. Those that are in the right end here, and their `launch` waits for others."""
        sides: dict[str, list[str]] = {}
        for node, each in enumerate(self.seat.nodes):
            own = everyone[sum(self.seat.sizes[:node]) :][: each["processes"]]
            texts = {json.dumps(facts, sort_keys=True) for facts in own}
            sides.setdefault(texts.pop() if len(texts) == 1 else each["id"], []).append(each["id"])
        if len(sides) == 1 or self._training or self.seat.retry_file is None:
            return
        kept = self._tell("call_off", sides=list(sides.values())) or []
        self.connect_world(_FAREWELL_SECONDS, "dispute").total(0)  # all have asked, before another run replaces this
        if self.seat.id in kept:
            Path(self.seat.retry_file).touch()
            self.close()
            sys.stdout.flush()
            os._exit(0)  # no `finally` of the script may take this for the end of its training

    def close(self) -> None:
        """gloo drops what it has not sent yet as it closes a connection, so the nodes first say farewell."""
        if self._closed.is_set() or not self._connections:
            return
        if self.process == 0:
            with suppress(OSError, ValueError):
                self._client.call("beat", node=self.seat.id, figures=FIGURES.latest)
        self._closed.set()
        if not hasattr(sys, "last_value"):  # which an uncaught error leaves
            lane = self._lane("farewell", _FAREWELL_SECONDS)
            Link(lane, World(lane), Channel(None, THIS_NODE)).start_gather(torch.zeros(1, device="cpu"))
            lane.drain(_FAREWELL_SECONDS)
        for ends in self._connections.values():
            for group in filter(None, (ends.inside, ends.outside)):
                break_off(group)
        for lane in self._lanes.values():
            lane.close()

    def _tell(self, method: str, **arguments: Any) -> Any:
        """The run goes on without its coordinator."""
        with suppress(OSError, ValueError):
            return self._client.call(method, run=self.seat.run, **arguments)

    def _lane(self, name: str, timeout_seconds: float) -> Lane:
        if not self._connections:
            self._connect(timeout_seconds)
        if name not in self._lanes:
            self._lanes[name] = Lane(name, self._connections.get(name, self._connections[_SMALL]), timeout_seconds)
        self._lanes[name].timeout_seconds = timeout_seconds
        return self._lanes[name]

    def _inside(self, timeout_seconds: float, lane: str) -> Any:
        processes = self.node_size
        if processes == 1:
            return None
        if not dist.is_initialized():
            launcher.check_launch()
        with waiting_for(THIS_NODE):
            return launcher.own_group([list(range(processes))], timeout_seconds, "gloo", lane)

    def _connect(self, timeout_seconds: float) -> None:
        from .keys import secret
        from .seal import MessageSeal

        seat, inside = self.seat, self._inside(timeout_seconds, "gateway")
        groups: dict[str, Any] = dict.fromkeys((_SMALL, _PAYLOADS))
        with agreement.together(Channel(inside, THIS_NODE)):
            if self.process == 0:
                threading.Thread(target=self._keep_reporting, name="hf_detonation status", daemon=True).start()
            if self.process == 0 and len(seat.nodes) > 1:
                from .node_group import connect_gateways

                groups = connect_gateways(self._client, seat, list(groups), timeout_seconds)
        seal = MessageSeal(secret(), seat.run)
        for name, group in groups.items():
            self._connections[name] = Connections(seat.names, seat.sizes, seat.node, self.process, inside, group, seal)
        atexit.register(self.close)

    def _keep_reporting(self) -> None:
        while not self._closed.is_set():
            with suppress(OSError, ValueError):
                self._client.call("beat", node=self.seat.id, figures=FIGURES.latest)
            self._closed.wait(_BEAT_SECONDS)


class _Admitting(World):
    def __init__(self, lane: Lane, run: OpenRun) -> None:
        super().__init__(lane)
        self._run = run

    def on_agreement(self, facts: Mapping[str, Any]) -> None:
        self._run.admit(facts)

    def on_dispute(self, everyone: Sequence[Mapping[str, Any]]) -> None:
        self._run.settle(everyone)
