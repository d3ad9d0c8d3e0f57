"""The processes that a launcher has started: connecting them, and grouping them into replicas."""

import os
import re
import socket
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ..config.validation import either
from . import agreement, pairwise
from .absence import Absence
from .channel import Channel
from .shard_link import ShardLink
from .topology import Topology
from .waiting import EVERYONE, OTHER_NODES, THIS_NODE, waiting_for

_Value = TypeVar("_Value")
# By the default group, with which they are destroyed.
_MADE: WeakKeyDictionary[Any, dict[Any, dist.ProcessGroup]] = WeakKeyDictionary()
_WATCHED: WeakKeyDictionary[Any, Absence] = WeakKeyDictionary()


class LaunchedRun:
    """The `Run` of processes that a launcher has started together, and that stay together to the end."""

    is_arriving = False
    checkpoint_identity = None

    @property
    def place(self) -> tuple[int, int]:
        return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def node_name(self, topology: Topology, replica: int) -> str:
        return f"{replica} (from rank {topology.replica_ranks[replica][0]})"

    def report_trouble(self, trouble: str | None) -> None:
        """A launcher shows only each process's own output."""

    def excuse(self, cause: str) -> None:
        """All processes stop together."""

    def step_hooks(self, shared_state: Any) -> None:
        return None

    def process_name(self, world: Channel) -> str:
        return f"rank {world.index}"

    def started_together(self, topology: Topology) -> Channel:
        return topology.world

    def expects_other_nodes(self, topology: Topology) -> bool:
        return topology.link.size > 1

    def connect_world(self, timeout_seconds: float, lane: str = "control") -> Channel:
        if not dist.is_initialized():
            check_launch()
            return Channel(None, EVERYONE)
        world = _connect([list(range(dist.get_world_size()))], EVERYONE, timeout_seconds, lane)
        forget_addresses(world)
        return world

    def choose_replica(self, world: Channel, shard_size: int | None) -> list[int]:
        """Neighbouring ranks form a replica; by default, those of a machine."""
        per_machine = processes_per_machine(world)
        shard_size = shard_size or per_machine
        agreement.agree(world, {"shard_size": shard_size})
        check_shard_size(shard_size, world.size, per_machine)
        first = world.index - world.index % shard_size
        return list(range(first, first + shard_size))

    def connect_replicas(
        self, world: Channel, own_replica: Sequence[int], timeout_seconds: float, lane: str
    ) -> Topology:
        named, hosts = zip(*world.gather_json([list(own_replica), socket.gethostname()]), strict=True)
        replicas = [list(ranks) for ranks in sorted({tuple(ranks) for ranks in named})]
        if len({len(ranks) for ranks in replicas}) > 1 or sum(map(len, replicas)) != world.size:
            raise ValueError(
                f"The model is sharded over the ranks {either(replicas)}, which are not equal, separate replicas. "
                "Shard it over the same number of processes on every node."
            )
        per_machine = processes_per_machine(world)
        check_shard_size(len(replicas[0]), world.size, per_machine)
        _warn_of_idle_nodes(max(world.size // per_machine, len(set(hosts))))
        if world.size > per_machine and dist.group.WORLD not in _WATCHED:
            machines = [range(first, first + per_machine) for first in range(0, world.size, per_machine)]
            _WATCHED[dist.group.WORLD] = Absence(machines, hosts[::per_machine])
        return _connect_topology(world, replicas, timeout_seconds, lane)

    def connect_lane(self, topology: Topology, timeout_seconds: float, lane: str) -> Topology:
        return _connect_topology(topology.world, topology.replica_ranks, timeout_seconds, lane)

    def as_founded(self, name: str, own: _Value) -> _Value:
        return own

    def note_saved(self, kind: str, folder: Path, step: int | None = None) -> None:
        """No `launch` is there to give it out."""

    def saving_model(self, folder: Path) -> AbstractContextManager[None]:
        return nullcontext()

    def note_loaded(self, identity: str | None) -> None:
        """No node will join that would have to know."""

    def start_training(self) -> None:
        """A launcher's world is fixed from the start."""


LAUNCHED_RUN = LaunchedRun()


def check_launch() -> None:
    """With no process group, refuse to go on if this process is one of several."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError(
            f"{os.environ['WORLD_SIZE']} processes were launched, but torch.distributed is not set up, so each would "
            "train an independent model. Use DetonationTrainer or Accelerator(fsdp_plugin=DetonationPlugin()), "
            "or call torch.distributed.init_process_group() first."
        )
    tasks = max(int(os.environ.get(name, "1")) for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    # Asked for several processes with a distributed_type of NO or MULTI_CPU, accelerate starts one per machine,
    # with the main machine's address and no rank.
    unranked = "ACCELERATE_DYNAMO_BACKEND" in os.environ and "MASTER_ADDR" in os.environ
    if "WORLD_SIZE" not in os.environ and (tasks > 1 or unranked):
        raise ValueError(
            "Several processes were asked for, but this one was given no rank, so it would train an independent "
            "model. Start the script with `accelerate launch` and `distributed_type: FSDP`, on CPU too."
        )


def connect_replica(topology: Topology, timeout_seconds: float, lane: str) -> Channel:
    """Give the same replica in the group of another lane. Every process must call this."""
    replica = _connect(topology.replica_ranks, THIS_NODE, timeout_seconds, lane)
    forget_addresses(topology.world)
    return replica


def _connect_topology(world: Channel, replicas: list[list[int]], timeout_seconds: float, lane: str) -> Topology:
    holders = [list(ranks) for ranks in zip(*replicas, strict=True)]
    replica = _connect(replicas, THIS_NODE, timeout_seconds, lane)
    group = _connect(holders, OTHER_NODES, timeout_seconds, lane).group
    forget_addresses(world)
    link = ShardLink(group, lambda: _connect_topology(world, replicas, timeout_seconds, "results").link)
    return Topology(world, replica, link, replicas)


def _warn_of_idle_nodes(machines: int) -> None:
    for name in ("SLURM_JOB_NUM_NODES", "SLURM_NNODES", "SLURM_STEP_NUM_NODES"):
        if (nodes := os.environ.get(name, "")).isdecimal() and int(nodes) > machines:
            warnings.warn(
                f"SLURM gave this job {nodes} nodes ({name}), but the launcher was told of {machines}, so the others "
                f"stay idle or train separate models. Start `accelerate launch --num_machines {nodes}` on every node, "
                "each with its own --machine_rank, as recipes/slurm.sh does.",
                stacklevel=1,  # one place, so that the plugin's and the optimizer's warning show as one
            )
            return


def forget_addresses(world: Channel) -> None:
    """torchrun keeps its store over a restart, where new processes would read the dead ones' addresses, and fail.

    Every process must call this, once groups are connected.
    """
    if world.anywhere(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"):
        if world.index == 0:
            store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
            for key in store.list_keys():
                if re.search("(^|/)(cpu|cuda)//", key):
                    store.delete_key(key)
        world.barrier()  # or that might delete the next group's


def own_group(groups: list[list[int]], timeout_seconds: float, backend: str, lane: str) -> dist.ProcessGroup:
    """Make the `groups`, and give the one that this process is in. Every process must call this.

    A group costs a socket per peer and a thread that polls them, until the process ends; so each is made once.
    """
    made, key = _MADE.setdefault(dist.group.WORLD, {}), (str(groups), backend, lane)
    if key not in made:
        make = partial(dist.new_subgroups_by_enumeration, groups, timedelta(seconds=timeout_seconds), backend)
        made[key], _ = _within(2 * timeout_seconds, make) if backend == "gloo" else make()
    pairwise.set_timeout(made[key], timeout_seconds)
    return made[key]


def _within(seconds: float, connect: Callable[[], Any]) -> Any:
    """torch's store ignores its timeout once the link to its machine is cut, and waits until TCP gives up."""
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(connect())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="hf_detonation connecting", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise dist.DistStoreError(f"The processes have not connected within {seconds:.0f} s.")
    return outcome.result()


def _connect(groups: list[list[int]], peers: str, timeout_seconds: float, lane: str) -> Channel:
    if len(groups[0]) == 1:
        return Channel(None, peers)
    with waiting_for(peers):
        return Channel(own_group(groups, timeout_seconds, "gloo", lane), peers)


def processes_per_machine(world: Channel) -> int:
    """Count the processes of a machine, which must be the same on all. Every process must call this."""
    own = [int(os.environ.get("LOCAL_WORLD_SIZE", "1")), int(os.environ.get("LOCAL_RANK", world.index))]
    sizes, local_ranks = zip(*world.gather_numbers(own), strict=True)
    if len(set(sizes)) > 1:
        raise ValueError(
            f"The machines run {either(sorted(set(sizes)))} processes; start the same number on every machine, or "
            "start an open run with `hf-detonation launch --join`."
        )
    # A size of 1 may only mean that the launcher gave none.
    return min(sizes[0] if sizes[0] > 1 else max(local_ranks) + 1, world.size)


def check_shard_size(shard_size: int, processes: int, per_machine: int) -> None:
    choices = either(size for size in range(1, per_machine + 1) if per_machine % size == 0 and processes % size == 0)
    if processes % shard_size:
        raise ValueError(f"shard_size={shard_size} does not divide the {processes} processes; choose {choices}.")
    if per_machine % shard_size:
        raise ValueError(
            f"shard_size={shard_size} does not divide the {per_machine} processes of a machine, so a replica would "
            f"span machines and FSDP would send whole weights between them; choose {choices}."
        )
