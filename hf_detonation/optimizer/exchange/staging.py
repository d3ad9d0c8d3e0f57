"""What an exchange needs to merge its buckets in stages, and how one bucket goes through them under a launcher."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compression import inspection, wire
from ...compression.buckets import Bucket
from ...compression.kernels import host_kernel
from ...compression.kernels.contract import Kernel
from ...compression.stages import Merger, Ranges, Seats, bytes_of, runs_in
from ...compression.stages.ranges import apart
from ...distributed.agreement import text_checksum
from ...distributed.channel import Channel, Transfer
from ...distributed.run import current_run
from ...distributed.topology import Topology
from ...distributed.waiting import waiting_for
from ...replicators import BucketReplicator

_PARTING_SECONDS = 10.0


@dataclass(frozen=True)
class Staging:
    """Of one optimizer."""

    chosen: bool | None
    """The user's `merge_in_stages`."""
    errors: MutableMapping[str, Tensor]
    """The error memory of the blocks that this process owns."""
    kernel: Callable[[], Kernel]
    """For the host."""
    trained: Sequence[bool]
    """Which of the optimizer's parameters are. A bucket knows them only by their places among those."""
    second_link: Callable[[], Channel]
    """Connects the link again, for the results. Every process must call it."""

    @classmethod
    def of(
        cls,
        settings: Mapping[str, Any],
        errors: MutableMapping[str, Tensor],
        trained: Sequence[bool],
        topology: Topology,
    ) -> "Staging":
        def second_link() -> Channel:
            return current_run().connect_lane(topology, settings["timeout_seconds"], "results").link

        # A gateway merges for all the processes of its node.
        threads = topology.replica.size if topology.link.whole_nodes else 1
        return cls(
            settings["merge_in_stages"], errors, cache(partial(host_kernel, threads)), trained, cache(second_link)
        )

    def merger(self, replicator: BucketReplicator, identity: Any) -> Merger:
        """A loaded error memory is taken up by the bucket of the same `identity`."""
        assert replicator.merge is not None
        return Merger(self.kernel(), replicator.merge, self.errors, text_checksum(repr((self.trained, identity))))


class StagedBucket:
    """A thread merges and passes on each range as it arrives, so that `delay` hides both stages behind a step."""

    def __init__(
        self, bucket: Bucket[Any], notes_bytes: int, link: Channel, second_link: Channel, merger: Merger
    ) -> None:
        self._merged_bytes = wire.payload_bytes(bytes_of(bucket.parts)[1]) + notes_bytes
        self._link, self._second_link, self.merger = link, second_link, merger
        runs = runs_in(run for part in bucket.parts for run in inspection.runs_of(part))
        self._ranges = Ranges.of(runs, notes_bytes, Seats.full(link.size))
        self.bytes_sent = self._ranges.bytes_sent_by(link.index)

    def start(self, payload: Tensor) -> Transfer:
        ranges, link, raw = self._ranges, self._link, payload.numpy()
        parts = ranges.cut(raw, self._notes_in(raw), raw[-wire.TRAILER_BYTES :])
        for part in apart(parts, ranges.part_sizes):
            wire.seal(part)
        own = [ranges.part_sizes[link.index]] * link.size
        first = link.start_all_to_all(torch.from_numpy(parts).split(ranges.part_sizes), own)
        link.bytes_sent += ranges.result_sizes[link.index] * (link.size - 1)
        return _Staged(link.peers, _worker(os.getpid()).submit(lambda: self._pass_on(first)), self._join)

    def _pass_on(self, first: Transfer) -> Transfer | Exception:
        """An error of the link is raised. One in the parts is given."""
        assert first.work is not None
        first.work.wait()
        ranges, link, parts = self._ranges, self._second_link, first.result.view(self._link.size, -1)
        failure = None
        try:
            wire.read_gathered(parts)
            wire.seal(result := self.merger.merge(ranges, link.index, parts.numpy()))
        except Exception as error:
            # The others get a result that fails its checksum. Without one, they would take the next bucket's for it.
            failure, result = error, np.zeros(ranges.result_sizes[link.index], np.uint8)
        second = link.start_all_to_all([torch.from_numpy(result)] * link.size, ranges.result_sizes)
        if failure is not None:
            with suppress(RuntimeError):
                second.wait()  # a message that nobody holds is never sent
        return failure or second

    def _join(self, whole: Tensor) -> Tensor:
        results = dict(enumerate(apart(whole.numpy(), self._ranges.result_sizes)))
        for replica, result in results.items():
            wire.check_seal(result, replica)
        merged = np.zeros(self._merged_bytes, np.uint8)
        merged[-wire.TRAILER_BYTES : -4].view(np.float32)[:] = self._ranges.join(
            results, merged, self._notes_in(merged)
        )
        return torch.from_numpy(merged)[None]

    def _notes_in(self, payload: np.ndarray) -> np.ndarray:
        return payload[-wire.TRAILER_BYTES - self._ranges.notes_bytes : -wire.TRAILER_BYTES]


class _BothStages:
    """Stands where a `torch.distributed.Work` would."""

    def __init__(self, second: "Future[Transfer | Exception]") -> None:
        self._second = second

    def is_completed(self) -> bool:
        if not self._second.done() or self._second.exception():
            return self._second.done()
        return not isinstance(second := self._second.result(), Transfer) or second.has_arrived()

    def wait(self) -> Tensor | Exception:
        second = self._second.result()
        return second.wait() if isinstance(second, Transfer) else second


class _Staged(Transfer):
    work: _BothStages

    def __init__(self, peers: str, second: "Future[Transfer | Exception]", join: Callable[[Tensor], Tensor]) -> None:
        super().__init__(peers, _BothStages(second), torch.empty(0, device="cpu"), torch.device("cpu"))
        self._join = join

    def wait(self) -> Tensor:
        with waiting_for(self.peers):
            results = self.work.wait()
        if isinstance(results, Exception):
            raise results
        return self._join(results)

    def is_merged(self) -> bool:
        return True


class _Worker:
    """One for all optimizers of a process, since their collectives must start in the same order everywhere."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._latest: list[Future[Any]] = []
        # A daemon: a process that fails must not wait for the other nodes as it ends.
        threading.Thread(target=self._keep_working, name="hf_detonation merging", daemon=True).start()
        atexit.register(self._part)

    def submit(self, job: Callable[[], Any]) -> "Future[Any]":
        self._latest = [Future()]
        self._jobs.put((job, self._latest[0]))
        return self._latest[0]

    def _keep_working(self) -> None:
        while True:
            job, outcome = self._jobs.get()
            try:
                outcome.set_result(job())
            except Exception as error:
                outcome.set_exception(error)
            del job, outcome

    def _part(self) -> None:
        """A thread that returns from gloo while Python shuts down aborts the process."""
        wait(self._latest, 0.5 if hasattr(sys, "last_value") else _PARTING_SECONDS)


@cache
def _worker(process_id: int) -> _Worker:
    """A forked child has none of its parent's threads."""
    return _Worker()
