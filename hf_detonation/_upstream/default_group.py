"""Keeps torch's default group on gloo, which takes a GPU's tensors through host memory.

Accelerate, Trainer, TRL and scripts all use that group. On NCCL it would connect the machines a second time, by rules
of its own: NCCL prefers InfiniBand, whether or not that leads anywhere, and then hangs.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

_HOST = torch.device("cpu")


def choose_backend(state: Any, cpu: bool = False, **options: Any) -> dict[str, Any]:
    """What to add to the arguments of a new `PartialState`. Later would be too late: NCCL may connect as it is built.

    A backend that the script names stays, and so does NCCL on one machine.
    """
    if options.get("backend") or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        return {}
    several_machines = int(os.environ.get("WORLD_SIZE", "1")) > int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if not (is_on_gloo() if dist.is_initialized() else several_machines):
        return {}
    backend, _ = state._prepare_backend(cpu)
    return {"backend": "gloo"} if "nccl" in (backend or "") else {}


def is_on_gloo() -> bool:
    world: Any = dist.group.WORLD
    return all(world._get_backend(device).name() == "gloo" for device in world._device_types)


def before_barrier(prepare: Callable[[], object]) -> None:
    """Call `prepare` ahead of each `torch.distributed.barrier()` of all processes."""
    original = dist.barrier

    @wraps(original)
    def barrier(group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if group is None or group is dist.group.WORLD:
            prepare()
        return original(group, *args, **kwargs)

    dist.barrier = barrier


def set_timeout(seconds: float) -> None:
    """Of gloo alone: the group still holds a backend that it has left, and not every backend has a timeout."""
    world: Any = dist.group.WORLD
    world._get_backend(world._device_types[0]).set_timeout(timedelta(seconds=seconds))


def move_to_gloo(connect: Callable[[], dist.ProcessGroup]) -> None:
    """In place, so that the script's own groups live on. `connect` makes a gloo group of all processes."""
    world: Any = dist.group.WORLD
    world.bound_device_id = None  # or new groups would be split off NCCL's, by all machines together
    has_gloo = _HOST in world._device_types and world._get_backend(_HOST).name() == "gloo"
    gloo = (world if has_gloo else connect())._get_backend(_HOST)
    for device in {_HOST, *world._device_types}:
        world._register_backend(device, dist.ProcessGroup.BackendType.GLOO, gloo)
    world._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
