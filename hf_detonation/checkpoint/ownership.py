"""Tells which run has written a checkpoint, and moves another run's out of the way of a save."""

import logging
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from . import files
from .manifest import NAME, SHARD_FILES, Manifest, is_ours, never_finished

if TYPE_CHECKING:
    from ..distributed.channel import Channel

ASIDE = "_earlier-run-"
"""Uploads to the Hub leave out names that start so."""
RUN_FILE = "run.txt"
"""It names the run in a checkpoint that is only a model, and so has no manifest."""
_NUMBERED = r"checkpoint[-_]\d+"
# What Trainer and Accelerate themselves write in every checkpoint.
_OF_OTHER_PROGRAMS = ("trainer_state.json", "random_states_*.pkl")


def new_identity(world: "Channel") -> str:
    """For a run that starts anew. Every process must call this."""
    return world.gather_json(secrets.token_hex(8))[0]


def owner_of(folder: Path) -> str | None:
    """The identity of the run whose checkpoint `folder` holds. `None` if it holds none, or only a cut-off save."""
    with suppress(ValueError):
        return Manifest.read(folder).run
    with suppress(OSError):
        if (folder / RUN_FILE).exists():
            return (folder / RUN_FILE).read_text(encoding="utf-8", errors="replace").strip()
        unreadable = is_ours(folder) and not never_finished(folder)
        numbered = re.fullmatch(_NUMBERED, folder.name) and not is_ours(folder)
        if unreadable or (numbered and any(any(folder.glob(kind)) for kind in _OF_OTHER_PROGRAMS)):
            return "unknown"
    return None


def set_aside(folder: Path, identity: str) -> None:
    """Move the checkpoint in `folder` away if another run wrote it. Processes that share a disk may do so at once.

    A numbered folder moves whole. Any other may hold the user's own files too, and those stay.
    """
    if (owner := owner_of(folder)) in (None, identity):
        return
    numbered, label = re.fullmatch(_NUMBERED, folder.name), re.sub(r"[^\w-]", "", str(owner))[:32]
    with suppress(FileNotFoundError):  # another process was first
        place = (folder.parent if numbered else folder) / f"{ASIDE}{label}"
        if (place / folder.name).exists():
            place = place.with_name(f"{place.name}-{folder.stat().st_mtime_ns}")
        place.mkdir(exist_ok=True)
        if numbered:
            os.rename(folder, place / folder.name)
        else:
            _move_files(folder, place / folder.name)
        logging.getLogger("hf_detonation").warning(
            "%s held a checkpoint of another run, which is now %s.", folder, place / folder.name
        )


def _move_files(folder: Path, target: Path) -> None:
    names = [path.name for path in folder.glob(SHARD_FILES)]
    with suppress(ValueError):
        names += Manifest.read(folder).model_files
    for name in (*names, NAME):
        with suppress(FileNotFoundError, files.Damaged):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(files.inside(folder, name), target / name)
