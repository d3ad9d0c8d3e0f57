"""Under a launcher, turns a stop signal on any process into a step at which all know to stop."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable

import torch

from ...distributed.channel import Transfer
from ...distributed.sigterm import Sigterm
from ...distributed.topology import Topology

_DIE_WITH_PARENT = 1


class Preemption:
    """Polls the processes once per step. `agreed` turns true on all of them at the same step."""

    def __init__(self, topology: Topology, sigterm: Sigterm) -> None:
        self._topology, self._sigterm = topology, sigterm
        self.agreed = False
        self._polls: list[Transfer] = []

    def start_poll(self) -> None:
        """Ask whether any process has got the signal. Every process calls this, and waits only for its replica."""
        here = torch.tensor([self._topology.replica.anywhere(self._sigterm.received)], device="cpu")
        self._polls.append(self._topology.link.start_gather(here.to(torch.uint8)))

    def finish_polls(self, leave: int) -> None:
        """Wait for the answers to all polls but the last `leave`."""
        while len(self._polls) > leave:
            self.agreed |= bool(self._polls.pop(0).wait().any())


def shelter_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    """Take a loader's worker out of the process group that a launcher signals, or it would die before the save."""
    os.setpgid(0, 0)
    if sys.platform == "linux":  # or it would keep a killed process's connections open, and the others would wait
        ctypes.CDLL(None).prctl(_DIE_WITH_PARENT, signal.SIGKILL)
    if own_start is not None:
        own_start(worker)
