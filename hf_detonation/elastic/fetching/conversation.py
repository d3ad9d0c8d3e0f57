"""The messages between `hf-detonation fetch` and one node's `launch`, on a pair of their own."""

import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from ..protocol.peer import Header, Peer
from ..protocol.views import launch_of
from ..transport.launch_client import LaunchClient

SILENCE_SECONDS = 20.0
POLL_SECONDS = 0.2


class Conversation:
    """Both sides build one, each with its `own` id and the `other`'s. Each repeats its latest news every second."""

    def __init__(self, own: str, other: str) -> None:
        self.news: Header = {}
        """The other side's."""
        self._peer, self._client = Peer(other, other, time.monotonic()), LaunchClient(launch_of(own))
        self._arrived: SimpleQueue[tuple[Header, np.ndarray]] = SimpleQueue()
        self._has_ended = False
        self.set_news({})
        self._client.start(self, lambda: None)
        self._client.connect(own, self._peer)

    @property
    def has_connected(self) -> bool:
        return self._peer.connected

    @property
    def is_alive(self) -> bool:
        return not self._has_ended and time.monotonic() - self._peer.heard < SILENCE_SECONDS

    def set_news(self, news: Header) -> None:
        self._client.set_pulse({"news": news})

    def send(self, header: Header, *bodies: np.ndarray) -> None:
        self._client.send([self._peer], header, *bodies, large=bool(bodies))

    def next(self, meanwhile: Callable[[], object] = lambda: None) -> tuple[Header, np.ndarray]:
        """Waits for a message. Raises `ConnectionError` once the other side has gone."""
        while self.is_alive:
            with suppress(Empty):
                return self._arrived.get(timeout=POLL_SECONDS)
            meanwhile()
        raise ConnectionError("its connection has closed")

    def close(self) -> None:
        self._has_ended = True
        self._client.close()

    # The transport calls these.

    def receive(self, peer: Peer, header: Any, body: np.ndarray) -> None:
        peer.connected, peer.heard = True, time.monotonic()
        if "news" in header:
            self.news = header["news"]
        else:
            self._arrived.put((header, body))

    def lose(self, peer: Peer, cause: str) -> None:
        self._has_ended = True

    def step_out(self, *, error: Exception | None = None) -> None:
        self._has_ended = True

    def tick(self, has_coordinator: bool) -> None:
        """`is_alive` reads the clock itself."""
