"""The checkpoints in a folder: listing them, and removing old ones."""

import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .manifest import NAME, SHARD_FILES, Manifest, is_ours, never_finished
from .ownership import RUN_FILE, owner_of

if TYPE_CHECKING:
    from ..distributed.channel import Channel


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


def number_of(name: str) -> int:
    """The step or the count that a checkpoint's name ends with."""
    return int(found[0]) if (found := re.search(r"\d{1,18}$", name)) else 0


def rotate(
    world: "Channel",
    root: Path,
    prefix: str,
    identity: str,
    limit: int | None,
    keep: Collection[str],
    spare_after: int | None = None,
) -> None:
    """Leave `keep`, which must hold a checkpoint that this disk has just saved, and the newest others up to `limit`.

    Every process must call this. Only the checkpoints of the run `identity` go, and the remains of cut-off saves. Those
    that were renamed stay, and so do those numbered above `spare_after`, which a resumed run has yet to reach. None of
    these count towards `limit`.
    """
    from ..distributed import agreement

    with agreement.together(world):  # all look before any removes
        found = survey(root) if limit else {}
        saved = {name: each.id for name, each in found.items() if isinstance(each, Manifest) and each.run == identity}
        for path in root.glob(f"*/{RUN_FILE}") if limit else ():
            if owner_of(path.parent) == identity:
                saved.setdefault(path.parent.name, path.stat().st_mtime_ns)
        remains = [name for name in found if never_finished(root / name)]
    with agreement.together(world):  # so that nobody takes the next save for the remains of one
        names = {name for name in (*saved, *remains) if re.fullmatch(rf"{re.escape(prefix)}\d+", name)}
        names = {name for name in names if spare_after is None or number_of(name) <= spare_after}
        others = sorted((names & saved.keys()) - {*keep}, key=lambda name: -saved[name])
        for name in names - {*keep, *others[: max(0, (limit or 0) - len(names & {*keep}))]}:
            remove(root / name)


def remove(folder: Path) -> None:
    """In an order that, if it is cut off, leaves what the next rotation still knows as ours."""
    with suppress(OSError):  # on a shared disk, every process does this at once
        for path in sorted(folder.iterdir(), key=lambda path: (path.name in (NAME, RUN_FILE), path.match(SHARD_FILES))):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        folder.rmdir()
