"""A gateway's connections to one other node."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .frames import Header, Pipe, Seal
from .node_group import Dialler

# Large messages have a connection of their own, so that a few numbers never queue behind them.
_SMALL_BYTES = 1 << 12
_WINDOWS = {"small": 32, "large": 64}
FINISHED = "its script has ended"
UNREACHABLE = "no connection to it could be made; nodes must reach each other on any TCP port, as they do in a VPN"


class Peer:
    """It connects in the background. `deliver` and `lost` are called from its threads, with itself first."""

    def __init__(
        self,
        own: str,
        description: dict[str, Any],
        dialler: Dialler,
        seal: Seal,
        deliver: Callable[["Peer", Header, np.ndarray], None],
        lost: Callable[["Peer", str], None],
    ) -> None:
        self.id, self.name = description["id"], description["name"]
        self.made = time.monotonic()
        self.connected = False
        self.occupation: str | None = None
        """What its script does, if that is no part of a step."""
        self.was_occupied = 0.0
        """When it last told of one."""
        self.progressed = 0.0
        """When it last said that it was catching up."""
        self.goodbye: str | None = None
        """Why it will send no more."""
        self.goodbyes: set[str] = set()
        """The connections on which it has said so."""
        self.farewells = threading.Semaphore(0)
        """Released for each connection on which nothing more need reach it."""
        self._closed, self._lock = False, threading.Lock()
        self.pipes = {
            name: Pipe(
                seal,
                (f"{own} {self.id} {name}", f"{self.id} {own} {name}"),
                window,
                partial(deliver, self),
                partial(lost, self),
            )
            for name, window in _WINDOWS.items()
        }
        connecting = partial(self._connect, partial(dialler.connect, own, self.id), partial(lost, self))
        self._thread = threading.Thread(target=connecting, name="hf_detonation connecting", daemon=True)
        self._thread.start()

    @property
    def heard(self) -> float:
        return max(self.made, *(pipe.heard for pipe in self.pipes.values()))

    @property
    def moved(self) -> float:
        """When a large message last made progress, in either direction."""
        return max(self.pipes["large"].heard, self.pipes["large"].wrote, self.progressed)

    def send(self, header: Header, *bodies: np.ndarray) -> None:
        self.pipes["large" if sum(map(len, bodies)) > _SMALL_BYTES else "small"].send(header, *bodies)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for pipe in self.pipes.values():
                pipe.close()
        self._thread.join(2)

    def _connect(self, connect: Callable[..., Any], lost: Callable[[str], None]) -> None:
        for name, pipe in self.pipes.items():
            try:
                group = connect(name, lambda: not self._closed)
            except RuntimeError:
                return lost(UNREACHABLE)
            with self._lock:
                if self._closed:
                    return None
                pipe.open(group)
        self.connected = True
        return None
