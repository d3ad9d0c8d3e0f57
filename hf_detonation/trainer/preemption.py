"""Turns SIGTERM on any process into a step at which all know to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..distributed.channel import Transfer
from ..distributed.topology import Topology

EXIT_CODE = 128 + signal.SIGTERM


class Preemption:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._signalled = self.agreed = False
        self._polls: list[Transfer] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # no other may handle signals
            yield
            return
        process = os.getpid()

        def handle(number: int, frame: Any) -> None:
            if os.getpid() != process:  # a forked child inherits this, and must still be able to end
                os._exit(EXIT_CODE)
            self._signalled = True
            if callable(before):
                before(number, frame)

        before = signal.signal(signal.SIGTERM, handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)

    def start_poll(self) -> None:
        """Has any process got the signal? Once per step, on every process. It waits only for this replica."""
        here = self._topology.replica.anywhere(self._signalled)
        self._polls.append(self._topology.link.start_gather(torch.tensor([here], dtype=torch.uint8, device="cpu")))

    def finish_polls(self, leave: int) -> None:
        """Wait for the answers to all polls but the last `leave`."""
        while len(self._polls) > leave:
            self.agreed |= bool(self._polls.pop(0).wait().any())


def shelter_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    """The launcher signals a whole process group, and a data loader whose workers die fails before the save."""
    os.setpgid(0, 0)
    if own_start is not None:
        own_start(worker)
