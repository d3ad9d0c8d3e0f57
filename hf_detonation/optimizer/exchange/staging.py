"""Merging in stages, for both kinds of run: the turns that one member takes, whatever link carries them.

In the first turn each owner gets its part of every message, and in the second all get each owner's result. All members
learn whose results count. Where a link goes on without an owner, that one's range is dealt among the other owners, and
goes through both turns again. So the loss of an owner costs its error memory, and no part of the step.
"""

from collections.abc import Callable, Generator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from ...compression import wire
from ...compression.kernels import host_kernel
from ...compression.kernels.contract import Kernel
from ...compression.stages import Merger, Ranges, Seats
from ...compression.stages.kinds import Runs
from ...compression.stages.ranges import apart
from ...distributed.agreement import text_checksum
from ...distributed.link import Merged, Route, Stages, Turn, Turns
from ...distributed.topology import Topology
from ...distributed.waiting import NoAnswer
from ...replicators import BucketReplicator

_Bodies = dict[int, np.ndarray]


@dataclass(frozen=True)
class Staging:
    """What all exchanges of one optimizer share to merge in stages."""

    chosen: bool | None
    """The user's `merge_in_stages`."""
    errors: MutableMapping[str, Tensor]
    """The error memory of the blocks that this process owns."""
    kernel: Callable[[], Kernel]
    """For the host."""
    trained: Sequence[bool]
    """Which of the optimizer's parameters are. A bucket knows them only by their places among those."""

    @classmethod
    def of(
        cls,
        settings: Mapping[str, Any],
        errors: MutableMapping[str, Tensor],
        trained: Sequence[bool],
        topology: Topology,
    ) -> "Staging":
        kernel = cache(partial(host_kernel, topology.link.member.size))  # one process merges for its whole member
        return cls(settings["merge_in_stages"], errors, kernel, trained)

    def merger(self, replicator: BucketReplicator, identity: Any) -> Merger:
        """Give a bucket its merger, which takes up the loaded error memory of the same `identity`."""
        assert replicator.merge is not None
        return Merger(self.kernel(), replicator.merge, self.errors, text_checksum(repr((self.trained, identity))))


class StagedBucket:
    """Takes one bucket's messages through the stages. `runs` describe their records."""

    def __init__(self, runs: Runs, route: Route, merger: Merger) -> None:
        self._runs, self._route, self._screen, self.merger = runs, route, route.screen, merger
        self._ranges: Ranges | None = None
        self._is_spoilt = False
        """Whether this owner's last result was unfit, so that its error memory may be too."""

    def among(self, seats: Seats, own: int) -> Stages:
        """Give the stages of one exchange, for the member of that index."""
        if self._ranges is None or self._ranges.seats != seats:
            self._ranges = Ranges.of(self._runs, self._route.notes_bytes, seats)
        ranges = self._ranges
        return Stages(partial(self._turns, ranges, own), ranges.result_sizes, ranges.bytes_sent_by(own))

    def _turns(self, ranges: Ranges, own: int, message: np.ndarray) -> Turns:
        merged, reports, faults = np.zeros(self._route.merged_bytes, np.uint8), list[wire.Report](), dict[int, str]()
        everyone = owners = list(range(len(ranges.seats.taken)))
        while True:
            result = yield from self._first_turn(ranges, owners, own, everyone, message, faults, remember=not reports)
            sizes = dict(zip(owners, ranges.result_sizes, strict=True))
            arrived = result | (yield Turn(dict.fromkeys(everyone, result[own]) if result else {}, sizes))
            results = {place: arrived[owner] for place, owner in enumerate(owners) if owner in arrived}
            unfit = self._screen.unfit_results(partial(ranges.table_of, merged=True), results)
            faults |= {owners[place]: fault for place, fault in unfit.items()}
            self._is_spoilt |= any(owners[place] == own for place in unfit)
            results = {place: each for place, each in results.items() if place not in unfit}
            reports.append(ranges.join(results, merged, self._notes_in(merged)))
            if len(results) == len(owners):
                break
            if not results:
                raise NoAnswer(
                    f"No node has merged the payloads to any use: {next(iter(unfit.values()), 'all are gone')}."
                )
            ranges, owners = ranges.left_to(results), [owners[place] for place in results]
        merged[-wire.TRAILER_BYTES : -4].view(np.float32)[:] = np.max(reports, axis=0)
        return Merged(merged, owners, faults)

    def _first_turn(
        self,
        ranges: Ranges,
        owners: Sequence[int],
        own: int,
        everyone: Sequence[int],
        message: np.ndarray,
        faults: dict[int, str],
        remember: bool,
    ) -> Generator[Turn, _Bodies, _Bodies]:
        """Send the owners their parts. It ends with this member's result, if that is an owner, and adds to `faults`."""
        parts = apart(ranges.cut(message, self._notes_in(message), message[-wire.TRAILER_BYTES :]), ranges.part_sizes)
        self._screen.sign_parts(message, parts)
        bodies = dict(zip(owners, parts, strict=True))
        arrived = yield Turn(bodies, dict.fromkeys(everyone, len(bodies[own])) if own in bodies else {})
        if own not in bodies:
            return {}
        place, arrived = owners.index(own), dict(sorted((arrived | {own: bodies[own]}).items()))
        faults |= (unfit := self._screen.unfit_parts(ranges.table_of(place, merged=False), arrived))
        if len(unfit) == len(arrived):
            raise NoAnswer(f"No node has sent a payload that can be used: {next(iter(unfit.values()))}.")
        if remember and self._is_spoilt:
            self._is_spoilt = False
            self.merger.forget()
        rows = np.stack([part for member, part in arrived.items() if member not in unfit])
        self._screen.sign_result(result := self.merger.merge(ranges, place, rows, remember))
        return {own: result}

    def _notes_in(self, message: np.ndarray) -> np.ndarray:
        return message[-wire.TRAILER_BYTES - self._route.notes_bytes : -wire.TRAILER_BYTES]
