"""Joins the launched processes, on CPU or CUDA, in a way that Accelerate accepts for FSDP."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch.distributed.device_mesh import DeviceMesh

from .._upstream import accelerate_internals, default_group
from ..distributed import agreement
from ..distributed.channel import Channel
from ..distributed.gpu_driver import check_gpu_is_usable
from ..distributed.launcher import check_launch, forget_addresses, own_group
from ..distributed.run import current_run
from ..distributed.topology import Topology
from ..distributed.waiting import EVERYONE, waiting_for


def meet_on_cpu(timeout_seconds: float) -> None:
    """Join the processes ahead of `TrainingArguments`, which on CPU would wait for them whatever our timeout."""
    if _launched() and not dist.is_initialized():
        with waiting_for(EVERYONE):
            dist.init_process_group("gloo", timeout=timedelta(seconds=timeout_seconds))


def keep_world_on_gloo(timeout_seconds: float) -> None:
    """Move a default group that was made without us, or on one machine, to gloo. Every process must call this."""
    if dist.is_initialized() and not default_group.is_on_gloo():
        _check_inherited_group()
        with waiting_for(EVERYONE):
            everyone = [list(range(dist.get_world_size()))]
            default_group.move_to_gloo(lambda: own_group(everyone, timeout_seconds, "gloo", "default"))
        accelerate_internals.note_gloo()


def let_peers_connect(timeout_seconds: float) -> None:
    """Connect ahead of a refusal. A peer still connecting to a process that has left would never see the cause."""
    if dist.is_initialized():
        _check_inherited_group()
        keep_world_on_gloo(timeout_seconds)
        current_run().connect_world(timeout_seconds)


def _check_inherited_group() -> None:
    if _launched() and dist.is_initialized() and dist.get_world_size() != int(os.environ["WORLD_SIZE"]):
        raise ValueError(
            f"{os.environ['WORLD_SIZE']} processes were launched, but this one is in a group of "
            f"{dist.get_world_size()}. That happens when a notebook has trained in its own process before "
            "notebook_launcher; restart its kernel."
        )


def _launched() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def on_cpu() -> bool:
    """Tell whether a script that has not asked for the CPU ends up there. Raise if it would do so beside a GPU."""
    check_gpu_is_usable()
    return _without_cuda()


def _without_cuda() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.cuda.is_available()


def join_processes(timeout_seconds: float) -> torch.device:
    """Start `torch.distributed`, with one process too, and return this process's device."""
    timeout = timedelta(seconds=timeout_seconds)
    if not _launched() and not dist.is_initialized():
        check_launch()
    _check_inherited_group()
    with waiting_for(EVERYONE):
        if accelerate_internals.existing_device() is None:
            PartialState(cpu=_without_cuda(), timeout=timeout)
            accelerate_internals.note_cpu_not_asked_for()
        device = PartialState().device
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"hf_detonation runs on CPU and CUDA, not on {device.type}; pass use_cpu=True.")
        if not dist.is_initialized() and _launched():
            # Without use_cpu, Accelerate takes each launched CPU process for a run of its own.
            dist.init_process_group("gloo", timeout=timeout)
        elif not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    keep_world_on_gloo(timeout_seconds)
    # notebook_launcher forks, and OpenMP would wait for the notebook's threads, which a child does not have.
    if parse_flag_from_env("FORK_LAUNCHED"):
        torch.set_num_threads(1)
    local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
    if device.type == "cpu":
        device = torch.device("cpu")
    elif device.index is None:
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    accelerate_internals.enable_fsdp(device, local_rank)
    return device


def lay_out(
    world: Channel, shard_size: int | None, device: torch.device, timeout_seconds: float
) -> tuple[Topology, DeviceMesh]:
    """Group the processes into replicas. The mesh is this replica alone, so FSDP never touches the link."""
    members = current_run()
    own_replica = members.choose_replica(world, shard_size)
    agreement.agree(world, agreement.versions("transformers", "accelerate"))
    topology = members.connect_replicas(world, own_replica, timeout_seconds, "control")
    # The only group on NCCL. gloo as well on CUDA: gradients that are offloaded are clipped on the host.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with waiting_for(EVERYONE):
        group = own_group(topology.torch_replicas, timeout_seconds, backend, "FSDP")
        if device.type == "cuda":
            dist.all_reduce(torch.zeros(1, device=device), group=group)  # NCCL connects at its first use
    forget_addresses(world)
    return topology, DeviceMesh.from_group(group, device.type, mesh_dim_names=("shard",))
