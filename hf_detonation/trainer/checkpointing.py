"""What a Trainer saves in a checkpoint, which old ones it removes, and loading the best one at the end."""

import os
import warnings
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState
from transformers.trainer_callback import ExportableState

from .. import checkpoint
from .._upstream import torch_internals, trainer_internals
from ..checkpoint.random_state import get_random_state, set_random_state
from ..distributed.topology import Topology
from ..fsdp.model_files import ModelFiles
from ..plugin.data_position import DataPosition
from .argument_facts import describe_arguments, describe_as_text
from .callbacks import flexdemo_in, shared_weights
from .restarts import Launch

PREFIX = "checkpoint-"
STATE_FILE = "trainer_state.json"


class Checkpointing:
    """Every process must call its methods."""

    def __init__(self, trainer: Trainer, topology: Topology, launch: Launch) -> None:
        self._trainer, self._topology, self._launch = trainer, topology, launch
        self.saved_step = -1
        self.resumed = False
        self._setup = describe_arguments(trainer)  # now, as a resumed run does, since a callback may change them

    @property
    def folder(self) -> Path:
        """Of the present step."""
        return trainer_internals.output_dir(self._trainer) / f"{PREFIX}{self._trainer.state.global_step}"

    def save(self, position: DataPosition, rows_per_batch: float) -> None:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        root, name = self.folder.parent, self.folder.name
        trainer.store_flos()
        self._write(self._topology, self._values(position, rows_per_batch), self._launch.names)
        self.saved_step = state.global_step
        trainer._hub_uploads.push(root / name)
        keep = {name, Path(state.best_model_checkpoint or name).name}
        spare_after = state.global_step if self.resumed else None
        checkpoint.rotate(self._topology.world, root, PREFIX, args.save_total_limit, keep, spare_after)

    def save_alone(self, alone: Topology, batches: Any, earlier: dict[str, Any], fellowship: str) -> None:
        """As if this replica were the whole run. `earlier` values replace the present ones."""
        values = self._values(batches.position, batches.rows_per_batch) | earlier
        self._write(alone, values, [*self._launch.names, f"{checkpoint.FELLOWS}{fellowship}"])

    def note_if_best(self) -> None:
        """Before a save: the best step may be one that is never saved."""
        state = self._trainer.state
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = os.fspath(self.folder)

    def load_best(self) -> None:
        run, path = run_of(self._trainer), Path(self._trainer.state.best_model_checkpoint)
        run.optimizers[0].finish()  # or it would move the best weights later
        problem = f"No node has {path}."
        try:
            choice = checkpoint.choose(self._topology, path, strict=False)
        except checkpoint.Damaged as error:
            choice, problem = None, str(error)
        if choice is None:
            warnings.warn(f"The model keeps its last weights, as the best cannot be loaded. {problem}", stacklevel=2)
        else:
            checkpoint.Checkpoint(self._topology, choice).restore_weights(run)

    def _write(self, topology: Topology, values: dict[str, Any], launches: list[str]) -> None:
        trainer, state = self._trainer, self._trainer.state
        with shared_weights(trainer.optimizer):
            model_files = ModelFiles(torch_internals.uncompiled(trainer.model), topology.replica)

        def write(folder: Path) -> None:
            model_files.write(folder)
            if (processor := trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(folder)
            state.save_to_json(os.fspath(folder / STATE_FILE))

        checkpoint.save(topology, self.folder, run_of(trainer, model_files.left_out), values, write, launches)
        set_random_state(values["random"], trainer.args.device)

    def _values(self, position: DataPosition, rows_per_batch: float) -> dict[str, Any]:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        exportable = [
            each for each in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(each, ExportableState)
        ]
        trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
        return {
            "trainer_state": asdict(trainer.state),
            "losses": list(trainer_internals.losses_of(trainer)),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": None if scaler is None else scaler.state_dict(),
            "random": get_random_state(trainer.args.device),
            "integration": trainer._integration.state_dict(),
            "data_order": vars(position),
            "rows_per_batch": rows_per_batch,
            "accumulation": trainer.args.gradient_accumulation_steps,
            "arguments": describe_as_text(trainer),
            "setup": self._setup,
        }


def run_of(trainer: Trainer, left_out: Collection[int] = ()) -> checkpoint.Run:
    optimizer = flexdemo_in(trainer.optimizer)
    assert optimizer is not None
    models = [torch_internals.uncompiled(trainer.model), *trainer._integration.other_models()]
    return checkpoint.Run(models, [optimizer], left_out)
