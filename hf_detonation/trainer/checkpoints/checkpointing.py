"""What a Trainer saves in a checkpoint, and which old ones it removes."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState
from transformers.trainer_callback import ExportableState

from ... import checkpoint
from ..._upstream import torch_internals, trainer_internals
from ...checkpoint.failed_disks import report_disks
from ...checkpoint.random_state import get_random_state, set_random_state
from ...distributed import agreement
from ...distributed.run import current_run
from ...distributed.topology import Topology
from ...fsdp.model_files import ModelFiles
from ...plugin import model_changes
from ...plugin.data_position import DataPosition
from ..argument_facts import describe_arguments, describe_as_text
from ..callbacks import flexdemo_in, shared_weights
from .restarts import Launch

PREFIX = "checkpoint-"
STATE_FILE = "trainer_state.json"


class Checkpointing:
    """Writes a Trainer's checkpoints, pushes them and rotates them. Every process must call its methods."""

    def __init__(self, trainer: Trainer, topology: Topology, launch: Launch) -> None:
        self._trainer, self._topology, self._launch = trainer, topology, launch
        self.identity, self.saved_step, self.resumed = "", -1, False
        # Now, as a resumed run does, since a callback may change them.
        self._arguments = describe_arguments(trainer)
        self.setup = self._arguments
        """The facts by which a later start tells whether it is the same run."""

    @property
    def folder(self) -> Path:
        """The folder of the present step's checkpoint."""
        return trainer_internals.output_dir(self._trainer) / f"{PREFIX}{self._trainer.state.global_step}"

    def save(self, position: DataPosition, rows_per_batch: float, is_last: bool = False) -> bool:
        """Save, and tell whether this node's disk has it. `is_last` is for a node that has left the others."""
        trainer = self._trainer
        trainer.store_flos()
        model_changes.take_in(models_of(trainer))
        failures = self._write_together(self._values(position, rows_per_batch))
        self.saved_step = trainer.state.global_step
        return self._after_saving(failures, is_last)

    def _write_together(self, values: dict[str, Any]) -> dict[int, str]:
        """Give the cause for each replica that could not write. Raise if the run must not go on like that."""
        failures = self._write(self._topology, values, self._launch.names)
        if failures and self._trainer.args.full_determinism:
            # Only the last checkpoint of all replicas gives the bits of an unbroken run, so that one must stay.
            raise checkpoint.Unwritten(self.folder, next(iter(failures.values())))
        return failures

    def save_model(self) -> None:
        """Save a plain model in place of a checkpoint, as `save_only_model` asks."""
        trainer, folder, failure = self._trainer, self.folder, None
        writes = trainer.args.should_save
        trainer.store_flos()
        with suppress(OSError):  # the save then fails too
            if writes:
                checkpoint.set_aside(folder, self.identity)
        self._topology.world.barrier()  # other nodes may write the same folder
        try:
            with agreement.together(self._topology.replica):
                if writes:
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / checkpoint.RUN_FILE).write_text(self.identity, encoding="utf-8")
            trainer.save_model(os.fspath(folder), _internal_call=True)
            if writes:
                self._note_callbacks()
                trainer.state.save_to_json(os.fspath(folder / STATE_FILE))
        except OSError as error:
            failure = str(error)
        told = self._topology.world.gather_json(failure)
        failures = {n: told[ranks[0]] for n, ranks in enumerate(self._topology.replica_ranks) if told[ranks[0]]}
        if writes and failure and not (folder / STATE_FILE).exists():
            checkpoint.remove(folder)
        self._after_saving(failures, is_last=False)

    def save_alone(self, alone: Topology, batches: Any, earlier: dict[str, Any], fellowship: str) -> None:
        """Save as if this replica were the whole run. `earlier` values replace the present ones."""
        values = self._values(batches.position, batches.rows_per_batch) | earlier
        self._write(alone, values, [*self._launch.names, f"{checkpoint.FELLOWS}{fellowship}"])

    def note_if_best(self) -> None:
        """Note the folder ahead of a save, if this step is the best. The best step may be one that is never saved."""
        state = self._trainer.state
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = os.fspath(self.folder)

    def rotate(self, limit: int | None, keep: str, spare_later: bool = False) -> None:
        state = self._trainer.state
        kept = {keep, Path(state.best_model_checkpoint or keep).name}
        spare_after = state.global_step if self.resumed or spare_later else None
        checkpoint.rotate(self._topology.world, self.folder.parent, PREFIX, self.identity, limit, kept, spare_after)

    def _after_saving(self, failures: dict[int, str], is_last: bool) -> bool:
        saved_here = report_disks(self._topology, self.folder, failures)
        state = self._trainer.state
        if saved_here and checkpoint.is_ours(self.folder):
            current_run().note_saved("checkpoint", self.folder, state.global_step)
        if state.best_model_checkpoint:
            current_run().note_saved("best", Path(state.best_model_checkpoint), state.best_global_step)
        if not is_last:
            self._trainer._hub_uploads.push(self.folder)
        # On a shared disk, the others may be saving a later step.
        self.rotate(self._trainer.args.save_total_limit if saved_here else None, self.folder.name, is_last)
        return saved_here

    def _write(self, topology: Topology, values: dict[str, Any], launches: list[str]) -> dict[int, str]:
        trainer, state = self._trainer, self._trainer.state
        with shared_weights(trainer.optimizer):
            model_files = ModelFiles(torch_internals.uncompiled(trainer.model), topology.replica)

        def write(folder: Path) -> None:
            model_files.write(folder)
            if (processor := trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(folder)
            state.save_to_json(os.fspath(folder / STATE_FILE))

        try:
            run = run_of(trainer, model_files.left_out)
            return checkpoint.save(topology, self.folder, run, values, write, self.identity, launches)
        finally:
            set_random_state(values["random"], trainer.args.device)

    def _note_callbacks(self) -> None:
        trainer = self._trainer
        exportable = [
            each for each in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(each, ExportableState)
        ]
        trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks

    def _values(self, position: DataPosition, rows_per_batch: float) -> dict[str, Any]:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        self._note_callbacks()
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
            "setup": self._arguments,
            "run": self.setup,
            model_changes.KEY: model_changes.describe(models_of(trainer)),
        }


def run_of(trainer: Trainer, left_out: Collection[int] = ()) -> checkpoint.Run:
    optimizer = flexdemo_in(trainer.optimizer)
    assert optimizer is not None
    return checkpoint.Run(models_of(trainer), [optimizer], left_out)


def models_of(trainer: Trainer) -> list[Any]:
    return [torch_internals.uncompiled(trainer.model), *trainer._integration.other_models()]
