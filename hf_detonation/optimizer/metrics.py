"""The figures that a run logs: bytes, the saving, and where the optimizer's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..distributed.channel import sum_bytes
from ..distributed.topology import Topology
from ..distributed.waiting import WAITS
from .schedules.schedule import Schedule

_TOTALS = ("steps", "missed_steps", "bytes_sent", "repairs", "seconds", "wait_seconds", "other_wait_seconds", "saving")


class Meter:
    def __init__(self) -> None:
        self._steps = self._missed_steps = self._bytes_sent = self._repairs = 0
        self._seconds = self._wait_seconds = 0.0
        self._other_wait_seconds = 0.0
        """Between steps: a node that is slow to load data, say, is waited for where tokens are counted."""
        self._waited_at_last_step: float | None = None
        self._saving, self._buffer_bytes = 1.0, 0
        self.predicted_bytes_per_step = 0.0

    @property
    def steps(self) -> int:
        """The steps of the whole run, those that this replica has missed included."""
        return self._steps + self._missed_steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._missed_steps = steps - self._steps

    def predict(self, topology: Topology, schedule: Schedule) -> None:
        """The saving over an fp32 all-reduce in every step. A lone replica reports what two would save."""
        replicas = max(topology.link.size, 2)
        own = sum(exchange.predicted_bytes(replicas) for exchange in schedule.exchanges)
        ours = topology.replica.total(own)
        dense = sum_bytes(4 * sum(param.shape.numel() for param in schedule.params), replicas)
        ours += (buffer_bytes := schedule.buffers.bytes_per_exchange(topology))
        self._saving, self._buffer_bytes = dense * schedule.sync_every / max(ours, 1), buffer_bytes
        self.predicted_bytes_per_step = ours / schedule.sync_every

    @contextmanager
    def measuring(self, topology: Topology, schedule: Schedule, steps: int) -> Iterator[None]:
        """Ends with a collective inside the node, so that reading the figures needs none."""
        if (device := schedule.exchanges[0].device).type == "cuda":
            torch.cuda.synchronize(device)  # or the end of the backward pass would count as our time
        began, bytes_before = time.perf_counter(), topology.link.bytes_sent
        waited_before = sum(exchange.wait_seconds for exchange in schedule.exchanges)
        if self._waited_at_last_step is not None:
            self._other_wait_seconds += WAITS.seconds - self._waited_at_last_step
        yield
        with self.waiting():
            self.tally(topology, schedule, topology.link.bytes_sent - bytes_before)
        if steps and schedule.buffers.bytes_per_exchange(topology) != self._buffer_bytes:
            self.predict(topology, schedule)
        self._waited_at_last_step = WAITS.seconds if steps else None
        self._steps += steps
        self._wait_seconds += sum(exchange.wait_seconds for exchange in schedule.exchanges) - waited_before
        self._seconds += time.perf_counter() - began

    def tally(self, topology: Topology, schedule: Schedule, bytes_sent: int = 0) -> None:
        sent, repairs = zip(*topology.replica.gather_numbers([bytes_sent, schedule.repairs]), strict=True)
        self._bytes_sent += sum(sent)
        self._repairs += max(repairs)
        schedule.repairs = 0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._wait_seconds += time.perf_counter() - began

    def metrics(self) -> dict[str, float]:
        return {
            "bytes_sent": self._bytes_sent,
            "bytes_per_step": self._bytes_sent / max(self._steps, 1),
            "saving_over_dense": self._saving,
            "compress_seconds": self._seconds - self._wait_seconds,
            "wait_seconds": self._wait_seconds + self._other_wait_seconds,
            "drift_repairs": self._repairs,
        }

    def state_dict(self) -> dict[str, float]:
        return {name: getattr(self, f"_{name}") for name in _TOTALS}

    def load_state_dict(self, state: dict[str, float]) -> None:
        for name in _TOTALS:
            setattr(self, f"_{name}", state.get(name, getattr(self, f"_{name}")))
