"""Tells whether this command was started again by a launcher or by SLURM, and knows its checkpoints."""

import os
from collections import Counter
from pathlib import Path

from ...checkpoint import Manifest
from ...distributed.agreement import text_checksum

_calls: Counter[str] = Counter()


class Launch:
    """Names one call of `train`, so that a restart never picks up what an earlier command or call has saved."""

    def __init__(self, output_dir: str) -> None:
        _calls[output_dir] += 1
        self.call, self.number = _calls[output_dir], _calls.total()
        """Its place among the script's calls with this folder, and among all."""
        self.is_first, self._suffix = self.number == 1, f", run {self.call}"
        # torchrun keeps one log folder over its restarts: <folder>/attempt_<n>/<local rank>/error.json.
        logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent
        by_counter = {
            "TORCHELASTIC_RESTART_COUNT": f"launcher {text_checksum(str(logs))}{self._suffix}",
            "SLURM_RESTART_COUNT": f"job {os.environ.get('SLURM_JOB_ID')}{self._suffix}",
        }
        self.names = list(by_counter.values())
        self.restarted = [name for counter, name in by_counter.items() if os.environ.get(counter, "0") != "0"]
        self.of_this_start = self.of_open_run = ""

    def note_open_run(self, run: str) -> None:
        """Mark this call's checkpoints with the id that the coordinator has given to the present start."""
        self.of_this_start = f"open run {run}"
        self.of_open_run = self.of_this_start + self._suffix
        self.names.append(self.of_open_run)

    def is_same_call(self, saved: Manifest) -> bool:
        """Tell whether a script has saved this checkpoint in the same one of its calls of `train`."""
        return any(name.endswith(self._suffix) for name in saved.launches)
