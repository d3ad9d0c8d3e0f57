"""Keeps a Trainer's best weights on every node, and loads them at the end."""

import os
import warnings
from pathlib import Path

from transformers import Trainer

from ... import checkpoint
from ..._upstream import trainer_internals
from ...checkpoint import Manifest
from ...checkpoint.failed_disks import report_disks
from ...distributed.topology import Topology
from ...elastic import open_run
from ...plugin import model_changes
from ..callbacks import shared_weights
from .checkpointing import STATE_FILE, models_of, run_of

_PREFIX = "_best-weights-"


class BestModel:
    """Every process must call its methods, but for those that `FolderCopies` calls on the gateway.

    Under `save_only_model` a checkpoint is a plain model, which only some nodes write and no sharded model can load.
    So each process also keeps its shard of the best weights, in a folder that goes when training ends.
    """

    def __init__(self, trainer: Trainer, topology: Topology, identity: str) -> None:
        self._trainer, self._topology, self._identity = trainer, topology, identity
        self.root, self._run = trainer_internals.output_dir(trainer), open_run.current()
        self._keeps_shards = trainer.args.save_only_model and trainer.args.load_best_model_at_end

    def keep(self) -> None:
        """At a save."""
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

    def share(self) -> None:
        """Between two steps of an open run. A node that lacks the best checkpoint copies it in the background."""
        best = self._trainer.state.best_model_checkpoint
        if best and self._run and self._run.gateway is not None:
            names = [self._shards_folder.name] * self._keeps_shards
            self._run.gateway.folders.keep(self, names + [Path(best).name] * (Path(best).parent == self.root))

    def finish_sharing(self) -> None:
        self.share()
        if self._run and self._run.gateway is not None:
            self._run.gateway.folders.fetch_missing()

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
        """When training has ended."""
        if self._keeps_shards:
            self._topology.world.barrier()  # all have loaded
            if checkpoint.owner_of(self._shards_folder) == self._identity:
                checkpoint.remove(self._shards_folder)

    def files_of(self, name: str) -> list[str]:
        """Of a checkpoint on a disk that several replicas share, the files of one."""
        folder = self.root / name
        if isinstance(saved := checkpoint.inspect(folder), Manifest) and self._is_own(saved):
            for replica, size in enumerate(saved.layout):
                shards = [file for shard in range(size) for file in saved.shard_files(replica, shard)]
                if all((folder / file).is_file() for file in (*shards, *saved.model_files)):
                    return [*shards, *saved.model_files, checkpoint.MANIFEST]
        elif checkpoint.owner_of(folder) == self._identity and (folder / STATE_FILE).is_file():
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        return []

    def place(self, copy: Path, name: str) -> None:
        if not self.files_of(name):  # on a shared disk, another node may have been quicker
            (copy / checkpoint.COPIED).touch()
            checkpoint.set_aside(self.root / name, self._identity)
            checkpoint.remove(self.root / name)
            os.rename(copy, self.root / name)

    @property
    def _shards_folder(self) -> Path:
        return self.root / f"{_PREFIX}{self._trainer.state.best_global_step}"

    def _is_own(self, saved: Manifest) -> bool:
        return saved.may_be_of(self._identity)
