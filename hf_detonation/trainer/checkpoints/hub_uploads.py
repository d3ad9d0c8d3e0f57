"""Pushes to the Hub amid training. An upload reads files of its own, which no later save rewrites or removes."""

import os
import re
import shutil
import tempfile
import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from transformers.utils import PushInProgress

from ...checkpoint import manifest
from ...distributed.channel import Channel
from .hub_storage import LAST_CHECKPOINT, MARK, HubStorage

# Of `output_dir`, as in Trainer's own uploads.
_LEFT_OUT = ("_*", "checkpoint-*", ".git", ".cache")
_STAGING = "_upload-"
_NO_ROOM = re.compile("storage|quota", re.IGNORECASE)


class _Commit(NamedTuple):
    folder: Path
    message: str
    replaced: str = ""
    """The repository's folder that takes the files in place of its own. Otherwise they are added at the top."""


class HubUploads:
    """Replaces Trainer's pushes at a save. The main process uploads in the background, and a failure only warns."""

    def __init__(self, trainer: Any, world: Channel) -> None:
        self._trainer, self._world = trainer, world
        self._api = HfApi()  # it has one thread, so commits arrive in order

    def push(self, checkpoint: Path) -> None:
        """Pushes the model, and with some strategies the `checkpoint`. Every process must call this.

        A push that fails, on the disk or at the Hub, gives a warning.
        """
        trainer, args = self._trainer, self._trainer.args
        if not args.push_to_hub or args.hub_strategy == "end":
            return
        # In an open run, a process has a repository only once it has become the main one.
        pushes = trainer.is_world_process_zero() and trainer.hub_model_id is not None
        earlier = getattr(trainer, "push_in_progress", None)
        idle = earlier is None or earlier.is_done()
        if not self._world.anywhere(pushes and (idle or args.hub_always_push)):
            return
        if pushes:
            trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
            for stale in Path(args.output_dir).glob(f"{_STAGING}*") if idle else ():  # of a run that was killed
                shutil.rmtree(stale, ignore_errors=True)
        try:
            trainer.save_model(_internal_call=True)
        except Exception as error:  # torch and safetensors each have an error of their own for a full disk
            if pushes:
                self._warn(f"the model cannot be written to {args.output_dir}: {error}")
            pushes = False
        self._world.barrier()  # other nodes may write the same folder
        if pushes:
            self._start(checkpoint)
        self._world.barrier()  # or they might remove the checkpoint before it is held

    def _start(self, checkpoint: Path) -> None:
        staging = None
        try:
            staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=self._trainer.args.output_dir))
            job = self._api.run_as_future(self._upload, staging, self._stage(checkpoint, staging))
        except OSError as error:
            if staging is not None:
                shutil.rmtree(staging, ignore_errors=True)
            self._warn(error)
        else:
            self._trainer.push_in_progress = PushInProgress([job])  # the earlier jobs end before this one

    def _stage(self, checkpoint: Path, staging: Path) -> list[_Commit]:
        args, state = self._trainer.args, self._trainer.state
        place = f"step {state.global_step}" if args.save_strategy == "steps" else f"epoch {int(state.epoch or 0)}"
        commits = [_Commit(staging / "model", f"Training in progress, {place}")]
        _hold(Path(args.output_dir), commits[0].folder, _LEFT_OUT)
        # A node whose disk was full has skipped the save, and the Hub then keeps the checkpoint that it has.
        is_saved = (checkpoint / ("trainer_state.json" if args.save_only_model else manifest.NAME)).is_file()
        if args.hub_strategy != "every_save" and is_saved:
            name = LAST_CHECKPOINT if args.hub_strategy == "checkpoint" else checkpoint.name
            commits.append(_Commit(staging / "checkpoint", f"{commits[0].message}, checkpoint", name))
            _hold(checkpoint, commits[1].folder, (f"{manifest.STAGING}*",))
        return commits

    def _upload(self, staging: Path, commits: list[_Commit]) -> None:
        try:
            for commit in commits:
                try:
                    self._commit(commit)
                except Exception as error:  # its type depends on the way in which large files travel
                    if not (_NO_ROOM.search(str(error)) and self._free(is_full=True)):
                        raise
                    self._commit(commit)
                self._free()
        except Exception as error:  # nobody else asks how the job has ended
            self._warn(error)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _commit(self, commit: _Commit) -> None:
        """Makes one commit, whole or not at all. `upload_folder` would split a large one, and delete files first."""
        args, repository = self._trainer.args, self._trainer.hub_model_id
        access: dict[str, Any] = {"token": args.hub_token, "revision": args.hub_revision}
        paths = (path for path in sorted(commit.folder.rglob("*")) if path.is_file())
        added = {(commit.replaced / path.relative_to(commit.folder)).as_posix(): path for path in paths}
        held = self._api.list_repo_files(repository, **access) if commit.replaced else ()
        # Each save's shards have new names.
        deleted = [name for name in held if name.startswith(f"{commit.replaced}/") and name not in added]
        operations: list[CommitOperation] = [CommitOperationDelete(name) for name in deleted]
        operations += [CommitOperationAdd(name, path) for name, path in added.items()]
        self._api.create_commit(
            repository, operations, commit_message=commit.message, commit_description=MARK, **access
        )

    def _free(self, is_full: bool = False) -> bool:
        try:
            return self._storage.free(is_full)
        except Exception as error:  # a token may be allowed to write, and not to delete
            repository = self._trainer.hub_model_id
            warnings.warn(f"Replaced weights stay in {repository}, and count against its quota: {error}", stacklevel=1)
            return False

    @cached_property
    def _storage(self) -> HubStorage:
        return HubStorage(self._api, self._trainer.hub_model_id, self._trainer.args.hub_token)

    def _warn(self, cause: object) -> None:
        repository = self._trainer.hub_model_id
        warnings.warn(f"The push to {repository} failed, and the next save tries again: {cause}", stacklevel=1)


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
