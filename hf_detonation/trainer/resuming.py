"""Which checkpoint a Trainer resumes from, and what it takes from there."""

import logging
import math
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState
from transformers.trainer_utils import has_length

from .. import checkpoint
from .._upstream import trainer_internals
from ..distributed import agreement
from ..distributed.topology import Topology
from ..plugin.data_position import DataPosition
from .checkpointing import PREFIX, RESTORED_ARGUMENTS, STATE_FILE, facts_of_run, rows_per_batch, run_of
from .restarts import Launch


def choose_checkpoint(args: Any, topology: Topology, launch: Launch, asked: Any) -> checkpoint.Choice | None:
    """`asked` is `resume_from_checkpoint`. Every process must call this."""
    world, root = topology.world, Path(args.output_dir)
    asked = {"true": True, "false": False}.get(str(asked).lower(), asked) or False  # a flag is always text
    agreement.agree(world, {"resume_from_checkpoint": asked if isinstance(asked, bool) else "a folder"})
    restarted = {name for names in world.gather_json(launch.restarted) for name in names}
    if restarted and asked is not True:
        choice = checkpoint.choose(topology, root, lambda saved: not restarted.isdisjoint(saved.launches))
        if choice is not None:
            return choice
    if asked is False:
        if any(root.glob(f"{PREFIX}*")) and args.save_strategy != "no" and not restarted:
            warnings.warn(
                f"{root} holds checkpoints, and this run starts anew and may replace them. To go on from them, "
                "pass resume_from_checkpoint=True.",
                stacklevel=2,
            )
        return None
    path = root if asked is True else Path(asked).expanduser()
    if choice := checkpoint.choose(topology, path):
        return choice
    states = [path / STATE_FILE] * (asked is not True) + list(path.glob(f"{PREFIX}*/{STATE_FILE}"))
    if world.anywhere(any(state.exists() and not checkpoint.is_ours(state.parent) for state in states)):
        raise ValueError(
            f"What {path} holds was saved with save_only_model or by another Trainer, so it has no replica's "
            "momentum. Load its weights with from_pretrained, and start a new run."
        )
    if asked is not True:
        raise ValueError(f"No node has a finished checkpoint at {path}; check the path of resume_from_checkpoint.")
    warnings.warn(f"No node has a checkpoint in {path} yet, so the run starts at step 0.", stacklevel=2)
    return None


class Resumption:
    """Its methods stand in the order in which Trainer needs them. Every process must build this, and call them."""

    def __init__(self, trainer: Trainer, topology: Topology, choice: checkpoint.Choice) -> None:
        self._trainer, self._topology, self._folder = trainer, topology, choice.folder
        self._saved = checkpoint.Checkpoint(topology, choice)
        self._values = self._saved.values
        if "trainer_state" not in self._values:
            raise ValueError(f"{choice.folder} is from accelerator.save_state; use load_state for it.")
        self.position, self.random_state = DataPosition(**self._values["data_order"]), self._values["random"]

    @contextmanager
    def state_folder(self) -> Iterator[str]:
        """Trainer reads its state from a file, which a node with an empty disk does not have."""
        with tempfile.TemporaryDirectory() as folder:
            state = TrainerState(**self._values["trainer_state"] | {"best_model_checkpoint": None})
            state.save_to_json(f"{folder}/{STATE_FILE}")
            yield folder

    def plan(self, loader: Any, epochs: int, steps_per_epoch: int, max_steps: int) -> tuple[int, int]:
        """Fit `position` to this run's layout, and give the epochs and steps at which the run then ends."""
        args, values, position = self._trainer.args, self._values, self.position
        rows, accumulation = rows_per_batch(self._trainer, self._topology), args.gradient_accumulation_steps
        if (values["rows_per_batch"], values["accumulation"]) != (rows, accumulation):
            # Rounds down, so that no row is left out.
            position.move_to(position.batches * values["rows_per_batch"] // rows // accumulation * accumulation)
        if args.ignore_data_skip:
            position.move_to(0)
        if not has_length(loader):
            return epochs, max_steps
        # After a change of layout, the steps taken are not those that the position in the data would suggest.
        position.batches = min(position.batches, len(loader))
        suggested = position.epoch * steps_per_epoch + math.ceil(position.batches / accumulation)
        extra = values["trainer_state"]["global_step"] - suggested
        max_steps += extra if args.max_steps <= 0 and not args.ignore_data_skip else 0
        return math.ceil((max_steps - extra) / steps_per_epoch), max_steps

    def restore(self) -> None:
        """The weights, the optimizer, the scheduler and the scaler."""
        trainer, values = self._trainer, self._values
        self._saved.restore(run_of(trainer))
        trainer._integration.load_state_dict(values.get("integration", {}))
        trainer.lr_scheduler.load_state_dict(values["scheduler"])
        if trainer.accelerator.scaler is not None and values["scaler"]:
            trainer.accelerator.scaler.load_state_dict(values["scaler"])
        changes = [
            f"{name} was {was} and is {now}" + (", but the saved value holds" if name in RESTORED_ARGUMENTS else "")
            for name, now in facts_of_run(trainer).items()
            if (was := values["arguments"].get(name, now)) != now
        ]
        if changes:
            warnings.warn(f"This run differs from the one that it resumes: {'; '.join(changes)}.", stacklevel=2)

    def begin(self) -> None:
        """What Trainer resets just before the first step."""
        trainer, state = self._trainer, self._trainer.state
        trainer_internals.set_losses(trainer, trainer_internals.Losses(*self._values["losses"]))
        if best := self._values["trainer_state"]["best_model_checkpoint"]:  # the path was another disk's, or has moved
            beside = self._folder.resolve().parent / Path(best).name
            there = self._topology.world.anywhere(checkpoint.is_ours(beside))
            state.best_model_checkpoint = os.fspath(beside if there else Path(trainer.args.output_dir, beside.name))
        if trainer.args.local_process_index == 0:  # as a warning, since nothing less is shown by default
            place = f"step {state.global_step} of {state.max_steps}"
            logging.getLogger("hf_detonation").warning("Resuming from %s, at %s.", self._folder, place)
