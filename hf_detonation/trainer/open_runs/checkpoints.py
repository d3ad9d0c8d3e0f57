"""What differs in an open run's checkpoints: no full disk ends the run, and the best one is copied to every node."""

from pathlib import Path
from typing import Any

from transformers import Trainer

from ... import checkpoint
from ...distributed.topology import Topology
from ...elastic.open_run import OpenRun
from ..argument_facts import describe_run
from ..checkpoints.best_model import BestModel
from ..checkpoints.checkpointing import STATE_FILE, Checkpointing
from ..checkpoints.restarts import Launch


class OpenCheckpointing(Checkpointing):
    """An open run resumes without being asked, so its checkpoints describe the model and the data too."""

    def __init__(self, trainer: Trainer, topology: Topology, launch: Launch) -> None:
        super().__init__(trainer, topology, launch)
        self.setup = describe_run(trainer, topology.replica)

    def _write_together(self, values: dict[str, Any]) -> dict[int, str]:
        try:
            return self._write(self._topology, values, self._launch.names)
        except checkpoint.Unwritten as error:
            return dict.fromkeys(range(self._topology.link.size), error.cause)  # a node with room may yet join


class SharedBestModel(BestModel):
    """A node that lacks the best checkpoint copies it in the background. The gateway calls `files_of` and `place`."""

    def __init__(self, trainer: Trainer, topology: Topology, checkpointing: Checkpointing, run: OpenRun) -> None:
        super().__init__(trainer, topology, checkpointing)
        self._run = run

    def share(self) -> None:
        """Name the best checkpoint between two steps, so that a node which lacks it starts to copy it."""
        best = self._trainer.state.best_model_checkpoint
        if best and self._run.gateway is not None:
            names = [self._shards_folder.name] * self._keeps_shards
            self._run.gateway.folders.keep(self, names + [Path(best).name] * (Path(best).parent == self.root))

    def finish_sharing(self) -> None:
        self.share()
        if self._run.gateway is not None:
            self._run.gateway.folders.fetch_missing()

    def files_of(self, name: str) -> list[str]:
        """List a checkpoint's files; on a disk that several replicas share, those of one."""
        folder = self.root / name
        if found := checkpoint.files_of_copy(folder, self._identity):
            return found
        is_plain = not checkpoint.is_ours(folder) and (folder / STATE_FILE).is_file()
        if is_plain and checkpoint.owner_of(folder) == self._identity:
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        return []

    def place(self, copy: Path, name: str) -> None:
        """Move a finished copy to where the checkpoint belongs."""
        if not self.files_of(name):  # on a shared disk, another node may have been quicker
            checkpoint.place_copy(copy, self.root / name, self._identity)
