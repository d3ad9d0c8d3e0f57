"""Whether this process's script is taken over, and which of its options were changed for that."""

import os

from .command import VARIABLE


class Decision:
    """The first Trainer, Accelerator or object of ours that the script builds decides for all that follow."""

    def __init__(self) -> None:
        self.is_taken: bool | None = None
        self._notes: dict[str, dict[str, None]] = {"Translated": {}, "Set aside": {}}

    def take(self) -> bool:
        """Tells whether the script's Trainer or Accelerator is to become ours."""
        return self._decide(True)

    def note_own_object(self) -> None:
        self._decide(False)

    def translate(self, option: str) -> None:
        self._notes["Translated"][option] = None

    def set_aside(self, option: str) -> None:
        self._notes["Set aside"][option] = None

    def report(self) -> None:
        """Prints what was noted since the last call, in one line for the node."""
        said = [f"{title}: {', '.join(options)}." for title, options in self._notes.items() if options]
        if said and os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"hf_detonation: {' '.join(said)}", flush=True)
        for options in self._notes.values():
            options.clear()

    def _decide(self, is_taken: bool) -> bool:
        if self.is_taken is None:
            self.is_taken = is_taken
            os.environ.pop(VARIABLE, None)  # what this process starts from now on is no part of the run
        return self.is_taken


DECISION = Decision()
