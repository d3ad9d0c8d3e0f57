"""A checkpoint on its way from one disk to another."""

import os
from pathlib import Path

from .manifest import COPIED, NAME, Manifest
from .ownership import set_aside
from .rotation import inspect, remove


def files_of_copy(folder: Path, identity: str) -> list[str]:
    """On a disk that several replicas share, those of one. Empty unless `folder` is a checkpoint of that run."""
    if isinstance(saved := inspect(folder), Manifest) and saved.may_be_of(identity):
        for replica, size in enumerate(saved.layout):
            shards = [file for shard in range(size) for file in saved.shard_files(replica, shard)]
            if all((folder / file).is_file() for file in (*shards, *saved.model_files)):
                return [*shards, *saved.model_files, NAME]
    return []


def place_copy(copy: Path, place: Path, identity: str) -> None:
    """Move a finished copy to where the checkpoint belongs."""
    (copy / COPIED).touch()
    set_aside(place, identity)
    remove(place)
    os.rename(copy, place)
