"""The files by which a node's processes and its `launch` tell each other how things stand."""

import fcntl
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn


class StatusFiles:
    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        self.again = self._folder / "again"
        """The run cannot go on through no fault of this node, which is to wait for another."""
        self.connected = self._folder / "connected"
        self.trained = self._folder / "trained"
        """It has taken part in the run, or followed it."""
        self.member = self._folder / "member"
        """It has begun the run, or taken a step in it."""
        self.settled = self._folder / "settled"
        """It has taken some steps as a member."""
        self.amid_training = self._folder / "amid training"
        """The script has not trained to the run's end."""
        self.finished = self._folder / "finished"
        """Its optimizer has finished, and has taken no step since."""
        self.saves_state = self._folder / "saves state"
        self.unfit = self._folder / "unfit"
        """It was turned away or is sick, and would be again."""
        self.left = self._folder / "left"
        """It holds the exit code."""
        self.cause = self._folder / "cause"
        """It holds the first error that has ended a process."""
        self.model_wanted = self._folder / "model wanted"
        """`launch` asks the script to write the model as it is now, for `hf-detonation fetch`."""
        self.present_models = self._folder / "present models"
        """The folder in which it does."""
        self._leash = self._folder / "leash"

    def put(self, sign: Path, text: str = "") -> None:
        """The text goes in a symbolic link, which appears whole and if it is short needs no room on a full disk."""
        with suppress(OSError):
            sign.symlink_to(f"={text}") if text else sign.touch()

    def read(self, sign: Path) -> str | None:
        with suppress(OSError):
            return os.readlink(sign)[1:]
        return None

    def offer(self, kind: str) -> Path:
        """It holds what the script has last saved of that kind, as `fetching/offers.py` writes it."""
        return self._folder / f"offer-{kind}"

    def record(self, call: int) -> Path:
        """It holds the path of the `RunRecord` of a call of `train`."""
        return self._folder / f"record-{call}"

    @property
    def records(self) -> list[Path]:
        return [Path(self.read(sign) or "") for sign in sorted(self._folder.glob("record-*"))]

    def running(self, process: int) -> Path:
        """It holds the process's id. The process removes it as it ends, unless it is killed."""
        return self._folder / f"running-{process}"

    @property
    def processes(self) -> list[int]:
        """Those that train; or once all have ended, those that were killed."""
        return [int(text) for sign in self._folder.glob("running-*") if (text := self.read(sign))]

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
