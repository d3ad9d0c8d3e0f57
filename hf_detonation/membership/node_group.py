"""The gloo groups between the nodes' gateways: torchft's, with addresses that pass through the coordinator."""

import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torchft import ProcessGroupGloo

from ..distributed.waiting import OTHER_NODES, WAITS, NoAnswer, silence_warning, waiting_for
from .calls import Client, Unreachable
from .seat import Seat

_INTERFACE = "GLOO_SOCKET_IFNAME"
_CONNECTING_SECONDS = 20.0


class _Store(dist.Store):
    """torch's TCPStore lets anyone in, so the coordinator stands in for it."""

    def __init__(self, client: Client, seat: Seat, name: str) -> None:
        super().__init__()
        self._client, self._run, self._name = client, seat.run, name
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._known[key] = bytes(value)
        self._client.call("put", run=self._run, key=f"{self._name}/{key}", value=self._known[key].hex())

    def get(self, key: str) -> bytes:
        while key not in self._known:
            if (value := self._client.call("get", run=self._run, key=f"{self._name}/{key}")) is not None:
                self._known[key] = bytes.fromhex(value)
        return self._known[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class NodeGroup(ProcessGroupGloo):
    def __init__(self, client: Client, seat: Seat, name: str, timeout_seconds: float) -> None:
        super().__init__(timedelta(seconds=timeout_seconds))
        self._store = _Store(client, seat, name)  # torch keeps no reference to its Python half
        self._interface = seat.interface
        try:
            self._pg = self._create_pg(self._store, seat.node, len(seat.nodes))
        except (RuntimeError, ValueError, Unreachable) as error:
            others = " or ".join(name for node, name in enumerate(seat.names) if node != seat.node)
            raise NoAnswer(
                f"This node could not connect to node {others}. Nodes must reach each other on any TCP port, as they "
                f"do in a VPN. The cause: {error}"
            ) from error

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> Any:
        with _listening_on(self._interface):
            return super()._create_pg(store, rank, world_size)

    def rank(self) -> int:
        return self.parent.rank()


def connect_gateways(client: Client, seat: Seat, names: Sequence[str], timeout_seconds: float) -> dict[str, NodeGroup]:
    with waiting_for(OTHER_NODES):
        try:
            _meet(client, seat, timeout_seconds)
        except (OSError, ValueError) as error:
            raise NoAnswer(str(error)) from None
        return {name: NodeGroup(client, seat, name, min(timeout_seconds, _CONNECTING_SECONDS)) for name in names}


def _meet(client: Client, seat: Seat, timeout_seconds: float) -> None:
    """A script may load for long before it connects. Once all are here, connecting is quick or will never be."""
    client.call("put", run=seat.run, key=f"arrived/{seat.node}", value="")
    began = time.monotonic()
    for node, name in enumerate(seat.names):
        told = False
        while client.call("get", run=seat.run, key=f"arrived/{node}") is None:
            waited = time.monotonic() - began
            if waited > timeout_seconds:
                raise NoAnswer(f"No answer from node {name}, whose script has not come as far as connecting.")
            if waited > WAITS.patience_seconds and not told:
                told = True
                warnings.warn(silence_warning(f"node {name}", waited), stacklevel=1)


@contextmanager
def _listening_on(interface: str | None) -> Iterator[None]:
    """gloo takes its interface from the environment alone. The node's other groups stay on the loopback one."""
    before = os.environ.get(_INTERFACE)
    os.environ.update({_INTERFACE: interface} if interface else {})
    try:
        yield
    finally:
        os.environ.pop(_INTERFACE, None)
        os.environ.update({} if before is None else {_INTERFACE: before})
