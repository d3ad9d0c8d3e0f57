"""Accelerate's private names: its global state, and what an `Accelerator` has prepared."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import accelerate.accelerator
import accelerate.state
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch import nn

from .patching import changed


def existing_device() -> torch.device | None:
    """The device that Accelerate has chosen, if it has started."""
    return PartialState._shared_state.get("device")


def cpu_was_asked_for() -> bool:
    """By `use_cpu=True`, or by `PartialState(cpu=True)`."""
    return bool(PartialState._shared_state.get("_cpu"))


def note_cpu_not_asked_for() -> None:
    """After we have started Accelerate on the CPU, only because torch sees no GPU."""
    PartialState._shared_state["_cpu"] = False


def accelerator_state() -> dict[str, Any]:
    """What the last `Accelerator` was built with; empty if there is none."""
    return AcceleratorState._shared_state


def forget_accelerator() -> None:
    """A second `Accelerator` ignores its own arguments, plugins too, while the state of the first exists."""
    AcceleratorState._reset_state()


def enable_fsdp(device: torch.device, local_rank: int) -> None:
    """Accelerate drops an FSDP plugin in silence unless it believes that it runs on several GPUs."""
    PartialState._shared_state.update(distributed_type=DistributedType.MULTI_GPU, backend="gloo", device=device)
    set_processes(dist.get_world_size(), dist.get_rank(), local_rank)


def barrier() -> None:
    """Accelerate's own makes a tensor on the GPU with its local rank's number, which a machine may not have."""
    # An open run has put its own there. Ours would lend shards, which the caller has done.
    inspect.unwrap(accelerate.state.torch.distributed.barrier)()


def note_gloo() -> None:
    """Accelerate shapes its gathers to suit the default group's backend."""
    if PartialState._shared_state.get("backend"):
        PartialState._shared_state["backend"] = "gloo"


def set_processes(processes: int, rank: int, local_rank: int) -> None:
    """Accelerate would take a node of one process for a run of its own, and skip its barriers there."""
    state = PartialState._shared_state
    state.update(num_processes=processes, process_index=rank, local_process_index=local_rank)
    if processes > 1 and state["distributed_type"] == DistributedType.NO:
        on_cpu = state["device"].type == "cpu"
        state["distributed_type"] = DistributedType.MULTI_CPU if on_cpu else DistributedType.MULTI_GPU
    if accelerator_state():  # which holds a copy
        accelerator_state().update(num_processes=processes, process_index=rank)


@contextmanager
def counting_processes(processes: int) -> Iterator[None]:
    state = PartialState._shared_state
    before = state["num_processes"]
    state["num_processes"] = processes
    try:
        yield
    finally:
        set_processes(before, state["process_index"], state["local_process_index"])


@contextmanager
def showing_node_alone(processes: int, rank: int) -> Iterator[None]:
    before = [PartialState._shared_state[name] for name in ("num_processes", "process_index", "local_process_index")]
    set_processes(processes, rank, rank)
    try:
        yield
    finally:
        set_processes(*before)


class Prepared(NamedTuple):
    models: list[nn.Module]
    optimizers: list[Any]
    """Accelerate's wrappers, each with an `optimizer`."""
    schedulers: list[Any]
    loaders: list[Any]
    objects: list[Any]
    save_hooks: list[Callable[..., None]]
    load_hooks: list[Callable[..., None]]


def prepared(accelerator: Accelerator) -> Prepared:
    """All that was prepared with `accelerator`, or registered for its checkpoints."""
    return Prepared(
        accelerator._models,
        accelerator._optimizers,
        accelerator._schedulers,
        accelerator._dataloaders,
        accelerator._custom_objects,
        list(accelerator._save_model_state_pre_hook.values()),
        list(accelerator._load_model_state_pre_hook.values()),
    )


def mark_prepared(accelerator: Accelerator, model: nn.Module) -> None:
    """Otherwise Trainer prepares a model alone before it evaluates it, which Accelerate 1.15 refuses under FSDP2."""
    if not accelerator._models:
        accelerator._models.append(model)


def forget_optimizer(accelerator: Accelerator, wrapper: Any) -> None:
    """Otherwise fp16 gradients would be unscaled for it too, and so twice."""
    accelerator._optimizers[:] = [each for each in accelerator._optimizers if each is not wrapper]


def register_sharded(accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """The rest of `prepare`, which compiles the model if asked. Accelerate 1.15 refuses a model alone before that."""
    # It would shard a model that we have left plain, over all machines.
    with changed(accelerate.accelerator, "fsdp2_prepare_model", lambda accelerator, model: model):
        (model,) = accelerator._prepare_fsdp2(model)
    return model


def mark_wrapper(wrapper: Any) -> None:
    """As `prepare` does, so that a second call does not wrap it again."""
    wrapper._is_accelerate_prepared = True


def as_main_process() -> AbstractContextManager[None]:
    """`is_main_process` holds on every process, and nothing else changes."""
    return changed(Accelerator, "is_main_process", True)
