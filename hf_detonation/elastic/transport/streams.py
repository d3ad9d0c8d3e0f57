"""Carries a stream of messages over connections that come and go, as numbered chunks. No input or output happens here.

Any connection may take any chunk. The sender keeps a chunk until it is acknowledged, and sends it again if its
connection is lost. The receiver puts the chunks in order, so each message arrives once.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

CHUNK_BYTES = 1 << 17
WINDOW_BYTES = 1 << 25
"""At most so much may be unacknowledged. It bounds what a receiver holds out of order."""
# A small window gets small chunks, so that a slow path shows its progress.
_LEAST_CHUNKS_IN_WINDOW = 8


@dataclass
class Chunk:
    number: int
    data: memoryview
    is_last: bool
    """Whether it ends a message."""
    carrier: object = None
    """The connection that has taken it."""
    end: int = 0
    """The stream's bytes up to the last of these."""
    sent_at: float = 0.0
    bytes_on_way: int = 0
    """What was unacknowledged as it was sent, up to the last of its own."""


class Outbox:
    def __init__(self) -> None:
        self.backlog_bytes = 0
        """Of all that is not acknowledged yet."""
        self._messages: deque[memoryview] = deque()
        self._sent: deque[Chunk] = deque()
        self._again: deque[Chunk] = deque()
        self._acknowledged = self._acknowledged_bytes = 0

    def put(self, message: memoryview) -> None:
        """The message must not be empty, and must stay as it is."""
        self._messages.append(message)
        self.backlog_bytes += len(message)

    @property
    def is_waiting(self) -> bool:
        """Whether some of it has not been sent."""
        return bool(self._messages or self._again)

    def take(self, carrier: object, window_bytes: int, now: float) -> Chunk | None:
        """The next chunk for that connection to send, if it starts within the window."""
        start = self._sent[-1].end if self._sent else self._acknowledged_bytes
        start = self._again[0].end - len(self._again[0].data) if self._again else start
        if not self.is_waiting or start - self._acknowledged_bytes >= window_bytes:
            return None
        if self._again:
            chunk = self._again.popleft()
        else:
            message, size = self._messages.popleft(), min(CHUNK_BYTES, window_bytes // _LEAST_CHUNKS_IN_WINDOW)
            if len(message) > size:
                self._messages.appendleft(message[size:])
            chunk = Chunk(self._acknowledged + len(self._sent), message[:size], len(message) <= size)
            chunk.end = start + len(chunk.data)
            self._sent.append(chunk)
        chunk.carrier, chunk.sent_at, chunk.bytes_on_way = carrier, now, chunk.end - self._acknowledged_bytes
        return chunk

    def lose(self, carrier: object) -> None:
        """That connection has closed, with whatever it still held."""
        for chunk in (each for each in self._sent if each.carrier is carrier):
            chunk.carrier = None
        self._again = deque(each for each in self._sent if each.carrier is None)

    def acknowledge(self, chunks: int) -> Chunk | None:
        """The receiver has the stream's first so many. Gives the last of them, if that is news."""
        last = None
        while self._sent and self._acknowledged < chunks:
            last, self._acknowledged = self._sent.popleft(), self._acknowledged + 1
            self._acknowledged_bytes, self.backlog_bytes = last.end, self.backlog_bytes - len(last.data)
        while self._again and self._again[0].number < chunks:
            self._again.popleft()
        return last


class Inbox:
    def __init__(self) -> None:
        self.chunks = 0
        """How many have come in order."""
        self._early: dict[int, Chunk] = {}

    def take(self, chunk: Chunk) -> Iterator[Chunk]:
        """Gives the chunks that are now in order."""
        if chunk.number >= self.chunks:
            self._early[chunk.number] = chunk
        while self.chunks in self._early:
            self.chunks += 1
            yield self._early.pop(self.chunks - 1)
