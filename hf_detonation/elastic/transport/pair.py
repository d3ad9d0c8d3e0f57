"""Keeps two nodes connected by the best path that works: direct, dialled by either, or else through the relay.

Both sides try all ways at once. Of the connections that succeed, the side whose id sorts first chooses one and gives
it a number; the connections for large messages then go the same way. A path that breaks or falls silent is replaced,
and so is a relayed one when a direct one appears. No message is lost by that.
"""

import asyncio
import struct
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from . import sockets
from .addresses import Address
from .meter import Meter
from .streams import Chunk, Outbox
from .traffic import Traffic

BEAT_SECONDS = 1.0
REDIALLING_SECONDS = 3.0
"""A path that is silent for so long gives way to a new one, if one can be made. A try that takes so long gets another
beside it: a NAT may have forgotten its connection, and a side that only waits for an answer never learns of that."""
STALLED_SECONDS = 30.0
"""A path on which large messages get no further for so long is closed. Its successor gets twice the time."""
# The pauses between two tries of one way: the first, the longest without a path, and the longest beside a relayed one.
_FIRST_PAUSE, _LONGEST_URGENT_PAUSE, _LONGEST_PAUSE = 0.1, 1.0, 30.0
# Each address has this lead over the next, and the first has four times that over the relay.
_LEAD_SECONDS = 0.05
_NUMBER = struct.Struct("<Q")

RELAY = None
Way = Address | None


class Dialler(Protocol):
    def addresses_of(self, node: str) -> list[Address]:
        """Where that node may listen, the likeliest first."""

    async def dial(self, way: Way, own: str, other: str, path: int) -> sockets.Socket:
        """A connection for the large messages of that path; or with 0, the first of a new path."""


@dataclass(eq=False)
class _Path:
    number: int
    ways: list[Way]
    """How this side dials more connections. It has none if the other side does."""
    is_open: bool = True
    tasks: set["asyncio.Task[Any]"] = field(default_factory=set)
    dialled: int = 0

    def close(self) -> None:
        self.is_open = False
        for task in self.tasks - {asyncio.current_task()}:
            task.cancel()


@dataclass
class _Tries:
    task: "asyncio.Task[None] | None" = None
    """The newest, until it ends."""
    began: float = 0.0
    ended: float = 0.0
    pause: float = 0.0

    def is_due(self, now: float, is_broken: bool) -> bool:
        if self.task is not None:
            return is_broken and now - self.began > REDIALLING_SECONDS
        return now - self.ended >= (min(self.pause, _LONGEST_URGENT_PAUSE) if is_broken else self.pause)


class Pair:
    """It lives on the transport's event loop, which calls `tick` a few times a second."""

    def __init__(self, own: str, other: str, dialler: Dialler, deliver: Callable[[bool, Chunk], None]) -> None:
        self.own, self.other, self._dialler = own, other, dialler
        self.traffic = Traffic(deliver)
        self.on_break: Callable[[], None] = lambda: None
        """Called when the path's first connection has closed."""
        self._path = _Path(0, [], is_open=False)
        self._tries: dict[Way, _Tries] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._beat, self._stalls, self._is_closed = 0.0, 0, False

    @property
    def has_connected(self) -> bool:
        return self._path.number > 0

    @property
    def is_open(self) -> bool:
        return self._path.is_open

    def tick(self) -> None:
        if self._is_closed or self.traffic.has_ended:
            return
        now, path, is_broken = time.monotonic(), self._path, self._is_broken()
        if now - self._beat > BEAT_SECONDS:
            self._beat = now
            self.traffic.send_word()
        stalled_seconds = now - self.traffic.progressed if path.is_open and self.traffic.owes_large else 0.0
        if stalled_seconds > STALLED_SECONDS * 2**self._stalls:
            self._stalls += 1
            path.close()
        while path.is_open and path.ways and path.dialled < self.traffic.connections:
            path.dialled += 1
            self._spawn(self._dial_for_large(path), path)
        direct = self._dialler.addresses_of(self.other) if is_broken or not self.traffic.meter.is_direct else []
        leads: dict[Way, int] = {way: place for place, way in enumerate(direct)}
        for way, lead in (leads | ({RELAY: 4} if is_broken else {})).items():
            tries = self._tries.setdefault(way, _Tries())
            if tries.is_due(now, is_broken):
                tries.task, tries.began = self._spawn(self._try(way, tries, lead * _LEAD_SECONDS)), now

    async def take(self, socket: sockets.Socket, path: int) -> None:
        """Uses a connection that the other side has dialled, until it is of no more use."""
        if not path:
            task = await self._offer(socket, [])
        else:
            task = self._spawn(self._carry_large(socket), self._path) if path == self._path.number else None
        if task is not None:
            await asyncio.wait([task])

    async def close(self) -> None:
        """Tells the other side, if that can be done at once, and drops all else."""
        self._is_closed = True
        self.traffic.end()
        with suppress(TimeoutError):
            async with asyncio.timeout(BEAT_SECONDS):
                while self._path.is_open:
                    await asyncio.sleep(0.01)
        for task in self._tasks:
            task.cancel()
        self.traffic.outboxes = Outbox(), Outbox()  # now, since the collector knows nothing of shared memory

    def _is_broken(self) -> bool:
        return not self._path.is_open or time.monotonic() - self.traffic.heard > REDIALLING_SECONDS

    def _spawn(self, work: Coroutine[Any, Any, None], path: _Path | None = None) -> "asyncio.Task[None]":
        """The work ends with the pair, and with the `path`."""
        task = asyncio.create_task(work)
        for tasks in (self._tasks, *([path.tasks] if path else [])):
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        return task

    async def _try(self, way: Way, tries: _Tries, lead_seconds: float) -> None:
        try:
            await asyncio.sleep(lead_seconds)
            with suppress(*sockets.FAILURES):
                if self._is_broken() or not (way is RELAY or self.traffic.meter.is_direct):
                    await self._offer(await self._dialler.dial(way, self.own, self.other, 0), [way])
        finally:
            if tries.task is asyncio.current_task():
                tries.task, tries.ended = None, time.monotonic()
                tries.pause = min(max(2 * tries.pause, _FIRST_PAUSE), _LONGEST_PAUSE)

    async def _offer(self, socket: sockets.Socket, ways: list[Way]) -> "asyncio.Task[None] | None":
        """Starts a new path with the connection, if it is chosen. Gives the task that then uses it."""
        is_direct, is_kept = ways != [RELAY], False
        try:
            with suppress(*sockets.FAILURES, struct.error):
                is_kept = (number := await self._choose(socket, is_direct)) > self._path.number and not self._is_closed
            if is_kept:
                before, self._path = self._path, _Path(number, ways)
                before.close()
                self.traffic.meter = Meter(is_direct)
                self.traffic.heard = self.traffic.progressed = time.monotonic()
                return self._spawn(self._carry_small(socket, self._path), self._path)
            return None
        finally:
            if not is_kept:
                await sockets.hang_up(socket)

    async def _choose(self, socket: sockets.Socket, is_direct: bool) -> int:
        """The number of the path that the connection is to start, or else 0. Each side tells which it holds broken."""
        await socket.send_bytes(_NUMBER.pack(self._path.number * self._is_broken()) + sockets.PADDING)
        (broken,) = _NUMBER.unpack_from(await sockets.receive(socket, sockets.CONNECTING_SECONDS))
        if self.own > self.other:
            return _NUMBER.unpack(await sockets.receive(socket, sockets.CONNECTING_SECONDS))[0]
        if self._is_broken() or broken == self._path.number or (is_direct and not self.traffic.meter.is_direct):
            return self._path.number + 1
        return 0

    async def _carry_small(self, socket: sockets.Socket, path: _Path) -> None:
        try:
            with suppress(*sockets.FAILURES):
                if self.own < self.other:
                    await socket.send_bytes(_NUMBER.pack(path.number))
                self.traffic.send_word()
                self.tick()
                await self.traffic.carry(socket, large=False)
        finally:
            path.close()
            if path is self._path and not self._is_closed:
                self._tries = {way: tries for way, tries in self._tries.items() if tries.task is not None}
                self.on_break()
                self.tick()
            await sockets.hang_up(socket)

    async def _dial_for_large(self, path: _Path) -> None:
        try:
            with suppress(*sockets.FAILURES):
                await self._carry_large(await self._dialler.dial(path.ways[0], self.own, self.other, path.number))
        finally:
            path.dialled -= 1

    async def _carry_large(self, socket: sockets.Socket) -> None:
        try:
            await self.traffic.carry(socket, large=True)
        finally:
            await sockets.hang_up(socket)
