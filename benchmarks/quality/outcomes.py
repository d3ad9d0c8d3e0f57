"""A method's tuned runs on one task, summed up over their seeds."""

import statistics
from dataclasses import dataclass

import numpy as np

from .tasks import TASKS

MBIT = (10, 100, 1000)


@dataclass
class Outcome:
    rows: list[dict]
    compute_seconds: float = 0.0

    @property
    def task(self):
        return TASKS[self.rows[0]["run"]["task"]]

    @property
    def lr(self):
        return self.rows[0]["run"]["lr"]

    @property
    def curve(self):
        return np.mean([row["curve"] for row in self.rows], axis=0)

    @property
    def steps(self):
        """At each point of the curve."""
        return np.arange(1, len(self.curve) + 1) * self.task.steps / len(self.curve)

    @property
    def loss(self):
        return self.curve[-1]

    @property
    def spread(self):
        """The standard deviation of the final loss, if there are several seeds."""
        return statistics.stdev(row["curve"][-1] for row in self.rows) if len(self.rows) > 1 else None

    @property
    def accuracy(self):
        return self.rows[0]["accuracy"] and statistics.mean(row["accuracy"] for row in self.rows)

    @property
    def bytes_per_step(self):
        """Dense Muon is counted at 16 bits, as dense AdamW is."""
        return self.rows[0]["bytes_per_step"] / (2 if self.rows[0]["run"]["settings"].get("method") == "dense" else 1)

    @property
    def saving(self):
        """Against 16-bit gradients round a ring of as many replicas."""
        replicas = self.rows[0]["run"]["layout"][0]
        return 2 * (2 - 2 / replicas) * self.rows[0]["parameters"] / self.bytes_per_step

    def step_seconds(self, mbit):
        """Computed, with no overlap and no latency."""
        return self.compute_seconds + 8 * self.bytes_per_step / (1e6 * mbit)

    def steps_to(self, loss):
        """When the curve first comes down to `loss`, or `None`."""
        for point in np.flatnonzero(self.curve <= loss)[:1]:
            around = [point, max(point - 1, 0)]
            return np.interp(loss, self.curve[around], self.steps[around])
        return None
