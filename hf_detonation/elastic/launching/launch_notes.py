"""What a process of an open run tells its `launch` about how far the script has come."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .status_files import StatusFiles

LONGEST_CAUSE = 300
_SETTLING_STEPS = 10


class LaunchNotes:
    """A process that no `launch` has started has no `files`."""

    def __init__(self, files: StatusFiles | None, process: int) -> None:
        self._files, self._is_first, self._steps = files, process == 0, 0
        self.is_finished = True
        """Whether `finish` has followed the last step."""

    def step(self) -> None:
        """This node has taken one as a member."""
        self._steps += 1
        if self._files and self.is_finished:
            self._files.put(self._files.member)
            self._files.finished.unlink(missing_ok=True)
        if self._files and self._steps == _SETTLING_STEPS:
            self._files.put(self._files.settled)
        self.is_finished = False

    def finish(self) -> None:
        self.is_finished = True
        if self._files and self._is_first:
            self._files.put(self._files.finished)

    def saved_state(self) -> None:
        if self._files:
            self._files.put(self._files.saves_state)

    def unfit(self, cause: str) -> None:
        if self._files:
            self._files.put(self._files.unfit)
            self._files.put(self._files.cause, cause[:LONGEST_CAUSE])

    def last_error(self) -> None:
        """At the process's exit."""
        if self._files and (error := getattr(sys, "last_value", None)) is not None:
            self._files.put(self._files.cause, f"{type(error).__name__}: {error}"[:LONGEST_CAUSE])

    def record(self, call: int, path: Path) -> None:
        """`launch` marks that `RunRecord` if the script ends well."""
        if self._files:
            self._files.put(self._files.record(call), str(path))

    def unfinished(self) -> None:
        """The script has not trained to the run's end, whatever its exit code."""
        if self._files and self._is_first:
            self._files.put(self._files.amid_training)
            self._files.finished.unlink(missing_ok=True)

    @contextmanager
    def training_to_the_end(self) -> Iterator[None]:
        self.unfinished()
        yield
        if self._files and self._is_first:
            self._files.amid_training.unlink(missing_ok=True)
        self.finish()
