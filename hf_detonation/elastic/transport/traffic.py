"""All that two nodes send each other, whichever connections carry it at the moment.

Small messages and the acknowledgements take a path's first connection. Large messages are spread over its others,
since one connection carries only a few megabytes per round trip under Linux's defaults.
"""

import asyncio
import math
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from . import sockets
from .meter import Meter
from .streams import WINDOW_BYTES, Chunk, Inbox, Outbox

MOST_CONNECTIONS = 8
# One more connection is opened for so many waiting bytes, if there is so much round trip for it too.
# Fewer bytes go quicker on one, where BBR paces each connection by what it has carried.
_BYTES_EACH, _SECONDS_EACH = 1 << 19, 0.005
_ACKNOWLEDGING_SECONDS = 0.02
# What it holds, the chunk's number, the acknowledgements of both streams, the time, its echo, the connections wanted.
_HEADER = struct.Struct("<BQQQddB")


class _Holds(IntEnum):
    NOTHING, CHUNK, LAST_CHUNK, END = range(4)


class Traffic:
    """`deliver` gets each chunk in order, after whether it is of the stream of large messages."""

    def __init__(self, deliver: Callable[[bool, Chunk], None]) -> None:
        self.outboxes, self._inboxes, self._deliver = (Outbox(), Outbox()), (Inbox(), Inbox()), deliver
        self.meter = Meter(is_direct=False)
        self.heard = self.heard_chunk = self.moved = 0.0
        """When anything last came, when a chunk did, and when a large message last made progress either way."""
        self.progressed = 0.0
        """When the large messages that are waiting to go last made progress."""
        self.connections = 1
        """How many the large messages should have. It is the most that either side has wanted."""
        self.most_connections = MOST_CONNECTIONS
        """That this side may want."""
        self.has_ended = False
        """Whether the other side has said that it will send no more."""
        self._work, self._owes_word, self._is_ending = (asyncio.Event(), asyncio.Event()), False, False
        self._echo: float | None = None
        self._acknowledging: asyncio.TimerHandle | None = None

    def send(self, message: memoryview, large: bool) -> None:
        outbox = self.outboxes[large]
        if large and not outbox.backlog_bytes:
            self.progressed = time.monotonic()
        outbox.put(message)
        self._work[large].set()
        if large:
            self._want_connections()

    @property
    def owes_large(self) -> bool:
        """Whether large messages have yet to reach the other side, and still can."""
        return self.outboxes[True].backlog_bytes > 0 and not self.has_ended

    def send_word(self) -> None:
        """Sends the acknowledgements soon, by themselves if there is no chunk to go with."""
        self._owes_word, self._acknowledging = True, None
        self._work[False].set()

    def end(self) -> None:
        """Tells the other side that nothing more will come."""
        self._is_ending = True
        self.send_word()

    async def carry(self, socket: sockets.Socket, large: bool) -> None:
        """Lets a connection carry one of the streams, until it fails or either side ends."""
        work = [asyncio.create_task(each(socket, large)) for each in (self._keep_sending, self._keep_receiving)]
        try:
            await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in work:
                task.cancel()
            self.outboxes[large].lose(socket)
            self._work[large].set()

    def _want_connections(self) -> None:
        on_way = min(self.outboxes[True].backlog_bytes, self.meter.window_bytes)
        useful = min(on_way / _BYTES_EACH, (self.meter.round_trip_seconds or 0.0) / _SECONDS_EACH)
        if (wanted := min(math.ceil(useful), self.most_connections)) > self.connections:
            self.connections = wanted
            self.send_word()

    async def _keep_sending(self, socket: sockets.Socket, large: bool) -> None:
        with suppress(*sockets.FAILURES):
            while large or not self._is_ending or self.outboxes[False].is_waiting:
                window_bytes = self.meter.window_bytes if large else WINDOW_BYTES
                if (chunk := self.outboxes[large].take(socket, window_bytes, time.monotonic())) is not None:
                    holds = _Holds.LAST_CHUNK if chunk.is_last else _Holds.CHUNK
                    await socket.send_bytes(self._header(holds, chunk.number, large) + chunk.data)
                    del chunk  # which would keep its whole message
                    if large:
                        await asyncio.sleep(0)  # the other connections' turn
                elif self._owes_word and not large:
                    await socket.send_bytes(self._header(_Holds.NOTHING, 0, large))
                else:
                    self._work[large].clear()
                    await self._work[large].wait()
            await socket.send_bytes(self._header(_Holds.END, 0, large))

    def _header(self, holds: _Holds, number: int, large: bool) -> bytes:
        self._owes_word &= large
        now, acknowledged = time.monotonic(), (each.chunks for each in self._inboxes)
        echo = math.nan if self._echo is None else now + self._echo
        return _HEADER.pack(holds, number, *acknowledged, now, echo, self.connections)

    async def _keep_receiving(self, socket: sockets.Socket, large: bool) -> None:
        with suppress(*sockets.FAILURES, struct.error):
            while not self.has_ended:
                self._take(await sockets.receive(socket), large)

    def _take(self, frame: bytes, large: bool) -> None:
        holds, number, of_small, of_large, sent_at, echo, connections = _HEADER.unpack_from(frame)
        now = self.heard = time.monotonic()
        self.connections = max(self.connections, min(connections, MOST_CONNECTIONS))
        self.has_ended |= holds == _Holds.END
        if not large:
            if self.meter.round_trip_seconds is None:
                self.send_word()
            self._echo = sent_at - now
            if echo < now:
                self.meter.note_round_trip(now - echo)
        if self.outboxes[False].acknowledge(of_small) and self.outboxes[False].is_waiting:
            self._work[False].set()
        if delivered := self.outboxes[True].acknowledge(of_large):
            self.moved = self.progressed = now
            self.meter.note_delivered(delivered, now, self.outboxes[True].backlog_bytes > 0)
            self._want_connections()
            self._work[True].set()
        if holds in (_Holds.CHUNK, _Holds.LAST_CHUNK):
            self.heard_chunk, self.moved = now, now if large else self.moved
            chunk = Chunk(number, memoryview(frame)[_HEADER.size :], holds == _Holds.LAST_CHUNK)
            for ready in self._inboxes[large].take(chunk):
                self._deliver(large, ready)
            if large and self._acknowledging is None:
                self._acknowledging = asyncio.get_running_loop().call_later(_ACKNOWLEDGING_SECONDS, self.send_word)
