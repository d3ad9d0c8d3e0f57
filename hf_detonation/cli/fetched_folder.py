"""The folder that `hf-detonation fetch` fills. It replaces and deletes only what an earlier fetch has put there."""

import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from .. import checkpoint
from ..checkpoint import Manifest
from ..elastic.fetching.node_files import Saved
from ..elastic.fetching.offers import BEST, CHECKPOINT, MODEL, TOKENIZER, model_files
from .exporting import export, whole_replica

_RECORD, _SCRATCH = ".fetched.json", "_fetching-"
_MODEL = re.compile(r"(pytorch_|adapter_)?model[-.].*(safetensors|bin|index\.json)|(adapter_)?config\.json")
# An export holds the weights, and a few of them twice.
_EXPORT_BYTES_EACH = 5


class FetchedFolder:
    """The model is in the `root` itself, the best one in `best`, and checkpoints lie beside them as in `output_dir`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._record: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            self._record = json.loads((root / _RECORD).read_bytes())
        names = [] if MODEL in self._record else model_files(root)
        if root.is_file() or any(_MODEL.fullmatch(name) or TOKENIZER.fullmatch(name) for name in names):
            raise ValueError(f"{root} holds a model or a file that fetch has not written; choose another folder.")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.root / ".fetching", timeout=0).acquire()
        except Timeout:
            raise ValueError(f"Another fetch is writing to {self.root}; choose another folder.") from None
        with lock:
            for stale in self.root.glob(f"{_SCRATCH}*"):  # of a fetch that was killed
                shutil.rmtree(stale, ignore_errors=True)
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=self.root) as folder:
            (copy := Path(folder, "copy")).mkdir()
            yield copy

    def place_of(self, kind: str) -> Path:
        return self.root / BEST if kind == BEST else self.root

    def held(self, kind: str) -> Saved | None:
        return Saved(*self._record[kind]["saved"]) if kind in self._record else None

    def check_run(self, run: str) -> None:
        if any(own and own.run != run for own in map(self.held, (CHECKPOINT, MODEL))):
            raise ValueError(f"{self.root} holds what was fetched from another run; choose another folder.")

    def has_checkpoint(self, saved: Saved) -> bool:
        return self._checkpoints.get(saved.name, {}).get("saved") == list(saved) and self._is_own(saved.name)

    def add_checkpoint(self, copy: Path, saved: Saved) -> None:
        """It must hold what its manifest says."""
        whole_replica(copy, Manifest.read(copy))
        place, owner = self.root / saved.name, checkpoint.owner_of(copy) or saved.run
        if self._is_own(saved.name):
            checkpoint.remove(place)
        elif place.exists() and checkpoint.owner_of(place) != owner:
            raise ValueError(f"{place} is in the way of a checkpoint; move it, or choose another folder.")
        checkpoint.place_copy(copy, place, owner)
        self._write({"checkpoints": self._checkpoints | {saved.name: {"saved": list(saved), "owner": owner}}})

    def keep_checkpoint(self, kind: str, saved: Saved) -> None:
        """Notes it as the newest or the best, and deletes those that are neither."""
        self._write({CHECKPOINT if kind == CHECKPOINT else "best checkpoint": {"saved": list(saved)}})
        kept = {own.name for own in map(self.held, (CHECKPOINT, "best checkpoint")) if own}
        for name in filter(self._is_own, self._checkpoints.keys() - kept):
            checkpoint.remove(self.root / name)
        self._write({"checkpoints": {name: own for name, own in self._checkpoints.items() if name in kept}})

    def export(self, saved: Saved, kind: str) -> None:
        """Makes the `MODEL` or the `BEST` one from a checkpoint. Raises `ValueError` if this machine cannot."""
        manifest = Manifest.read(source := self.root / saved.name)
        needed = _EXPORT_BYTES_EACH * sum(math.prod(each.shape) for each in manifest.tensors.values())
        if needed > psutil.virtual_memory().available:
            raise ValueError(f"That needs {needed / 1e9:.1f} GB of memory. Use `hf-detonation export` elsewhere.")
        with self.scratch() as copy:
            export(source, copy)
            self.add_model(copy, saved, kind)

    def add_model(self, copy: Path, saved: Saved, kind: str) -> None:
        place, before = self.place_of(kind), self._record.get(kind, {}).get("files", [])
        sources = {path.relative_to(copy).as_posix(): path for path in copy.rglob("*") if path.is_file()}
        for name in [name for name in sources if name not in before and os.path.lexists(place / name)]:
            sources[f"{name}.fetched"] = sources.pop(name)  # beside the user's own
        # A checkpoint may lack the tokenizer that an earlier model has brought.
        names = sorted({*sources, *filter(TOKENIZER.fullmatch, before)})
        for name in names:
            if not (place / name).resolve().is_relative_to(self.root.resolve()):
                raise ValueError(f"{place / name} leads out of {self.root}; remove that link.")
        # First, so that a fetch which is killed amid the moves leaves only files that the next one may replace.
        self._write({kind: {"saved": [saved.run, -1, saved.name, 0], "files": sorted({*before, *names})}})
        for name, source in sources.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, place / name)
        for name in set(before) - set(names):
            (place / name).unlink(missing_ok=True)
        self._write({kind: {"saved": list(saved), "files": names}})

    @property
    def _checkpoints(self) -> dict[str, Any]:
        """By name. A script's second training has an `owner` of its own."""
        return self._record.get("checkpoints", {})

    def _is_own(self, name: str) -> bool:
        return name in self._checkpoints and checkpoint.owner_of(self.root / name) == self._checkpoints[name]["owner"]

    def _write(self, changes: dict[str, Any]) -> None:
        self._record |= changes
        (staged := self.root / f"{_RECORD}.new").write_text(json.dumps(self._record), encoding="utf-8")
        os.replace(staged, self.root / _RECORD)
