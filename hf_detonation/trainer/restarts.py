"""Tells whether this command was started again by a launcher, SLURM or a coordinator, and knows its checkpoints."""

import os
from collections import Counter
from pathlib import Path

from ..distributed.agreement import text_checksum
from ..membership.seat import Seat

_runs: Counter[str] = Counter()


class Launch:
    """One call of `train`. A restart must not pick up what an earlier command or call left in the folder."""

    def __init__(self, output_dir: str) -> None:
        _runs[output_dir] += 1
        # torchrun keeps one log folder over its restarts: <folder>/attempt_<n>/<local rank>/error.json.
        logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent
        by_counter = {
            "TORCHELASTIC_RESTART_COUNT": f"launcher {text_checksum(str(logs))}, run {_runs[output_dir]}",
            "SLURM_RESTART_COUNT": f"job {os.environ.get('SLURM_JOB_ID')}, run {_runs[output_dir]}",
        }
        self.names = list(by_counter.values())
        self.restarted = [name for counter, name in by_counter.items() if os.environ.get(counter, "0") != "0"]
        self.of_open_run, self.outranked = "", set[str]()
        if seat := Seat.taken():  # a coordinator knows which stopped run a new one follows
            runs = seat.run, seat.lineage, *seat.outranked
            self.of_open_run, first, *outranked = (f"open run {each}, run {_runs[output_dir]}" for each in runs)
            self.outranked = set(outranked)
            self.names += {self.of_open_run, first}
            self.restarted += [first] * (seat.run != seat.lineage)
