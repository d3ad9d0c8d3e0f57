"""Carries a stream of messages over connections that come and go, as numbered chunks. No input or output happens here.

Any connection may take any chunk. The sender keeps a chunk until it is acknowledged, and sends it again if its
connection is lost. The receiver puts the chunks in order, so each message arrives once.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

CHUNK_BYTES = 1 << 17
WINDOW_BYTES = 1 << 25
"""So much may be unacknowledged. It bounds what a receiver holds out of order."""


@dataclass
class Chunk:
    number: int
    data: memoryview
    is_last: bool
    """Whether it ends a message."""
    carrier: object = None
    """The connection that has taken it."""


class Outbox:
    def __init__(self) -> None:
        self.backlog_bytes = 0
        """Of all that is not acknowledged yet."""
        self._messages: deque[memoryview] = deque()
        self._sent: deque[Chunk] = deque()
        self._again: deque[Chunk] = deque()
        self._acknowledged = self._sent_bytes = 0

    def put(self, message: memoryview) -> None:
        """The message must not be empty, and must stay as it is."""
        self._messages.append(message)
        self.backlog_bytes += len(message)

    @property
    def is_waiting(self) -> bool:
        """Whether some of it has not been sent."""
        return bool(self._messages or self._again)

    def take(self, carrier: object) -> Chunk | None:
        """The next chunk for that connection to send."""
        if self._again:
            self._again[0].carrier = carrier
            return self._again.popleft()
        if not self._messages or self._sent_bytes >= WINDOW_BYTES:
            return None
        message = self._messages.popleft()
        if len(message) > CHUNK_BYTES:
            self._messages.appendleft(message[CHUNK_BYTES:])
        chunk = Chunk(self._acknowledged + len(self._sent), message[:CHUNK_BYTES], len(message) <= CHUNK_BYTES, carrier)
        self._sent.append(chunk)
        self._sent_bytes += len(chunk.data)
        return chunk

    def lose(self, carrier: object) -> None:
        """That connection has closed, with whatever it still held."""
        for chunk in (each for each in self._sent if each.carrier is carrier):
            chunk.carrier = None
        self._again = deque(each for each in self._sent if each.carrier is None)

    def acknowledge(self, chunks: int) -> int:
        """The receiver has the stream's first so many. Gives the bytes that this is news for."""
        freed = 0
        while self._sent and self._acknowledged < chunks:
            freed, self._acknowledged = freed + len(self._sent.popleft().data), self._acknowledged + 1
        while self._again and self._again[0].number < chunks:
            self._again.popleft()
        self._sent_bytes, self.backlog_bytes = self._sent_bytes - freed, self.backlog_bytes - freed
        return freed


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
