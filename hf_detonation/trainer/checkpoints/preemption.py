"""Under a launcher, turns a stop signal on any process into a step at which all know to stop."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ...distributed.channel import Transfer
from ...distributed.sigterm import Sigterm
from ...distributed.topology import Topology

_DIE_WITH_PARENT = 1


class Preemption:
    """In an open run only the signalled node leaves, which the optimizer sees to."""

    def __init__(self, topology: Topology) -> None:
        self._topology, self.sigterm = topology, Sigterm()
        self.agreed = False
        self._polls: list[Transfer] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.sigterm.watch()
        try:
            yield
        finally:
            self.sigterm.release()

    def start_poll(self) -> None:
        """Has any process got the signal? Once per step, on every process. It waits only for this replica."""
        if not self._topology.link.whole_nodes:
            here = torch.tensor([self._topology.replica.anywhere(self.sigterm.received)], device="cpu")
            self._polls.append(self._topology.link.start_gather(here.to(torch.uint8)))

    def finish_polls(self, leave: int) -> None:
        """Wait for the answers to all polls but the last `leave`."""
        while len(self._polls) > leave:
            self.agreed |= bool(self._polls.pop(0).wait().any())


def shelter_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    """The launcher signals a whole process group, and a data loader whose workers die fails before the save."""
    os.setpgid(0, 0)
    if sys.platform == "linux":  # or it would keep a killed process's connections open, and the others would wait
        ctypes.CDLL(None).prctl(_DIE_WITH_PARENT, signal.SIGKILL)
    if own_start is not None:
        own_start(worker)
