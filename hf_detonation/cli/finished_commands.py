"""Remembers how far each command has come on this machine, since a supervisor may give it again."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..config import settings_file
from ..elastic.launching.run_record import RunRecord
from ..elastic.launching.seat import Seat
from ..elastic.launching.status_files import StatusFiles

_SMALL_BYTES = 1 << 20


class Note(NamedTuple):
    run: str = ""
    """The last one in which the command had a seat."""
    first_rank: int = 0
    founding: int = 1
    """With `first_rank`, what its script was shown as it started."""
    finished: bool = False
    records: Sequence[str] = ()
    """The paths of its Trainers' `RunRecord`s."""
    can_tell: bool = False
    """Whether only its script can tell if there is more to train: it has a Trainer, or saves and may load a state."""


class Command:
    """A script or a `module`, with its flags. `node` is the name that it runs under."""

    def __init__(self, node: str, words: Sequence[str], module: bool) -> None:
        self._node, self._words = node, list(words)
        flags = [word.rpartition("=")[2] for word in words[1:]]
        self._files = [_file_of(words[0]) if module else words[0], *flags, os.environ.get(settings_file.VARIABLE, "")]
        self._at_start = list(map(_contents_of, self._files))

    @property
    def texts(self) -> list[str]:
        """Its words, and the small files that they name."""
        return [*self._words, *self._at_start]

    @property
    def checksum(self) -> str:
        """It covers the files that the words name, and the environment variables that the script names.

        A file counts as it was at the start, unless the run has made it since.
        """
        contents = [before or _contents_of(file) for before, file in zip(self._at_start, self._files, strict=True)]
        variables = {name: value for name, value in os.environ.items() if f'"{name}"' in contents[0].replace("'", '"')}
        return _checksum(
            [self._words, contents, variables, *filter(None, [os.environ.get(settings_file.FLAGS_VARIABLE)])]
        )

    def read_note(self) -> Note:
        """A command whose results have been removed has not finished."""
        with suppress(OSError, ValueError, TypeError):
            note = Note(**json.loads(self._path.read_bytes()))
            if all((record := RunRecord.read(Path(path))) and record.finished for path in note.records):
                return note
        return Note()

    def note_seat(self, seat: Seat) -> None:
        self._write(Note(seat.run))

    def note_finished(self, seat: Seat, files: StatusFiles) -> None:
        paths = files.records
        for path in paths:
            if record := RunRecord.read(path):
                replace(record, finished=True, command=self.checksum * (len(paths) > 1)).write(path)
        can_tell = bool(paths) or files.saves_state.exists()
        self._write(Note(seat.run, seat.first_rank, seat.founding, True, list(map(str, paths)), can_tell))

    @property
    def _path(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        return cache / "hf_detonation" / "commands" / _checksum([os.getcwd(), self._node, self.checksum])

    def _write(self, note: Note) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(note._asdict()), encoding="utf-8")


def _file_of(module: str) -> str:
    """Without importing its package."""
    stems = (Path(folder, *module.split(".")) for folder in (".", *sys.path))
    paths = (path for stem in stems for path in (f"{stem}.py", f"{stem}/__main__.py"))
    return next(filter(os.path.isfile, paths), "")


def _contents_of(word: str) -> str:
    """Of a file that the word names; of a large one, only its size."""
    with suppress(OSError, ValueError):
        if (path := Path(word)).is_file():
            return path.read_bytes().decode("latin-1") if (size := path.stat().st_size) < _SMALL_BYTES else str(size)
    return ""


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
