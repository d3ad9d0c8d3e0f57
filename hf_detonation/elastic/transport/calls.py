"""Calls to a coordinator: JSON over HTTPS, between parties that hold the same key."""

import json
import socket
import ssl
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from . import keys

DEFAULT_PORT = 29510
MOST_BYTES = 1 << 24
LONGEST_CALL_SECONDS = 10.0
"""A coordinator answers within this, if only to say that it has no answer yet."""
CALLER: ContextVar[str] = ContextVar("caller")
"""Within a method of a `Server`, the address that the call came from."""
_HANDSHAKE_SECONDS, _IDLE_SECONDS = 10.0, 120.0


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        with suppress(ValueError):
            parts = urlsplit(text.strip() if "//" in text else f"//{text.strip()}")
            if parts.hostname and not parts.path.strip("/"):
                return cls(parts.hostname, DEFAULT_PORT if parts.port is None else parts.port)
        raise ValueError(f"{text!r} is no address; write it as 10.0.0.1:{DEFAULT_PORT}, or [fd00::1]:{DEFAULT_PORT}.")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Unreachable(ConnectionError):
    """No coordinator answers."""


class Client:
    """It keeps one connection for each thread. A call must do no harm if it is made twice."""

    def __init__(self, address: Address, timeout_seconds: float = 2 * LONGEST_CALL_SECONDS) -> None:
        self._timeout_seconds = timeout_seconds
        self.address, self._context = address, keys.tls_context(keys.secret(), server=False)
        self._own = threading.local()

    def call(self, method: str, /, **arguments: Any) -> Any:
        try:
            if getattr(self._own, "connection", None) is not None:
                with suppress(OSError, HTTPException):  # the coordinator closes a connection that lies idle
                    return self._post(method, arguments)
            self.close()
            self._own.connection = HTTPSConnection(*self.address, timeout=self._timeout_seconds, context=self._context)
            return self._post(method, arguments)
        except (OSError, HTTPException) as error:
            self.close()
            if isinstance(error, ssl.SSLCertVerificationError):
                raise PermissionError(
                    f"The coordinator at {self.address} has another key, so it does not let this machine in. Export "
                    f"the same {keys.VARIABLE} here as there."
                ) from None
            raise Unreachable(
                f"No coordinator answers at {self.address} ({error}). Start `hf-detonation coordinate --bind "
                f"{self.address}` on that machine, and let the port through its firewall."
            ) from None

    def close(self) -> None:
        if connection := vars(self._own).pop("connection", None):
            connection.close()

    def _post(self, method: str, arguments: Mapping[str, Any]) -> Any:
        self._own.connection.request("POST", f"/{method}", json.dumps(arguments).encode())
        response = self._own.connection.getresponse()
        if response.length is None or response.length > MOST_BYTES:
            raise HTTPException("its answer is too long")
        answer = json.loads(response.read())
        if response.status != HTTPStatus.OK:
            raise ValueError(answer)
        return answer


class Server(ThreadingTCPServer):
    """A `ValueError` of a method is raised again at its caller."""

    daemon_threads = allow_reuse_address = True
    block_on_close, request_queue_size = False, 1024

    def __init__(self, address: Address, methods: Mapping[str, Callable[..., Any]]) -> None:
        self.methods, self.context = methods, keys.tls_context(keys.secret(), server=True)
        self.closed = False
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, _Handler)

    def server_close(self) -> None:
        """The connections that are open get no further answer either."""
        self.closed = True
        super().server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        """In the connection's own thread, so that a stranger who says nothing holds up nobody."""
        request.settimeout(_HANDSHAKE_SECONDS)
        with suppress(OSError), self.context.wrap_socket(request, server_side=True) as connection:
            super().finish_request(connection, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", _IDLE_SECONDS, True
    server: Server

    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", ""))
            if not 0 <= length <= MOST_BYTES:
                raise ValueError(f"A call may have {MOST_BYTES} bytes, and this has {length}.")
            arguments = json.loads(self.rfile.read(length))
            CALLER.set(self.client_address[0].removeprefix("::ffff:"))
            status, answer = HTTPStatus.OK, self.server.methods[self.path.lstrip("/")](**arguments)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            unfit = f"The coordinator does not understand this call ({error!r}); give it the nodes' hf-detonation."
            status, answer = HTTPStatus.BAD_REQUEST, str(error) if type(error) is ValueError else unfit
            self.close_connection = True
        if self.server.closed:
            self.close_connection = True
            return
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The coordinator says what matters."""
