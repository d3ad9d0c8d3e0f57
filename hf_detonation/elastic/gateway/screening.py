"""Finds the messages of an exchange that must not be merged. All nodes have the same bytes, and so find the same."""

import math
from collections.abc import Mapping
from statistics import median_low

import numpy as np

from ...compression import inspection

ABSURD = 1000
"""A payload may be so many times larger than the other nodes', or than any before."""
# Beyond this, the sum over the nodes or AdamW's square of it could overflow.
_LARGEST = 2.0**62
_MOST_DROPPED = 1 << 17


class Screening:
    """Of one bucket. A message is its records, then the notes, and then two words of the trailer."""

    def __init__(self, table: np.ndarray) -> None:
        self._table = table
        self.peak = 0.0
        """The largest value that has been let through."""

    def __call__(self, messages: Mapping[str, np.ndarray], trusted: bool) -> dict[str, str]:
        """By node, what is wrong. `trusted` ones were let through by the members."""
        sizes = {node: inspection.largest_value(self._table, message) for node, message in messages.items()}
        return self.judge(sizes, messages, trusted)

    def judge(self, sizes: Mapping[str, float], messages: Mapping[str, np.ndarray], trusted: bool) -> dict[str, str]:
        """With the largest value of each."""
        faults = {node: fault for node in messages if (fault := damage(sizes[node], messages[node]))}
        sound = {node: size for node, size in sizes.items() if node not in faults}
        for node, size in () if trusted else sound.items():
            others = [own for other, own in sound.items() if other != node and own]
            if others and size > ABSURD * (usual := max(median_low(others), self.peak)):
                faults[node] = f"its values are {size / usual:.2g} times as large as the others'"
        self.peak = max([self.peak, *(size for node, size in sound.items() if node not in faults)])
        return faults


def damage(size: float, message: np.ndarray) -> str | None:
    dropped, mark = np.frombuffer(message[-8:].tobytes(), np.float32).tolist()
    if math.isnan(size):
        return "it holds positions outside their blocks"
    if size >= _LARGEST:
        return "it holds values that are not finite, or too large to add up"
    if not (0 <= dropped < _MOST_DROPPED and dropped == int(dropped) and math.isfinite(mark)):
        return "its trailer is damaged"
    return None
