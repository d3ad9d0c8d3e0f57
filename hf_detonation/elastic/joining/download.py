"""Brings bytes from other nodes, from several at once. A **pull** asks one node for a few ranges of them."""

import hashlib
import math
import time
from bisect import insort
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..protocol.peer import Header

if TYPE_CHECKING:
    from ..protocol.history import Body

_LEAST_PULL_BYTES, _MOST_PULL_BYTES, _MOST_RANGES = 1 << 14, 1 << 22, 64
_PULLS_IN_WINDOW, _MOST_WINDOW_BYTES = 4, 1 << 25
LEAST_QUEUE_SECONDS = 0.02
_QUEUES_IN_PERIOD, _STRETCH_SECONDS = 16, 1.0
Holder = TypeVar("Holder", bound=Hashable)
"""Stands for another node."""


@dataclass(eq=False)
class Download:
    """Bytes that other nodes know by this `name`. They go to the file at `path`, or else to `data`."""

    name: str | int
    size: int
    rank: float = 0
    """The lowest is fetched first."""
    holder: Hashable | None = None
    """The only node that has them, if there is just one."""
    path: Path | None = None
    received: int = 0
    lacking: set[Hashable] = field(default_factory=set)
    """The nodes that have said that they do not have them."""

    def __post_init__(self) -> None:
        self.data = np.empty(0 if self.path else self.size, np.uint8)
        self.unasked = deque([(0, self.size)] if self.size else [])
        self.digest = hashlib.sha256()
        """Of a file, which comes in order from its one holder."""

    @property
    def is_whole(self) -> bool:
        return self.received == self.size

    def put(self, offset: int, part: np.ndarray) -> None:
        if self.path is None:
            self.data[offset : offset + len(part)] = part
        else:
            with self.path.open("ab") as file:
                file.write(part.data)
            self.digest.update(part.data)
        self.received += len(part)


class _Pull(NamedTuple):
    ranges: list[tuple[Download, int, int]]
    asked_at: float
    received: int
    received_at: float
    """What had come from that node when this was asked for, and by when."""


class _Window:
    """Keeps on the way from one node what the path can carry in two round trips, and a short queue."""

    def __init__(self) -> None:
        self.pulls: dict[int, _Pull] = {}
        self.bytes_on_way = self.received = 0
        self.received_at = self.round_trip_seconds = self._rates_since = 0.0
        self._best_rates = [0.0, 0.0]
        """Of this period and of the one before, so that neither a burst nor the run's exchange sets the size."""

    def size(self, queue_seconds: float) -> int:
        nbytes = max(self._best_rates) * (2 * self.round_trip_seconds + queue_seconds)
        return int(min(max(nbytes, _PULLS_IN_WINDOW * _LEAST_PULL_BYTES), _MOST_WINDOW_BYTES))

    def add(self, number: int, ranges: list[tuple[Download, int, int]], now: float) -> None:
        self.received_at = self.received_at if self.pulls else now
        self.pulls[number] = _Pull(ranges, now, self.received, self.received_at)
        self.bytes_on_way += sum(length for *_, length in ranges)

    def settle(self, number: int, nbytes: int, held_seconds: float, queue_seconds: float, now: float) -> _Pull:
        pull = self.pulls.pop(number)
        self.bytes_on_way -= sum(length for *_, length in pull.ranges)
        self.received, self.received_at = self.received + nbytes, now
        if now - self._rates_since > _QUEUES_IN_PERIOD * (queue_seconds + self.round_trip_seconds):
            self._best_rates, self._rates_since = [0.0, self._best_rates[0]], now
        rate = (self.received - pull.received) / max(now - pull.received_at, 1e-4)
        self._best_rates[0] = max(self._best_rates[0], rate)
        trip = max(1e-4, now - pull.asked_at - held_seconds)
        self.round_trip_seconds = min(self.round_trip_seconds or trip, trip)
        return pull


class Downloads(Generic[Holder]):
    """Shares the downloads among the nodes that have them, by how fast each gives. `send` takes a node and a pull."""

    def __init__(self, send: Callable[[Holder, dict[str, Any]], None]) -> None:
        self.queue_seconds = LEAST_QUEUE_SECONDS
        """More keeps the link fuller, and makes the run's payloads wait longer."""
        self.busy_seconds = 0.0
        """For how long something has been on its way."""
        self._send, self._waiting, self._windows = send, list[Download](), dict[Holder, _Window]()
        self._pulls, self._counted_until = 0, 0.0
        self._stretch, self._best_rate = (0, 0.0), 0.0

    @property
    def bytes_per_second(self) -> float:
        """The most that has come from all nodes together in a busy second."""
        nbytes, seconds = self._stretch
        return self._best_rate or max(nbytes, 1) / max(seconds, 1e-3)

    @property
    def round_trip_seconds(self) -> float:
        return max((each.round_trip_seconds for each in self._windows.values()), default=0.0)

    @property
    def waiting_since(self) -> float:
        """When the node that has been silent for longest was last heard, if any owes an answer."""
        return min((each.received_at for each in self._windows.values() if each.pulls), default=math.inf)

    def add(self, download: Download) -> None:
        if download.unasked:
            insort(self._waiting, download, key=lambda each: each.rank)

    def ask(self, peers: Collection[Holder]) -> None:
        """Fill these nodes' windows. What others were asked for is asked for again, or given up if only they had it."""
        for peer in self._windows.keys() - set(peers):
            for pull in self._windows.pop(peer).pulls.values():
                self._put_back(pull.ranges)
        self._waiting = [each for each in self._waiting if each.holder is None or each.holder in peers]
        while sum(map(self._pull_from, peers)):
            pass

    def take(self, peer: Holder, header: Header, body: np.ndarray) -> None:
        """Take an answer. Raises `ValueError` if it is not what was asked for."""
        if (window := self._windows.get(peer)) is None or header["pull"] not in window.pulls:
            return
        self._count(len(body), now := time.monotonic())
        pull, start = window.settle(header["pull"], len(body), float(header["held"]), self.queue_seconds, now), 0
        for (download, offset, length), is_there in zip(pull.ranges, header["there"], strict=True):
            if not is_there:
                download.lacking.add(peer)
                self._put_back([(download, offset, length)])
            elif (start := start + length) > len(body):
                raise ValueError("a part is cut short")
            else:
                download.put(offset, body[start - length : start])

    def _count(self, nbytes: int, now: float) -> None:
        seconds, self._counted_until = now - self._counted_until, now
        self.busy_seconds += seconds
        nbytes, seconds = self._stretch = self._stretch[0] + nbytes, self._stretch[1] + seconds
        if seconds >= _STRETCH_SECONDS:
            self._stretch, self._best_rate = (0, 0.0), max(self._best_rate, nbytes / seconds)

    def _put_back(self, ranges: Iterable[tuple[Download, int, int]]) -> None:
        for download, offset, length in (each for each in ranges if each[0].holder is None):
            download.unasked.append((offset, length))
            if len(download.unasked) == 1:
                self.add(download)

    def _pull_from(self, peer: Holder) -> bool:
        window, ranges = self._windows.setdefault(peer, _Window()), list[tuple[Download, int, int]]()
        if window.bytes_on_way >= (size := window.size(self.queue_seconds)):
            return False
        left = min(size // _PULLS_IN_WINDOW, _MOST_PULL_BYTES)
        for download in (each for each in self._waiting if each.holder in (None, peer) and peer not in each.lacking):
            offset, length = download.unasked.popleft()
            if length > left:
                download.unasked.appendleft((offset + left, length - left))
            ranges.append((download, offset, min(length, left)))
            if (left := left - length) <= 0 or len(ranges) == _MOST_RANGES:
                break
        if not ranges:
            return False
        self._waiting, now = [each for each in self._waiting if each.unasked], time.monotonic()
        self._counted_until = now if self.waiting_since == math.inf else self._counted_until
        self._pulls += 1
        window.add(self._pulls, ranges, now)
        self._send(peer, {"pull": self._pulls, "ranges": [[each.name, *rest] for each, *rest in ranges]})
        return True


def answer_pull(
    pull: Header, came: float, find: Callable[[Any], "Body | None"]
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Give the header and the bodies of the answer to a pull that `came` at that time. `find` looks up a name."""
    if sum(whole_number(length, 1) for *_, length in pull["ranges"]) > _MOST_PULL_BYTES:
        raise ValueError("too much is asked for")
    found = [(find(name), whole_number(offset), length) for name, offset, length in pull["ranges"]]
    bodies = [part for body, offset, length in found if body is not None for part in body.read(offset, length)]
    there = [body is not None for body, *_ in found]
    return {"pull": pull["pull"], "there": there, "held": time.monotonic() - came}, bodies


def whole_number(value: Any, least: int = 0, most: int = 1 << 62) -> int:
    """Check a number that another node has sent."""
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{value!r} is out of range")
    return value
