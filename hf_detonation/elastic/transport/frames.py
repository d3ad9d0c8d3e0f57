"""Messages of any length between two gateways, as sealed frames over a gloo group of the two.

gloo sends nothing until the receiver is ready, so a window of frames is always asked for ahead. Each frame shows that
its sender lives, however long the whole message takes.

A frame is its length and then its sealed bytes. Opened, a message's frames hold the lengths of its header and its
body, the header as a JSON object, and the body.
"""

import json
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import count
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np
import torch

Header = Mapping[str, Any]
FRAME_BYTES = 1 << 17
MOST_HEADER_BYTES, MOST_BODY_BYTES = 1 << 26, 1 << 32
_LENGTH, _LENGTHS = struct.Struct("<I"), struct.Struct("<IQ")
_FOREVER = timedelta(days=365)
_TAG, _UNUSED_TAG = 1, 0


class Seal(Protocol):
    """Authenticated encryption. A frame opens only with the `context` that it was sealed with."""

    overhead: int

    def close(self, message: bytes, context: bytes) -> bytes: ...
    def open(self, sealed: memoryview, context: bytes) -> bytes: ...


def frames_of(header: Header, bodies: Sequence[np.ndarray]) -> Iterator[bytes]:
    """The message's body is `bodies`, one after the other."""
    text = json.dumps(header).encode()
    frame = b""
    lengths = _LENGTHS.pack(len(text), sum(map(len, bodies)))
    for part in (memoryview(lengths), memoryview(text), *(body.data for body in bodies)):
        while len(part):
            room = FRAME_BYTES - len(frame)
            frame, part = frame + part[:room], part[room:]
            if len(frame) == FRAME_BYTES:
                yield frame
                frame = b""
    if frame:
        yield frame


class Assembler:
    def __init__(self) -> None:
        self._header_bytes = self._filled = 0
        self._whole: np.ndarray | None = None

    def take(self, frame: bytes) -> tuple[Header, np.ndarray] | None:
        """The message that this frame ends. Raises `ValueError` at what is none."""
        if self._whole is None:
            if len(frame) < _LENGTHS.size:
                raise ValueError("a message is cut short")
            self._header_bytes, body_bytes = _LENGTHS.unpack_from(frame)
            if self._header_bytes > MOST_HEADER_BYTES or body_bytes > MOST_BODY_BYTES:
                raise ValueError("a message is too long")
            self._whole, self._filled = np.empty(self._header_bytes + body_bytes, np.uint8), 0
            frame = frame[_LENGTHS.size :]
        if self._filled + len(frame) > len(self._whole):
            raise ValueError("a message is longer than it says")
        self._whole.data[self._filled : self._filled + len(frame)] = frame
        self._filled += len(frame)
        if self._filled < len(self._whole):
            return None
        whole, self._whole = self._whole, None
        try:
            header = json.loads(whole[: self._header_bytes].tobytes())
        except RecursionError:
            raise ValueError("a header is nested too deeply") from None
        if not isinstance(header, dict):
            raise ValueError("a header is no object")
        return header, whole[self._header_bytes :]


class Pipe:
    """One connection. `names` say what its frames are, outward and inward, so that none opens in another place.

    Its threads call `deliver` with each message, and `lost` with the cause once it is of no more use.
    """

    def __init__(
        self,
        seal: Seal,
        names: tuple[str, str],
        window: int,
        deliver: Callable[[Header, np.ndarray], None],
        lost: Callable[[str], None],
    ) -> None:
        self._seal, self._names, self._window, self._deliver, self._lost = seal, names, window, deliver, lost
        self.heard = self.wrote = 0.0
        """When the last frame came, and when the last went."""
        self._queue: SimpleQueue[tuple[Header, Sequence[np.ndarray]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._group: Any = None

    def send(self, header: Header, *bodies: np.ndarray) -> None:
        """Waits for nothing, not even for `open`. The bodies must stay as they are."""
        self._queue.put((header, bodies))

    def open(self, group: Any) -> None:
        self._group = group
        # Daemons: a process that fails must not wait for the other nodes as it ends.
        self._threads = [
            threading.Thread(target=self._guard, args=(work, group), name="hf_detonation pipe", daemon=True)
            for work in (self._keep_sending, self._keep_receiving)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._queue.put(None)
        if self._group is not None:
            break_off(self._group)
        for thread in self._threads:
            thread.join(2)
        self._group = None

    def _guard(self, work: Callable[[Any, int], None], group: Any) -> None:
        try:
            work(group, 1 - group.rank())
        except RuntimeError:
            self._lost("its connection closed")
        except (ValueError, MemoryError) as error:
            self._lost(f"it sent a damaged message ({error})")

    def _keep_sending(self, group: Any, other: int) -> None:
        numbers = count()
        while message := self._queue.get():
            for frame in frames_of(*message):
                sealed = self._seal.close(frame, f"{self._names[0]} {next(numbers)}".encode())
                raw = bytearray(_LENGTH.pack(len(sealed))) + sealed
                group.send([torch.frombuffer(raw, dtype=torch.uint8)], other, _TAG).wait(_FOREVER)
                self.wrote = time.monotonic()
            del message

    def _keep_receiving(self, group: Any, other: int) -> None:
        size, assembler = _LENGTH.size + FRAME_BYTES + self._seal.overhead, Assembler()
        buffers = torch.empty((self._window, size), dtype=torch.uint8, device="cpu")
        asked = deque((buffer, group.recv([buffer], other, _TAG)) for buffer in buffers)
        for number in count():
            buffer, work = asked.popleft()
            work.wait(_FOREVER)
            raw = buffer.numpy().data
            sealed = raw[_LENGTH.size :][: _LENGTH.unpack_from(raw)[0]]
            frame = self._seal.open(sealed, f"{self._names[1]} {number}".encode())
            self.heard = time.monotonic()
            if message := assembler.take(frame):
                self._deliver(*message)
            del message
            with suppress(RuntimeError):  # what came before the connection closed is still to be read
                asked.append((buffer, group.recv([buffer], other, _TAG)))
            if not asked:
                raise RuntimeError("closed")


def break_off(group: Any) -> None:
    """Wake every thread that waits in `group`. gloo has no abort, but a timeout closes all of its connections."""
    for peer in range(group.size()):
        with suppress(RuntimeError):
            if peer != group.rank():
                unsent = torch.empty(1, dtype=torch.uint8, device="cpu")
                group.recv([unsent], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
