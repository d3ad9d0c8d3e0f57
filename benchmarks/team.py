"""The processes of one run on a `Network`, which take as many steps as they are told to, and otherwise sleep."""

import itertools
import re
import time
from pathlib import Path
from typing import NamedTuple

import network
from ranks import CONTEXT, become, calm_gloo

_PORTS = itertools.count(20000)
_PATIENCE_SECONDS = 600
_QUIET_SECONDS = 0.25  # more than the longest round trip
_IDLE_BYTES = 3000  # an open run's heartbeats never stop


class Stretch(NamedTuple):
    seconds: list[float]
    """Of each step, on average over the processes."""
    bytes_sent: int
    """By a node, on average."""
    memory_bytes: int
    """The highest rise of the resident set so far, summed over the first node."""


class Team:
    """`function(pause, *args)` runs on each process, and calls `pause()` before its first step and after each."""

    def __init__(self, net, nodes, shards, function, *args):
        self._shards, self._pipes, self._workers, port = shards, [], [], next(_PORTS)
        self._nodes = net.holders[:nodes]
        for rank in range(nodes * shards):
            ours, theirs = CONTEXT.Pipe()
            place = net.holders[rank // shards], (rank, nodes, shards, port)
            self._workers.append(CONTEXT.Process(target=_work, args=(*place, theirs, function, args), daemon=True))
            self._workers[-1].start()
            self._pipes.append(ours)
        self._hear()

    def __enter__(self):
        return self

    def __exit__(self, *unused):
        for worker in self._workers:
            worker.kill()
            worker.join()

    def take(self, steps, skip=0):
        """The first `skip` steps do not count: they refill the pipeline of an exchange in the background."""
        sent = -self._bytes_sent()
        for pipe in self._pipes:
            pipe.send(steps + skip)
        marks, peaks = zip(*self._hear(), strict=True)
        times = [sum(own[step] for own in marks) / len(marks) for step in range(skip, skip + steps + 1)]
        sent = round((sent + self._bytes_when_quiet()) * steps / (steps + skip))
        return Stretch(
            [after - before for before, after in itertools.pairwise(times)], sent, sum(peaks[: self._shards])
        )

    def _bytes_when_quiet(self):
        """A delayed exchange is still under way when its step ends."""
        while True:
            sent = self._bytes_sent()
            time.sleep(_QUIET_SECONDS)
            if self._bytes_sent() - sent < _IDLE_BYTES:
                return self._bytes_sent()

    def _bytes_sent(self):
        return sum(map(network.bytes_sent, self._nodes)) / len(self._nodes)

    def _hear(self):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for pipe in self._pipes:
            while not pipe.poll(1):
                if time.monotonic() > deadline or not all(worker.is_alive() for worker in self._workers):
                    raise RuntimeError("A process of the benchmark failed or hung; its error is above.")
        return [pipe.recv() for pipe in self._pipes]


def _work(holder, place, pipe, function, args):
    network.enter(holder)
    become(*place, network.address_of(0), network.INTERFACE)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, marks, left = _memory("VmRSS"), [], 0

    def pause():
        nonlocal left
        marks.append(time.perf_counter())
        if not left:
            pipe.send((marks, _memory("VmHWM") - before))
            left = pipe.recv()
            marks[:] = [time.perf_counter()]
        left -= 1

    calm_gloo()
    function(pause, *args)


def _memory(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
