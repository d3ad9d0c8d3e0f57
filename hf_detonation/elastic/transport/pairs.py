"""All pairs of one node: it dials for them, hands them what others dial, and knows where the others listen."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import web

from ..protocol.views import launch_of
from . import sockets
from .addresses import Address
from .pair import REDIALLING_SECONDS, RELAY, Pair, Way
from .streams import Chunk
from .traffic import MOST_CONNECTIONS

COORDINATORS_HOST = ""
"""In a node's address: the host by which the dialling node knows the coordinator."""
# A node with many peers opens fewer connections to each, since they share its link.
_CONNECTIONS_IN_ALL = 64


class Pairs:
    def __init__(self, launch: str, coordinator: Address, session: aiohttp.ClientSession) -> None:
        self.launch, self._coordinator, self._session = launch, coordinator, session
        self.paths: dict[str, dict[str, Any]] = {}
        """By the other node's `launch`, what was last measured of the path to it."""
        self._addresses: dict[str, list[Address]] = {}
        self._present: set[str] = set()
        self._gone: dict[str, float] = {}
        """Since when each `launch` has been missing from the coordinator's directory."""
        self._pairs: dict[tuple[str, str], Pair] = {}
        self._on_loss: dict[Pair, Callable[[], None]] = {}
        self._opened = asyncio.Event()
        self._closing: set[asyncio.Task[None]] = set()

    def open(self, own: str, other: str, deliver: Callable[[bool, Chunk], None], on_loss: Callable[[], None]) -> Pair:
        """`on_loss` is called once, if the other side ends the pair or its `launch` has died."""
        pair = self._pairs[own, other] = Pair(own, other, self, deliver)
        self._on_loss[pair], pair.on_break = on_loss, self._find_losses
        self._opened.set()
        self._opened.clear()
        pair.tick()
        return pair

    def close(self, pair: Pair) -> None:
        if self._pairs.get((pair.own, pair.other)) is pair:
            self._note_path(self._pairs.pop((pair.own, pair.other)))
            self._on_loss.pop(pair, None)
            self._closing.add(task := asyncio.create_task(pair.close()))
            task.add_done_callback(self._closing.discard)

    async def close_all(self) -> None:
        for pair in list(self._pairs.values()):
            self.close(pair)
        await asyncio.gather(*self._closing)

    def has(self, own: str, other: str) -> bool:
        return (own, other) in self._pairs

    def is_sending(self, except_as: str) -> bool:
        """Whether large messages are on their way, of a pair whose own id does not end so. Any thread may ask."""
        return any(pair.traffic.owes_large for pair in list(self._pairs.values()) if not pair.own.endswith(except_as))

    def tick(self) -> None:
        for pair in self._pairs.values():
            pair.traffic.most_connections = min(_CONNECTIONS_IN_ALL // len(self._pairs), MOST_CONNECTIONS)
            pair.tick()
            self._note_path(pair)
        self._find_losses()

    def take_directory(self, directory: dict[str, list[Any]]) -> None:
        """The addresses of each `launch` that is connected to the coordinator."""
        needed = {launch_of(other) for _, other in self._pairs} | directory.keys()
        gone = dict.fromkeys(self._present, time.monotonic()) | self._gone
        self._gone = {launch: since for launch, since in gone.items() if launch in needed - directory.keys()}
        self._present = set(directory)
        for launch, own in directory.items():
            self._addresses[launch] = [Address(host or self._coordinator.host, port) for host, port in own]
        self._addresses = {launch: own for launch, own in self._addresses.items() if launch in needed}
        self.paths = {launch: own for launch, own in self.paths.items() if launch in needed}
        self.tick()

    def doubt_directory(self) -> None:
        """This node's line has closed. So may the others', and a new coordinator's first directory lacks some."""
        self._present, self._gone = set(), {}

    def addresses_of(self, node: str) -> list[Address]:
        return self._addresses.get(launch_of(node), [])

    async def dial(self, way: Way, own: str, other: str, path: int) -> sockets.Socket:
        address, place = (self._coordinator, "relay") if way is RELAY else (way, "pair")
        return await sockets.dial(self._session, address, place, {"from": own, "to": other, "path": path})

    async def answer(self, request: web.Request) -> web.StreamResponse:
        """Another node has dialled. It names whom it wants, since two containers may have the same private address."""
        key = request.query["to"], request.query["from"]
        if launch_of(key[0]) != self.launch:
            raise web.HTTPNotFound
        while key not in self._pairs:  # the caller hangs up if this takes long
            await self._opened.wait()
        pair, socket = self._pairs[key], await sockets.accept(request)
        await pair.take(socket, int(request.query["path"]))
        return socket

    def _find_losses(self) -> None:
        for pair in list(self._on_loss):
            if (pair.traffic.has_ended or self._has_died(pair)) and pair in self._on_loss:
                self._on_loss.pop(pair)()

    def _has_died(self, pair: Pair) -> bool:
        """A closed connection alone may be a NAT's doing. A node has died if the coordinator has lost it too.

        A relayed path and the line may close for one cause, such as a tunnel's restart, so that node may dial again.
        """
        if pair.is_open or (since := self._gone.get(launch_of(pair.other))) is None:
            return False
        return pair.traffic.meter.is_direct or time.monotonic() - since > REDIALLING_SECONDS

    def _note_path(self, pair: Pair) -> None:
        if pair.has_connected:
            launch, own = launch_of(pair.other), pair.traffic.meter.describe()
            before = self.paths.get(launch, {})
            self.paths[launch] = before | own if before.get("direct") == own["direct"] else own
