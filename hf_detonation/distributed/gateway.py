"""In an open run, a node's first process is its gateway: all that crosses the link passes through it.

A message is joined from what the node's processes hand in, sealed, and sent straight to each other node. What arrives
is split among the processes again. Every size is known beforehand, so a peer can never make a node allocate more.
Threads do the carrying, so that starting a message waits for nobody, and waiting for it is no collective.
"""

import threading
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, Protocol

import torch
from torch import Tensor

from .waiting import THIS_NODE, WAITS, NoAnswer, silence_warning

# What the gateway hands back starts with the text of its error, or with zeros.
_ERROR_BYTES = 512
# The other processes outwait the gateway, to hear whom it has waited for.
_SPARE = timedelta(seconds=30)


class Seal(Protocol):
    """Authenticated encryption. A message opens only with the `context` that it was sealed with."""

    overhead: int

    def close(self, message: Tensor, context: bytes) -> Tensor: ...
    def open(self, sealed: Tensor, context: bytes) -> Tensor: ...


@dataclass(frozen=True)
class Connections:
    """Those of one process."""

    names: Sequence[str]
    sizes: Sequence[int]
    """The processes of each node."""
    node: int
    process: int
    """Within the node."""
    inside: Any
    """The gloo group of the node's processes, if there are several."""
    outside: Any
    """On the gateway, that of all gateways, if there are several."""
    seal: Seal


@dataclass(frozen=True)
class Route:
    """What becomes of one message. Sizes are in bytes, and nothing travels where one is 0."""

    handed_in: Sequence[int]
    """By each process of this node."""
    join: Callable[[list[Tensor]], Tensor]
    """From those to this node's message."""
    size: int
    to: Sequence[int] | None
    """The nodes that get it; `None` for a message of every node to every other."""
    expected: Mapping[int, int]
    """From other nodes."""
    split: Callable[[dict[int, Tensor], int], Tensor]
    """From the messages by node, this one's included, to the result of one process."""
    handed_back: Sequence[int]


class Arrival:
    """Stands where a `torch.distributed.Work` would."""

    def __init__(self, lane: "Lane") -> None:
        self.future: Future[None] = Future()
        self._lane = lane

    def is_completed(self) -> bool:
        return self.future.done()

    def wait(self) -> None:
        waited, named = 0.0, None
        while not wait([self.future], WAITS.patience_seconds).done:
            waited += WAITS.patience_seconds
            if (awaited := self._lane.awaited) not in (None, named):
                warnings.warn(silence_warning(f"node {awaited}", waited), stacklevel=2)
                named = awaited
        self.future.result()


@dataclass
class _Message:
    route: Route
    own: Tensor
    result: Tensor
    contexts: dict[int, bytes]
    arrival: Arrival
    from_inside: dict[int, tuple[Tensor, Any]]
    from_outside: dict[int, tuple[Tensor, Any]]
    sends: dict[int, Any]
    failure: Exception | None = None


class Lane:
    """Messages that all nodes start in the same order. One lane never waits for another."""

    def __init__(self, name: str, connections: Connections, timeout_seconds: float) -> None:
        self.connections, self.timeout_seconds = connections, timeout_seconds
        self.bytes_sent = 0
        self.awaited: str | None = None
        """The node that holds up the oldest message."""
        self._name, self._tag = name, zlib.crc32(name.encode()) >> 1
        self._counts: Counter[tuple[int, int | None]] = Counter()
        self._latest: Arrival | None = None
        self._to_send: SimpleQueue[_Message | None] = SimpleQueue()
        self._to_receive: SimpleQueue[_Message | None] = SimpleQueue()
        # Daemons: a process that fails must not wait for the other nodes as it ends.
        self._threads = [
            threading.Thread(target=work, name=f"hf_detonation {name}", daemon=True)
            for work in (self._keep_sending, self._keep_receiving)
        ]
        for thread in self._threads:
            thread.start()

    def start(self, own: Tensor, route: Route) -> tuple[Arrival, Tensor]:
        """Every process of the node must call this, with flat bytes on the host that it then leaves as they are."""
        ends, arrival = self.connections, Arrival(self)
        result = _buffer(_ERROR_BYTES + route.handed_back[ends.process])
        message = _Message(route, own, result, self._contexts(route), arrival, {}, {}, {})
        if ends.process:
            message.sends = {0: _posted(ends.inside.send, own, 0, self._tag)} if len(own) else {}
            message.from_inside = {0: (result, _posted(ends.inside.recv, result, 0, self._tag))}
        else:
            # Posted now: gloo sends nothing until the receiver has said that it is ready.
            inside = {process: size for process, size in enumerate(route.handed_in) if process and size}
            message.from_inside = self._expect(ends.inside, inside, 0)
            message.from_outside = self._expect(ends.outside, route.expected, ends.seal.overhead)
            self.bytes_sent += route.size * len(self._receivers(route))
        self._latest = arrival
        (self._to_receive if ends.process else self._to_send).put(message)
        return arrival, result[_ERROR_BYTES:]

    def drain(self, seconds: float) -> None:
        if self._latest is not None:
            wait([self._latest.future], seconds)

    def close(self) -> None:
        """Once the groups are broken off, so that no thread still waits in them."""
        self._to_send.put(None)
        for thread in self._threads:
            thread.join(2)

    def _receivers(self, route: Route) -> Sequence[int]:
        everyone = [node for node in range(len(self.connections.sizes)) if node != self.connections.node]
        return [] if not route.size else everyone if route.to is None else route.to

    def _contexts(self, route: Route) -> dict[int, bytes]:
        """By sender. With them, no message can be replayed, left out, or sent to another lane or node."""
        node, contexts = self.connections.node, {}
        senders: dict[int, int | None] = dict.fromkeys(route.expected, None if route.to is None else node)
        if receivers := self._receivers(route):
            senders[node] = None if route.to is None else receivers[0]
        for sender, receiver in senders.items():
            self._counts[sender, receiver] += 1
            contexts[sender] = f"{self._name} {sender} {receiver} {self._counts[sender, receiver]}".encode()
        return contexts

    def _expect(self, group: Any, sizes: Mapping[int, int], extra: int) -> dict[int, tuple[Tensor, Any]]:
        buffers = {peer: _buffer(size + extra) for peer, size in sizes.items()}
        return {peer: (buffer, _posted(group.recv, buffer, peer, self._tag)) for peer, buffer in buffers.items()}

    def _keep_sending(self) -> None:
        while message := self._to_send.get():
            try:
                self._send(message)
            except Exception as error:
                message.failure = error
            self._to_receive.put(message)
            del message
        self._to_receive.put(None)

    def _send(self, message: _Message) -> None:
        ends, route = self.connections, message.route
        handed_in = [message.own, *[_buffer(0)] * (len(route.handed_in) - 1)]
        for process, (buffer, work) in message.from_inside.items():
            self._wait_inside(work)
            handed_in[process] = buffer
        message.own = route.join(handed_in)
        if receivers := self._receivers(route):
            assert len(message.own) == route.size
            sealed = ends.seal.close(message.own, message.contexts[ends.node])
            message.sends = {node: _posted(ends.outside.send, sealed, node, self._tag) for node in receivers}

    def _keep_receiving(self) -> None:
        while message := self._to_receive.get():
            try:
                (self._take_from_gateway if self.connections.process else self._receive)(message)
                message.arrival.future.set_result(None)
            except Exception as error:
                message.arrival.future.set_exception(error)
            del message

    def _take_from_gateway(self, message: _Message) -> None:
        for work in (*message.sends.values(), message.from_inside[0][1]):
            self._wait_inside(work)
        if message.result[0]:
            raise NoAnswer(message.result[:_ERROR_BYTES].numpy().tobytes().rstrip(b"\0").decode(errors="ignore"))

    def _receive(self, message: _Message) -> None:
        ends, route, failure = self.connections, message.route, message.failure
        header, arrived = bytes(_ERROR_BYTES), {}
        try:
            if failure is not None:
                raise failure
            arrived = self._take_from_nodes(message)
        except Exception as error:
            failure, header = error, str(error).encode()[:_ERROR_BYTES].ljust(_ERROR_BYTES, b"\0")
        handing = []
        for process, size in reversed(list(enumerate(route.handed_back))):
            result = _buffer(_ERROR_BYTES + size) if process else message.result
            result.numpy().data[:_ERROR_BYTES] = header
            if size and failure is None:
                result[_ERROR_BYTES:] = route.split(arrived, process)
            handing += [_posted(ends.inside.send, result, process, self._tag)] if process else []
        if failure is not None:
            with suppress(RuntimeError):
                for work in handing:
                    work.wait(timedelta(seconds=2))
            raise failure
        for work in handing:
            self._wait_inside(work)

    def _take_from_nodes(self, message: _Message) -> dict[int, Tensor]:
        ends, arrived, lost = self.connections, {self.connections.node: message.own}, {}
        works = [(node, work) for node, (_, work) in message.from_outside.items()] + list(message.sends.items())
        for node, work in works:
            self.awaited = ends.names[node]
            try:
                work.wait(timedelta(seconds=self.timeout_seconds))
            except RuntimeError as error:
                lost[ends.names[node]] = error
                if "Timed out" in str(error):  # gloo then closes the connections to all the others too
                    break
        self.awaited = None
        if lost:
            raise NoAnswer(f"No answer from node {' or '.join(lost)}. The cause: {next(iter(lost.values()))}")
        for node, (sealed, _) in message.from_outside.items():
            try:
                arrived[node] = ends.seal.open(sealed, message.contexts[node])
            except ValueError:
                raise NoAnswer(
                    f"A message from node {ends.names[node]} was not the one expected, and is not used. Either it was "
                    "altered on the way, or that node runs other steps than this one."
                ) from None
        return arrived

    def _wait_inside(self, work: Any) -> None:
        try:
            work.wait(timedelta(seconds=self.timeout_seconds) + _SPARE)
        except RuntimeError as error:
            raise NoAnswer(f"No answer from {THIS_NODE}. The cause: {error}") from error


class _Failed:
    def __init__(self, error: RuntimeError) -> None:
        self._error = error

    def wait(self, timeout: timedelta) -> None:
        raise self._error


def _posted(operation: Callable[..., Any], tensor: Tensor, peer: int, tag: int) -> Any:
    """On a closed connection gloo fails at once. The error is wanted where the message is waited for."""
    try:
        return operation([tensor], peer, tag)
    except RuntimeError as error:
        return _Failed(error)


def _buffer(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def break_off(group: Any) -> None:
    """Wake every thread that waits in `group`. gloo has no abort, but a timeout closes all of its connections."""
    for peer in range(group.size()):
        with suppress(RuntimeError):
            if peer != group.rank():
                group.recv([_buffer(1)], peer, 0).wait(timedelta(milliseconds=1))
