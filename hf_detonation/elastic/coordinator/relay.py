"""Joins two nodes that cannot dial each other, by passing messages between a connection of each.

Every connection of a pair has a partner of its own, and a message is read only when the one before has gone on. So
the relay holds a few messages for each connection, and a node that stops reading holds up only its own pairs.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

from aiohttp import web

from ..transport import sockets

MOST_CONNECTIONS = 16_384

_Opening = asyncio.Future[web.WebSocketResponse]


class Relay:
    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str, str], list[tuple[asyncio.Future[_Opening], _Opening]]] = defaultdict(list)
        self._connections = 0

    async def answer(self, request: web.Request) -> web.StreamResponse:
        if self._connections >= MOST_CONNECTIONS:
            raise web.HTTPServiceUnavailable
        own: _Opening = asyncio.get_running_loop().create_future()
        self._connections += 1
        try:
            partner = await self._meet(request.query["from"], request.query["to"], request.query["path"], own)
            own.set_result(socket := await sockets.accept(request))
            other = await asyncio.shield(partner)
            try:
                with suppress(*sockets.FAILURES):
                    while True:
                        await other.send_bytes(await sockets.receive(socket))
            finally:
                await sockets.hang_up(other)
            return socket
        finally:
            self._connections -= 1
            own.cancel()

    async def _meet(self, sender: str, receiver: str, path: str, own: _Opening) -> _Opening:
        """The partner's connection, once it has come. Of several, the newest is likeliest to be alive."""
        if waiting := [each for each in self._waiting.get((receiver, sender, path), ()) if not each[0].done()]:
            met, partner = waiting[-1]
            met.set_result(own)
            return partner
        key, entry = (sender, receiver, path), (asyncio.get_running_loop().create_future(), own)
        self._waiting[key].append(entry)
        try:
            return await entry[0]
        finally:
            self._waiting[key].remove(entry)
            if not self._waiting[key]:
                del self._waiting[key]
