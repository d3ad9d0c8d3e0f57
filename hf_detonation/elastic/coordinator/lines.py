"""The coordinator's standing connection with each `launch`, by which the nodes learn where the others listen."""

import asyncio
import ipaddress
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from ..transport import pair, sockets

_MOST_PATHS = 1024
_ENDS = ("peername", "sockname")


@dataclass
class _Line:
    addresses: list[Any]
    news: dict[str, Any] = field(default_factory=dict)
    """What is still to be sent. Later news replace earlier ones, so a node that does not read costs no memory."""
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    def tell(self, **news: Any) -> None:
        self.news |= news
        self.has_news.set()


class Lines:
    """`is_local` is whether only this machine can reach the coordinator. `alive` is that of the `Coordinator`."""

    def __init__(self, is_local: bool, alive: Callable[[str, dict[str, Any]], bool]) -> None:
        self._is_local, self._alive = is_local, alive
        self._lines: dict[str, _Line] = {}

    async def answer(self, request: web.Request) -> web.StreamResponse:
        launch, socket = request.query["launch"], await sockets.accept(request)
        with suppress(*sockets.FAILURES):
            await socket.send_bytes(json.dumps(self._welcome(request)).encode())
            hello = json.loads(await sockets.receive(socket, sockets.CONNECTING_SECONDS))
            line = self._lines[launch] = _Line(hello["addresses"])
            telling = asyncio.create_task(self._keep_telling(line, socket))
            try:
                self._send_directory()
                await self._keep_listening(launch, line, socket)
            finally:
                telling.cancel()
                # A NAT may reset all of a node's connections at once. Its peers must not take it for dead meanwhile.
                redialling_seconds = pair.REDIALLING_SECONDS if sockets.has_failed(request) else 0
                asyncio.get_running_loop().call_later(redialling_seconds, self._forget, launch, line)
        return socket

    def _forget(self, launch: str, line: _Line) -> None:
        if self._lines.get(launch) is line:
            del self._lines[launch]
            self._send_directory()

    def _welcome(self, request: web.Request) -> dict[str, Any]:
        seen, own = (str(request.get_extra_info(end, [""])[0]).removeprefix("::ffff:") for end in _ENDS)
        is_same_machine = seen == own or ipaddress.ip_address(seen).is_loopback
        padding = " " * len(sockets.PADDING)
        return {"seen": seen, "is_same_machine": is_same_machine, "is_local": self._is_local, "padding": padding}

    async def _keep_listening(self, launch: str, line: _Line, socket: sockets.Socket) -> None:
        paths: dict[str, Any] = {}
        while True:
            said = json.loads(await sockets.receive(socket))
            if "paths" in said:  # those to nodes that have ended stay, for `status`
                known = paths.get("to", {}) | said["paths"]["to"]
                paths = said["paths"] | {"to": dict(list(known.items())[-_MOST_PATHS:])}
            line.tell(leave=self._alive(launch, paths))
            if other := self._lines.get(said.get("call")):
                callers = (role for role in ("testers", "readers") if role in said)
                other.tell(**{role: list({said[role], *other.news.get(role, ())}) for role in callers})

    async def _keep_telling(self, line: _Line, socket: sockets.Socket) -> None:
        with suppress(*sockets.FAILURES):
            while await line.has_news.wait():
                news, line.news = line.news, {}
                line.has_news.clear()
                await socket.send_bytes(json.dumps(news).encode())

    def _send_directory(self) -> None:
        directory = {launch: line.addresses for launch, line in self._lines.items()}
        for line in self._lines.values():
            line.tell(directory=directory)
