"""Calls to a coordinator: JSON over HTTPS, between parties that hold the same key."""

import json
import ssl
from http import HTTPStatus
from typing import Any, Protocol

import urllib3

from . import keys
from .addresses import Address

MOST_BYTES = 1 << 24
_MOST_CONNECTIONS = 4


class Unreachable(ConnectionError):
    """No coordinator answers."""


class Caller(Protocol):
    def call(self, method: str, /, **arguments: Any) -> Any:
        """Raises `OSError` if no answer comes, and the method's own `ValueError` again."""


class Client:
    """Any thread may call. A call may arrive twice, since one that fails on an idle connection is sent again."""

    def __init__(self, address: Address, timeout_seconds: float = 20.0) -> None:
        self.address, self._timeout_seconds = address, timeout_seconds
        self._context = keys.tls_context(keys.secret(), server=False)
        self._pool = self._new_pool()

    def call(self, method: str, /, **arguments: Any) -> Any:
        try:
            response = self._post(method, json.dumps(arguments).encode())
        except urllib3.exceptions.HTTPError as error:
            self.close()
            cause = error.__cause__ or error.__context__ or error
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise PermissionError(
                    f"The coordinator at {self.address} has another key, so it does not let this machine in. Export "
                    f"the same {keys.VARIABLE} here as there, and install the same version."
                ) from None
            raise Unreachable(
                f"No coordinator answers at {self.address} ({cause}). Start `hf-detonation coordinate --bind "
                f"0.0.0.0:{self.address.port}` on that machine, and let the port through its firewall."
            ) from None
        if response.status == HTTPStatus.NOT_FOUND:
            raise ValueError(f"What answers at {self.address} is a node, or the coordinator of another version.")
        if response.status != HTTPStatus.OK:
            raise ValueError(response.data.decode(errors="replace"))
        return response.json()

    def close(self) -> None:
        """Lets go of the idle connections. The next call makes a new one."""
        before, self._pool = self._pool, self._new_pool()
        before.close()

    def _post(self, method: str, body: bytes) -> urllib3.BaseHTTPResponse:
        try:
            return self._pool.request("POST", f"/call/{method}", body)
        except (urllib3.exceptions.ProtocolError, urllib3.exceptions.ClosedPoolError):
            self.close()  # a NAT has forgotten the connection, and most likely the others too
            return self._pool.request("POST", f"/call/{method}", body)

    def _new_pool(self) -> urllib3.HTTPSConnectionPool:
        return urllib3.HTTPSConnectionPool(
            *self.address,
            timeout=self._timeout_seconds,
            maxsize=_MOST_CONNECTIONS,
            retries=False,
            ssl_context=self._context,
            assert_hostname=False,
        )
