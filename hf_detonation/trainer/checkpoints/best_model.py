"""Keeps a Trainer's best weights on every node, and loads them at the end."""

import warnings
from pathlib import Path

from transformers import Trainer

from ... import checkpoint
from ..._upstream import trainer_internals
from ...checkpoint import Manifest
from ...checkpoint.failed_disks import report_disks
from ...distributed.topology import Topology
from ...plugin import model_changes
from ..callbacks import shared_weights
from .checkpointing import Checkpointing, models_of, run_of

_PREFIX = "_best-weights-"


class BestModel:
    """Carries out `load_best_model_at_end`. Every process must call its methods.

    Under `save_only_model` a checkpoint is a plain model, which only some nodes write and no sharded model can load.
    So each process also keeps its shard of the best weights, in a folder that goes when training ends.
    """

    def __init__(self, trainer: Trainer, topology: Topology, checkpointing: Checkpointing) -> None:
        self._trainer, self._topology, self._checkpointing = trainer, topology, checkpointing
        self.root = trainer_internals.output_dir(trainer)
        self._keeps_shards = trainer.args.save_only_model and trainer.args.load_best_model_at_end

    def keep(self) -> None:
        """At a save, keep the shards if this step is the best."""
        trainer, state = self._trainer, self._trainer.state
        if not self._keeps_shards or state.best_global_step != state.global_step:
            return
        model_changes.take_in(models_of(trainer))
        whole, folder = run_of(trainer), self._shards_folder
        frozen = {id(each) for model in whole.models for each in model.parameters() if not each.requires_grad}
        frozen -= {id(each) for group in trainer.optimizer.param_groups for each in group["params"]}  # may train again
        try:
            with shared_weights(trainer.optimizer):
                run = checkpoint.Run(whole.models, [], frozen)
                failures = checkpoint.save(self._topology, folder, run, {}, lambda _: None, self._identity)
        except checkpoint.Unwritten as error:
            failures = dict.fromkeys(range(self._topology.link.size), error.cause)
        report_disks(self._topology, folder, failures)
        checkpoint.rotate(self._topology.world, self.root, _PREFIX, self._identity, 1, {folder.name})

    def load(self) -> None:
        self._topology.world.retry_on_departure(self._load)

    def _load(self) -> None:
        run = run_of(self._trainer)
        path = self._shards_folder if self._keeps_shards else Path(self._trainer.state.best_model_checkpoint)
        run.optimizers[0].finish()  # or it would move the best weights later
        problem = f"No node has {path}."
        try:
            choice = checkpoint.choose(self._topology, path, self._is_own, strict=False)
        except checkpoint.Damaged as error:
            choice, problem = None, str(error)
        if choice is None:
            warnings.warn(f"The model keeps its last weights, as the best cannot be loaded. {problem}", stacklevel=2)
        else:
            checkpoint.Checkpoint(self._topology, choice).restore_weights(run)

    def tidy(self) -> None:
        """Remove the kept shards, when training has ended."""
        if self._keeps_shards:
            self._topology.world.barrier()  # all have loaded
            if checkpoint.owner_of(self._shards_folder) == self._identity:
                checkpoint.remove(self._shards_folder)

    @property
    def _identity(self) -> str:
        return self._checkpointing.identity

    @property
    def _shards_folder(self) -> Path:
        return self.root / f"{_PREFIX}{self._trainer.state.best_global_step}"

    def _is_own(self, saved: Manifest) -> bool:
        return saved.may_be_of(self._identity)
