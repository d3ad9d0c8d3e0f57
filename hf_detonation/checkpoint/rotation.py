"""The checkpoints in a folder: listing them, and removing old ones."""

import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..distributed import agreement
from ..distributed.channel import Channel
from .files import Damaged
from .manifest import NAME, SHARD_FILES, STAGING, Manifest, is_ours


def survey(root: Path) -> dict[str, Manifest | ValueError]:
    """By name, each folder in `root` where a save has begun, with its manifest or why that cannot be read."""
    folders = []
    with suppress(OSError):
        folders = sorted(root.iterdir())
    return {folder.name: inspect(folder) for folder in folders if is_ours(folder)}


def inspect(folder: Path) -> Manifest | ValueError:
    try:
        return Manifest.read(folder)
    except ValueError as error:
        return error


def never_finished(folder: Path) -> bool:
    """Whether only saves that were cut off have written here."""
    return any(folder.glob(f"{STAGING}*")) and not (folder / NAME).exists()


def number_of(name: str) -> int:
    """The step or the count that a checkpoint's name ends with."""
    return int(found[0]) if (found := re.search(r"\d{1,18}$", name)) else 0


def rotate(
    world: Channel, root: Path, prefix: str, limit: int | None, keep: Collection[str], spare_after: int | None = None
) -> None:
    """Leave `keep`, which must hold a checkpoint that all nodes have just saved, and the newest others up to `limit`.

    Every process must call this. Folders that are not ours, were renamed, or are of a newer format stay. So do
    those numbered above `spare_after`, which a resumed run has yet to reach. None of these count towards `limit`.
    """
    with agreement.together(world):  # all look before any removes
        found = survey(root) if limit else {}
        found = {name: each for name, each in found.items() if re.fullmatch(rf"{re.escape(prefix)}\d+", name)}
        found = {name: each for name, each in found.items() if spare_after is None or number_of(name) <= spare_after}
    with agreement.together(world):  # so that nobody takes the next save for the remains of one
        ids = {name: each.id for name, each in found.items() if isinstance(each, Manifest)}
        others = sorted(ids.keys() - keep, key=lambda name: -ids[name])
        kept = {*keep, *others[: max(0, (limit or 0) - len(found.keys() & keep))]}
        for name, each in found.items():
            if name not in kept and isinstance(each, Manifest | Damaged):
                _remove(root / name)


def _remove(folder: Path) -> None:
    """In an order that, if it is cut off, leaves what the next rotation still knows as ours."""
    with suppress(OSError):  # on a shared disk, every process does this at once
        for path in sorted(folder.iterdir(), key=lambda path: (path.name == NAME, path.match(SHARD_FILES))):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        folder.rmdir()
