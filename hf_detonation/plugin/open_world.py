"""Shows Accelerate all processes of an open run, from the moment that a script first asks it."""

from datetime import timedelta

import torch.distributed as dist

from .._upstream import accelerate_internals, accelerate_world
from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from ..membership import open_run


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
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if run.node_size == 1 else {}
        dist.init_process_group("gloo", timeout=timeout, **alone)  # type: ignore[arg-type]
