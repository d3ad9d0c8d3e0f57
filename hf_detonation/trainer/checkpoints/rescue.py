"""Under a launcher, a replica that has lost the others saves its last whole step by itself."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import Trainer

from ... import checkpoint
from ...checkpoint.random_state import get_random_state
from ...distributed import launcher
from ...distributed.topology import Topology
from ...distributed.waiting import is_silence
from ..batches.choice import AnyBatches
from ..callbacks import flexdemo_in
from .checkpointing import Checkpointing

# A process hears of the failure when its own peer ends, and that one's launcher may take 30 s to kill it.
_MEETING_SECONDS = 45.0


class _Mark(NamedTuple):
    """What a step changes before it reaches the optimizer, as it was before."""

    step: int
    optimizer_steps: int
    tokens: int
    values: dict[str, Any]


class Rescue:
    """Saves one replica alone after the link has failed. Every process must build this, once it has its batches."""

    def __init__(self, trainer: Trainer, topology: Topology, checkpointing: Checkpointing, batches: AnyBatches) -> None:
        self._trainer, self._checkpointing, self._batches = trainer, checkpointing, batches
        self._flexdemo: Any = flexdemo_in(trainer.optimizer)
        self._timeout_seconds, self._first_step = trainer._accelerator_setup.timeout_seconds, trainer.state.global_step
        replica = launcher.connect_replica(topology, self._timeout_seconds, "rescue")
        self._alone = Topology.alone(replica)
        self._began = topology.world.least(time.time_ns())
        self._mark: _Mark | None = None

    @staticmethod
    def applies(trainer: Trainer, topology: Topology) -> bool:
        """Tell whether a rescue is of use. It lacks the lost replica's momentum, so `full_determinism` rules it out."""
        return topology.link.size > 1 and not trainer.args.full_determinism

    def mark(self) -> None:
        """Remember what the next step will change, before its batches are fetched."""
        trainer, state = self._trainer, self._trainer.state
        values = {
            "data_order": vars(replace(self._batches.position)),
            "random": get_random_state(trainer.args.device),
            "integration": trainer._integration.state_dict(),
        }
        self._mark = _Mark(state.global_step, self._flexdemo.steps(), state.num_input_tokens_seen, values)

    def attempt(self) -> str:
        """Try to save, and give a sentence on what became of the work since the last checkpoint."""
        trainer, replica, step = self._trainer, self._alone.replica, self._trainer.state.global_step
        if self._mark is None or step in (self._first_step, self._checkpointing.saved_step):
            return ""
        failed = f"Step {step} could not be saved, since"
        if not replica.meet(min(_MEETING_SECONDS, self._timeout_seconds)):
            return f"{failed} another process of this replica has ended or hangs, and its shard is missing."
        controls, mark = self._flexdemo.controls, self._mark if self._mark.step == step else None
        torn = controls.is_torn() or (mark is not None and mark.optimizer_steps != self._flexdemo.steps())
        if replica.anywhere(torn) or replica.anywhere(replica.least(step) != step):
            return f"{failed} a part of the weights had taken the next update when the link failed."
        exchange_counts, dropped = controls.undo_failed_step(replica)
        folder, identity = self._checkpointing.folder, self._checkpointing.identity
        if replica.anywhere(replica.index == 0 and not checkpoint.claim(folder, identity, self._began)):
            return f"Another replica saves step {step} in {folder}."
        if mark is not None:
            trainer.state.num_input_tokens_seen = mark.tokens
            trainer._training_logs.forget_step()
        fellowship = f"{self._began} {step} {exchange_counts} {dropped}"
        self._checkpointing.save_alone(self._alone, self._batches, mark.values if mark else {}, fellowship)
        without = f", without the last {dropped} delayed exchange(s), which never arrived" * bool(dropped)
        return f"This replica has saved step {step} in {folder}{without}. A restart goes on from there."


@contextmanager
def rescuing(rescues: list[Rescue]) -> Iterator[None]:
    """If the link fails in the body, attempt the `Rescue` that the body has put in the list, and add the outcome."""
    try:
        yield
    except RuntimeError as error:
        if not (rescues and is_silence(error)):
            raise
        try:
            outcome = rescues[0].attempt()
        except (RuntimeError, OSError, ValueError) as second:
            outcome = f"The last step could not be saved: {second}"
        raise RuntimeError(f"{error}\n{outcome}".strip()) from error
