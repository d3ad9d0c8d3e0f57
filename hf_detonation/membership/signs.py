"""The files by which a node's processes and its `launch` tell each other how things stand."""

import fcntl
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn


class Signs:
    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        self.again = self._folder / "again"
        """The run cannot go on through no fault of this node, which is to wait for another."""
        self.connected = self._folder / "connected"
        self.trained = self._folder / "trained"
        """It has taken part in the run, or followed it."""
        self.settled = self._folder / "settled"
        """It has taken some steps as a member."""
        self.unfit = self._folder / "unfit"
        """It was turned away or is sick, and would be again."""
        self.left = self._folder / "left"
        """It holds the exit code."""
        self._leash = self._folder / "leash"

    def running(self, process: int) -> Path:
        """It holds the process's id. The process removes it as it ends, unless it is killed."""
        return self._folder / f"running-{process}"

    @property
    def processes(self) -> list[int]:
        """Those that train; or once all have ended, those that were killed."""
        with suppress(FileNotFoundError, ValueError):
            return [int(path.read_text()) for path in self._folder.glob("running-*")]
        return []

    @contextmanager
    def holding_leash(self) -> Iterator[None]:
        """For `launch`. The processes end when this does, although torchrun gives them sessions of their own."""
        with self._leash.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def end_with_launch(self) -> None:
        def wait() -> None:
            with suppress(FileNotFoundError), self._leash.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH)
            os._exit(0 if self.again.exists() else 1)

        if self._leash.exists():
            threading.Thread(target=wait, name="hf_detonation leash", daemon=True).start()

    def start_again(self) -> NoReturn:
        self.again.touch()
        sys.stdout.flush()
        os._exit(0)  # no `finally` of the script may take this for the end of its training
