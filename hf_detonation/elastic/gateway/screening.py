"""Finds the messages of an exchange that must not be merged. All nodes have the same bytes, and so find the same."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median_low
from typing import TypeVar

import numpy as np

from ...compression import inspection, wire

ABSURD = 1000
"""A payload may be so many times larger than the other nodes', or than any before."""
# Beyond this, the sum over the nodes or AdamW's square of it could overflow.
_LARGEST = 2.0**62
_MOST_DROPPED = 1 << 17
_Node = TypeVar("_Node", int, str)


class Screening:
    """Judges the messages of one bucket, whose records `table` describes."""

    def __init__(self, table: np.ndarray) -> None:
        self._table = table
        self.peak = 0.0
        """The largest value that has been let through."""

    def __call__(self, messages: Mapping[str, np.ndarray], trusted: bool) -> dict[str, str]:
        """Give by node what is wrong with its message. `trusted` messages were let through by the members."""
        sizes = {node: inspection.largest_value(self._table, message) for node, message in messages.items()}
        return self._judge(sizes, messages, trusted)

    def _judge(
        self, sizes: Mapping[_Node, float], messages: Mapping[_Node, np.ndarray], trusted: bool
    ) -> dict[_Node, str]:
        """`sizes` has the largest value of each message."""
        faults: dict[_Node, str] = {node: fault for node in messages if (fault := _damage(sizes[node], messages[node]))}
        sound: dict[_Node, float] = {node: size for node, size in sizes.items() if node not in faults}
        for node, size in () if trusted else sound.items():
            others = [own for other, own in sound.items() if other != node and own]
            if others and size > ABSURD * (usual := max(median_low(others), self.peak)):
                faults[node] = f"its values are {size / usual:.2g} times as large as the others'"
        self.peak = max([self.peak, *(size for node, size in sound.items() if node not in faults)])
        return faults


class StageScreening(Screening):
    """The `Screen` of an open run, for the parts and the results of one bucket.

    In place of a checksum, a part ends with the largest value in its sender's whole message, so that all owners leave
    out the same sick nodes. A result ends with the largest such value that its owner has ever let through.
    """

    def sign_parts(self, message: np.ndarray, parts: Sequence[np.ndarray]) -> None:
        largest = inspection.largest_value(self._table, message)
        for part in parts:
            part[-4:].view(np.float32)[0] = largest

    def unfit_parts(self, table: np.ndarray, parts: Mapping[int, np.ndarray]) -> dict[int, str]:
        # NumPy's maximum keeps a NaN.
        sizes = {n: float(np.maximum(inspection.largest_value(table, each), _word(each))) for n, each in parts.items()}
        return self._judge(sizes, parts, trusted=False)

    def sign_result(self, result: np.ndarray) -> None:
        result[-4:].view(np.float32)[0] = self.peak

    def unfit_results(self, table_of: Callable[[int], np.ndarray], results: Mapping[int, np.ndarray]) -> dict[int, str]:
        """The faults follow from the bytes alone, so all members find the same."""
        usual = median_low([word for each in results.values() if 0 < (word := _word(each)) < math.inf] or [math.inf])
        faults = {}
        for place, result in results.items():
            size = inspection.largest_value(table_of(place), result)
            if fault := _damage(size, result):
                faults[place] = fault
            elif size > ABSURD * usual:
                faults[place] = f"its values are {size / usual:.2g} times as large as the others'"
        return faults


def _word(part: np.ndarray) -> float:
    return float(np.frombuffer(part[-4:].tobytes(), np.float32)[0])


def _damage(size: float, message: np.ndarray) -> str | None:
    dropped, mark = np.frombuffer(message[-wire.TRAILER_BYTES :].tobytes(), np.float32, 2).tolist()
    if math.isnan(size):
        return "it holds positions outside their blocks"
    if size >= _LARGEST:
        return "it holds values that are not finite, or too large to add up"
    if not (0 <= dropped < _MOST_DROPPED and dropped == int(dropped) and math.isfinite(mark)):
        return "its trailer is damaged"
    return None
