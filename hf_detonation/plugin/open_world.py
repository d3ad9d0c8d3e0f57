"""Shows Accelerate all processes of an open run, from the moment that a script first asks it."""

import warnings
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from accelerate import PartialState
from torch.utils.data import IterableDataset

from .._upstream import accelerate_dealing, accelerate_internals, accelerate_world
from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from ..membership import open_run
from .data_position import DataPosition


def show_whole_run(timeout_seconds: float | None = None) -> None:
    """After Accelerate has set its state up. A config of TRL's counts the processes before any plugin exists."""
    if (run := open_run.current()) is None:
        return
    run.timeout_seconds = timeout_seconds or run.timeout_seconds

    def show() -> None:
        rank, processes = run.place
        accelerate_internals.set_processes(processes, rank, run.process)

    show()
    run.roster.on_change = show
    accelerate_world.route_collectives(lambda: run.connect_world(run.timeout_seconds, "accelerate"))
    if not dist.is_initialized():  # transformers calls it whenever there is more than one process
        timeout = timedelta(seconds=DEFAULT_TIMEOUT_SECONDS)
        backend = "nccl" if PartialState().device.type == "cuda" else "gloo"
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if run.node_size == 1 else {}
        dist.init_process_group(backend, timeout=timeout, **alone)  # type: ignore[arg-type]


def position_for_slot(loader: Any, position: DataPosition) -> DataPosition:
    """Deal a training loader to this process's slot. Gives its place there, when the members are at `position`."""
    run = open_run.current()
    assert run is not None
    slot, slots = run.slots[run.process], run.seat.founding
    accelerate_dealing.deal_slot(loader, slot, slots)
    if slot >= slots and isinstance(loader.dataset, IterableDataset):
        warnings.warn(
            f"The stream was divided among the {slots} process(es) that began the run, and all their places are taken. "
            "This process reads one of those parts again from its start, so it repeats rows. To avoid that, begin the "
            "run with a --start_nodes that counts all nodes.",
            stacklevel=1,
        )
        position.move_to(min(position.batches, 1))
    return position
