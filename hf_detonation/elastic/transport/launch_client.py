"""A script's end of the transport. It opens no connection to another machine: its `launch` holds them all."""

import itertools
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from ...distributed.waiting import NoAnswer
from ..protocol.peer import Header, Peer
from . import mail
from .mail import Contents

# A message passes through a few system calls, after each of which its thread waits this long for a busy interpreter.
_SWITCHING_SECONDS = 0.0005


class Listener(Protocol):
    """Takes what the transport reports. A `PeerTable` is one."""

    def receive(self, peer: Peer, header: Header, body: np.ndarray) -> None: ...
    def lose(self, peer: Peer, cause: str) -> None: ...
    def tick(self, has_coordinator: bool) -> None: ...
    def step_out(self, *, error: Exception | None = None) -> None: ...


def _connect(launch: str) -> socket.socket:
    connection = mail.new_socket()
    try:
        connection.connect(mail.address_of(launch))
        mail.process_at(connection)
    except OSError:
        connection.close()
        raise
    return connection


class CoordinatorCalls:
    """Has the `launch` of that id call the coordinator. Any thread of any of the node's processes may call."""

    def __init__(self, launch: str) -> None:
        self._launch = launch

    def call(self, method: str, /, **arguments: Any) -> Any:
        with _connect(self._launch) as connection:
            mail.send(connection, {"do": "call", "method": method}, Contents.of(arguments))
            envelope, contents = mail.receive(connection)
        if "error" in envelope:
            raise (ConnectionError if envelope["unanswered"] else ValueError)(envelope["error"])
        return contents.open()[0]


class LaunchClient:
    """The gateway's `Transport`. One thread hands what the `launch` of that id reports to the peer table."""

    def __init__(self, launch: str) -> None:
        self._connection, self._numbers = _connect(launch), itertools.count()
        self._peers: dict[int, Peer] = {}
        self._number_of: dict[Peer, int] = {}
        self._flushed = threading.Event()
        self._thread: threading.Thread | None = None
        self._failure: OSError | None = None
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCHING_SECONDS))

    def start(self, table: Listener, on_tick: Callable[[], None]) -> None:
        # A daemon: a process that fails must not wait for the other nodes as it ends.
        self._thread = threading.Thread(target=self._listen, args=(table, on_tick), name="hf_detonation", daemon=True)
        self._thread.start()

    def connect(self, own: str, peer: Peer) -> None:
        self._number_of[peer] = number = next(self._numbers)
        self._peers[number] = peer
        self._post({"do": "connect", "pair": number, "own": own, "other": peer.id})

    def disconnect(self, peer: Peer) -> None:
        del self._peers[number := self._number_of.pop(peer)]
        self._post({"do": "disconnect", "pair": number})

    def send(self, peers: Sequence[Peer], header: Header, *bodies: np.ndarray, large: bool | None = None) -> None:
        if pairs := [number for peer in peers if (number := self._number_of.get(peer)) is not None]:
            contents = Contents.of(header, *bodies)
            large = contents.nbytes > mail.SMALL_BYTES if large is None else large
            self._post({"do": "send", "pairs": pairs, "large": large}, contents)

    def set_pulse(self, header: Header) -> None:
        self._post({"do": "pulse"}, Contents.of(header))

    def flush(self, peers: Sequence[Peer], seconds: float) -> None:
        """Waits until those peers have all that was sent to them."""
        pairs = [number for peer in peers if (number := self._number_of.get(peer)) is not None]
        self._post({"do": "flush", "pairs": pairs})
        self._flushed.wait(seconds)

    def close(self) -> None:
        """The `launch` then ends all of this gateway's pairs."""
        self._shut_down()
        if self._thread is not None:
            self._thread.join(2)
        self._connection.close()

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # forked loaders hold the socket too

    def _post(self, envelope: mail.Envelope, contents: Contents | None = None) -> None:
        try:
            mail.send(self._connection, envelope, contents)
        except OSError as error:  # no later message may follow a lost one; the listening thread then says why
            self._failure = self._failure or error
            self._shut_down()

    def _listen(self, table: Listener, on_tick: Callable[[], None]) -> None:
        try:
            while True:
                if self._take(table, *mail.receive(self._connection)):
                    on_tick()
        except OSError as error:
            cause = error if self._failure is None or isinstance(self._failure, ConnectionError) else self._failure
            table.step_out(error=NoAnswer(str(cause)))
        except Exception as error:  # or the script would wait for ever
            table.step_out(error=error)
        self._flushed.set()

    def _take(self, table: Listener, envelope: mail.Envelope, contents: Contents) -> bool:
        """Tells whether it was a tick."""
        peer = self._peers.get(envelope.get("pair", -1))
        match envelope["is"]:
            case "message" if peer is not None:
                try:
                    table.receive(peer, *contents.open())
                except (ValueError, MemoryError) as error:
                    table.lose(peer, f"it sent a damaged message ({error})")
            case "loss" if peer is not None:
                table.lose(peer, envelope["cause"])
            case "flushed":
                self._flushed.set()
            case "tick":
                for number, connected, heard, moved in envelope["pairs"]:  # all processes share the monotonic clock
                    if (peer := self._peers.get(number)) is not None:
                        peer.connected = connected
                        peer.heard, peer.moved = max(peer.heard, heard), max(peer.moved, moved)
                table.tick(envelope["has_coordinator"])
                return True
        return False
