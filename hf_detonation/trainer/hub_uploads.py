"""Pushes to the Hub amid training. An upload reads files of its own, which no later save rewrites or removes."""

import os
import shutil
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers.utils import PushInProgress

from ..distributed import agreement
from ..distributed.channel import Channel

# Of `output_dir`, as in Trainer's own uploads.
_LEFT_OUT = ("_*", "checkpoint-*", ".git")
_STAGING = "_upload-"


class HubUploads:
    def __init__(self, trainer: Any, world: Channel) -> None:
        self._trainer, self._world = trainer, world
        self._api = HfApi()  # it has one thread, so commits arrive in order

    def push(self, checkpoint: Path) -> None:
        """The model, and with some strategies the `checkpoint`. Every process must call this."""
        trainer, args = self._trainer, self._trainer.args
        if not args.push_to_hub or args.hub_strategy == "end":
            return
        # Only an open run's first main process has a repository.
        pushes = trainer.is_world_process_zero() and trainer.hub_model_id is not None
        earlier = getattr(trainer, "push_in_progress", None)
        idle = earlier is None or earlier.is_done()
        if not self._world.anywhere(pushes and (idle or args.hub_always_push)):
            return
        if pushes:
            trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
        trainer.save_model(_internal_call=True)
        self._world.total(0)  # other nodes may write the same folder
        with agreement.together(self._world):
            if pushes:
                for stale in Path(args.output_dir).glob(f"{_STAGING}*") if idle else ():  # of a run that was killed
                    shutil.rmtree(stale, ignore_errors=True)
                job = self._api.run_as_future(self._upload, *self._stage(checkpoint))
                trainer.push_in_progress = PushInProgress([job])  # the earlier jobs end before this one

    def _stage(self, checkpoint: Path) -> tuple[Path, list[dict[str, Any]]]:
        """A new folder, and the arguments of each upload from it."""
        args, state = self._trainer.args, self._trainer.state
        place = f"step {state.global_step}" if args.save_strategy == "steps" else f"epoch {int(state.epoch or 0)}"
        message = f"Training in progress, {place}"
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=args.output_dir))
        _hold(Path(args.output_dir), staging / "model", _LEFT_OUT)
        uploads = [{"folder_path": staging / "model", "commit_message": message}]
        if args.hub_strategy != "every_save":
            _hold(checkpoint, staging / "checkpoint")
            uploads.append(
                {
                    "folder_path": staging / "checkpoint",
                    "commit_message": f"{message}, checkpoint",
                    "path_in_repo": "last-checkpoint" if args.hub_strategy == "checkpoint" else checkpoint.name,
                    "delete_patterns": "*",  # each save's shards have new names
                }
            )
        return staging, uploads

    def _upload(self, staging: Path, uploads: list[dict[str, Any]]) -> None:
        args, repository = self._trainer.args, self._trainer.hub_model_id
        try:
            for upload in uploads:
                self._api.upload_folder(repo_id=repository, token=args.hub_token, revision=args.hub_revision, **upload)
        except Exception as error:  # nobody else asks how the job has ended
            warnings.warn(f"The push to {repository} failed, and the next save tries again: {error}", stacklevel=1)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _hold(source: Path, target: Path, left_out: tuple[str, ...] = ()) -> None:
    """The weights get a second name, since a save replaces their files whole. Others may be rewritten in place."""
    target.mkdir()
    for path in source.iterdir():
        if any(map(path.match, left_out)):
            continue
        with suppress(FileNotFoundError):  # on a shared disk, another node may be tidying up
            if path.is_dir():
                shutil.copytree(path, target / path.name)
            elif path.suffix != ".safetensors" or not _link(path, target / path.name):
                shutil.copyfile(path, target / path.name)


def _link(path: Path, other: Path) -> bool:
    try:
        os.link(path, other)
    except OSError:  # not every file system has hard links
        return False
    return True
