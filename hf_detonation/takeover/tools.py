"""What ms-swift and axolotl need before they build their Trainer. `trainer/integrations/` has the rest."""

import os
from collections.abc import Callable
from typing import Any

from .._upstream.classes import wrap_function
from ..distributed.run import current_run
from .decision import DECISION


def install() -> None:
    wrap_function("axolotl.utils.config", "normalize_config", _load_on_the_host)
    if os.environ.get("HF_DETONATION_SEAT"):
        wrap_function("swift.utils.utils", "add_version_to_work_dir", _keep_output_dir)
        wrap_function("swift.trainers.arguments", "get_dist_setting", _with_all_processes)
        wrap_function("axolotl.utils.config", "normalize_config", _count_all_processes)


def _load_on_the_host(original: Callable[[Any], None], config: Any) -> None:
    """As for DDP, axolotl would put the whole model on each GPU, also where there is none."""
    original(config)
    config.device_map = None


def _keep_output_dir(original: Callable[[str], str], work_dir: str) -> str:
    """ms-swift would make a new folder at each start, so a run could not go on from its checkpoints."""
    DECISION.set_aside("add_version")
    return work_dir


def _with_all_processes(original: Callable[[], tuple[int, ...]]) -> tuple[int, ...]:
    """ms-swift works out its default accumulation from the third of these numbers."""
    rank, local_rank, _, local_size = original()
    return rank, local_rank, current_run().place[1], local_size


def _count_all_processes(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """axolotl works out the run's steps from `WORLD_SIZE`, which in an open run knows only the node."""
    own, os.environ["WORLD_SIZE"] = os.environ["WORLD_SIZE"], str(current_run().place[1])
    try:
        return original(*args, **kwargs)
    finally:
        os.environ["WORLD_SIZE"] = own
