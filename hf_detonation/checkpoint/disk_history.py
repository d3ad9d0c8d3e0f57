"""Tells a disk that has lost a checkpoint from one that had no part in it.

Going back one checkpoint makes up for the first. The second was away while the run went on, and is as good as empty.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from .manifest import SHARD_FILES, STAGING, Manifest


class DiskHistory(NamedTuple):
    begun: list[int]
    """The `id` of every save that has left anything here."""
    newest: int
    """The `id` of the newest finished one, or 0."""
    newest_shares: list[str]
    """The replicas of that one which the disk holds, as `replica-R-ID`."""

    @classmethod
    def of(cls, root: Path, found: Mapping[str, Manifest | ValueError]) -> "DiskHistory":
        """`found` gives the checkpoints in `root` by name."""
        finished = {each.id: name for name, each in found.items() if isinstance(each, Manifest)}
        paths = [path for name in found for kind in (SHARD_FILES, f"{STAGING}*") for path in (root / name).glob(kind)]
        begun = {int(match[1]) for path in paths if (match := re.search(r"-(\d+)(\.\w+)?$", path.name))}
        newest = max(finished, default=0)
        shares = {
            f"replica-{path.name.split('-')[1]}-{newest}" for path in paths if path.match(f"replica-*-{newest}.*")
        }
        return cls(sorted(begun | finished.keys()), newest, sorted(shares))

    def was_away(self, manifest: Manifest, known: Collection[int]) -> bool:
        """Whether the run had gone on without this disk when it saved `manifest`. `known` are the ids on all disks."""
        if manifest.id in self.begun or not 0 < self.newest < manifest.id:
            return False
        if manifest.follows is None:
            return any(self.newest < other < manifest.id for other in known)
        return set(manifest.follows).isdisjoint(self.newest_shares)
