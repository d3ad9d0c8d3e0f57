"""Shows Accelerate all processes of an open run, from the moment that a script first asks it."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from accelerate.utils import recursively_apply

from ..._upstream import accelerate_internals, accelerate_world
from ..._upstream.patching import changed
from ...config.settings import DEFAULT_TIMEOUT_SECONDS
from ...elastic import open_run
from ..dealing.followed import PASSES
from .loaders import OpenFollowed

_answered: list[str] = []
"""The node of each process whose values the latest gather has given."""


def show_whole_run(timeout_seconds: float | None = None) -> None:
    """Call this once Accelerate has its state. A config of TRL's counts the processes before any plugin exists."""
    run = open_run.joined()
    run.timeout_seconds = timeout_seconds or run.timeout_seconds

    def show() -> None:
        rank, processes = run.place
        accelerate_internals.set_processes(processes, rank, run.process)

    def note_gather(ranks: list[int]) -> None:
        """A script learns of a node's death from the gather, ahead of the roster."""
        nodes = run.roster.nodes_by_rank
        _answered[:] = (nodes[rank] for rank in ranks)
        if len(ranks) < len(nodes):
            accelerate_internals.set_processes(len(ranks), ranks.index(run.place[0]), run.process)

    show()
    run.roster.on_change = show
    accelerate_world.route_collectives(lambda: run.connect_world(run.timeout_seconds, "accelerate"), note_gather)
    if not dist.is_initialized():  # transformers calls it whenever there is more than one process
        timeout = timedelta(seconds=DEFAULT_TIMEOUT_SECONDS)
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if run.node_size == 1 else {}
        dist.init_process_group("gloo", timeout=timeout, **alone)  # type: ignore[arg-type]


def survivors_for_metrics(
    accelerator: Any, gather: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    """Wrap `gather_for_metrics`, which cuts off the rows that fill a last batch up as if no process had gone."""
    loader, run = accelerator.gradient_state.active_dataloader, open_run.joined()
    followed = loader is not None and PASSES.followed.get(getattr(loader, "detonation_prepared", loader))
    if not (isinstance(followed, OpenFollowed) and loader.end_of_dataloader and loader.remainder > 0):
        return gather(input_data, use_gather_object)
    remainder = loader.remainder
    with changed(loader, "remainder", 0):
        data = gather(input_data, use_gather_object)

    def real_rows(everyone: Any) -> Any:
        each, ranks = len(everyone) // len(_answered), followed.ranks
        if ranks == _answered or run.is_arriving:
            return everyone[:remainder]
        return everyone[
            : sum(min(max(remainder - rank * each, 0), each) for rank, n in enumerate(ranks) if n in _answered)
        ]

    try:
        recursively_apply(id, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    return real_rows(data) if use_gather_object else recursively_apply(real_rows, data)
