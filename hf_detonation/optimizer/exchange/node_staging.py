"""How one bucket goes through the stages in an open run, where an owner may vanish or be sick.

Each stage is a round, so all members know whose results count. The ranges that are left without one are dealt among the
other owners, and go through both stages again. So the loss of an owner costs its error memory, and no part of the step.

In place of a checksum, a part's trailer ends with the largest value in its sender's whole message, so that all owners
leave out the same sick nodes. A result's ends with the largest such value that its owner has ever let through.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median_low

import numpy as np

from ...compression import inspection, wire
from ...compression.stages import Merger, Ranges, Seats, runs_in
from ...compression.stages.ranges import apart, table_of
from ...distributed.agreement import text_checksum
from ...distributed.waiting import NoAnswer
from ...elastic.gateway.screening import ABSURD, Screening, damage
from ...elastic.gateway.staged_rounds import MERGED, Merged, Stages, Turn
from ...elastic.protocol.roster import Member

TOLD_BYTES = wire.TRAILER_BYTES - 4
"""A message ends with the first two words of a trailer."""


class NodeStages:
    """Of the gateway. `table` describes the records of a node's message, and `screening` judges the parts."""

    def __init__(self, table: np.ndarray, notes_bytes: int, merger: Merger, screening: Screening) -> None:
        self._table, self._runs, self._notes_bytes, self.merger = table, runs_in(table), notes_bytes, merger
        merged = table_of(self._runs, merged=True)
        self.merged_screening, self._screening = Screening(merged), screening
        self._merged_bytes = int((merged[:, 0] * merged[:, 1]).sum()) + notes_bytes + TOLD_BYTES
        self._ranges: Ranges | None = None
        self._is_spoilt = False

    def ranges_among(self, seats: Seats) -> Ranges:
        self._ranges = Ranges.of(self._runs, self._notes_bytes, seats)
        return self._ranges

    def stages(self, message: np.ndarray, members: Sequence[Member], own: str, ranges: Ranges) -> Stages:
        merged, reports, faults = np.zeros(self._merged_bytes, np.uint8), list[wire.Report](), dict[str, str]()
        largest = np.array([inspection.largest_value(self._table, message)], np.float32)
        trailer = np.concatenate([message[-TOLD_BYTES:], largest.view(np.uint8)])
        everyone = owners = [each.id for each in members]
        while True:
            parts = apart(ranges.cut(message, self._notes_in(message), trailer), ranges.part_sizes)
            place = owners.index(own) if own in owners else None
            expected = {} if place is None else dict.fromkeys(everyone, len(parts[place]))
            arrived = yield Turn(dict(zip(owners, parts, strict=True)), expected)
            result = {}
            if place is not None:
                arrived[own] = parts[place]
                sent = {node: arrived[node] for node in everyone if node in arrived}
                result[own] = self._merge(ranges, place, sent, faults, remember=not reports)
            sizes = dict(zip(owners, ranges.result_sizes, strict=True))
            arrived = result | (yield Turn(dict.fromkeys(everyone, result[own]) if result else {}, sizes))
            results = {place: arrived[node] for place, node in enumerate(owners) if node in arrived}
            unfit = _screen_results(ranges, results)
            faults |= {owners[place]: fault for place, fault in unfit.items()}
            self._is_spoilt |= place in unfit
            results = {place: each for place, each in results.items() if place not in unfit}
            reports.append(ranges.join(results, merged, self._notes_in(merged)))
            if len(results) == len(owners):
                break
            if not results:
                raise NoAnswer(
                    f"No node has merged the payloads to any use: {next(iter(unfit.values()), 'all are gone')}."
                )
            ranges, owners = ranges.left_to(results), [owners[place] for place in results]
        merged[-TOLD_BYTES:].view(np.float32)[:] = np.max(reports, axis=0)
        return Merged(f"{MERGED} {text_checksum(' '.join(owners))}", merged, faults)

    def _merge(
        self, ranges: Ranges, place: int, parts: Mapping[str, np.ndarray], faults: dict[str, str], remember: bool
    ) -> np.ndarray:
        table = ranges.table_of(place, merged=False)
        # NumPy's maximum keeps a NaN.
        sizes = {n: float(np.maximum(inspection.largest_value(table, each), _word(each))) for n, each in parts.items()}
        faults |= (unfit := self._screening.judge(sizes, {node: each[:-4] for node, each in parts.items()}, False))
        if len(unfit) == len(parts):
            raise NoAnswer(f"No node has sent a payload that can be used: {next(iter(unfit.values()))}.")
        if remember and self._is_spoilt:
            self._is_spoilt = False
            self.merger.forget()
        rows = np.stack([each for node, each in parts.items() if node not in unfit])
        result = self.merger.merge(ranges, place, rows, remember)
        result[-4:].view(np.float32)[0] = self._screening.peak
        return result

    def _notes_in(self, message: np.ndarray) -> np.ndarray:
        return message[-TOLD_BYTES - self._notes_bytes : -TOLD_BYTES]


def _screen_results(ranges: Ranges, results: Mapping[int, np.ndarray]) -> dict[int, str]:
    """By owner, what is wrong. This follows from the bytes alone, so all members find the same."""
    usual = median_low([word for each in results.values() if 0 < (word := _word(each)) < math.inf] or [math.inf])
    faults = {}
    for place, result in results.items():
        size = inspection.largest_value(ranges.table_of(place, merged=True), result)
        if fault := damage(size, result[:-4]):
            faults[place] = fault
        elif size > ABSURD * usual:
            faults[place] = f"its values are {size / usual:.2g} times as large as the others'"
    return faults


def _word(part: np.ndarray) -> float:
    return float(np.frombuffer(part[-4:].tobytes(), np.float32)[0])
