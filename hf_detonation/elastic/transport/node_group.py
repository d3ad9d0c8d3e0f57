"""The gloo groups between two gateways, with addresses that pass through the coordinator."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...distributed.waiting import OTHER_NODES, WAITS, NoAnswer, silence_warning, waiting_for
from ..launching.seat import Seat
from .calls import Client

CONNECTING_SECONDS = 20.0


class _Store(dist.Store):
    """torch's TCPStore lets anyone in, so the coordinator stands in for it."""

    def __init__(self, client: Client, run: str, prefixes: tuple[str, str], wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._client, self._run, self._prefixes, self._wanted = client, run, prefixes, wanted
        self._own: dict[str, bytes] = {}
        self._theirs: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._own[key] = bytes(value)

    def get(self, key: str) -> bytes:
        while key not in self._own and key not in self._theirs:
            if not self._wanted():
                raise NoAnswer("The connection is no longer wanted.")
            try:
                for name, own in self._own.items():  # each time, since a new coordinator has none of them
                    self._client.call("put", run=self._run, key=f"{self._prefixes[0]} {name}", value=own.hex())
                if (value := self._client.call("get", run=self._run, key=f"{self._prefixes[1]} {key}")) is not None:
                    self._theirs[key] = bytes.fromhex(value)
            except (OSError, ValueError):
                time.sleep(0.2)
        return (self._own | self._theirs)[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class Dialler:
    """All of a gateway's connections share one port, and one thread of gloo's."""

    def __init__(self, client: Client, run: str, interface: str | None) -> None:
        gloo: Any = dist.ProcessGroupGloo
        self._client, self._run = client, run
        self._device = gloo.create_device(interface=interface) if interface else gloo.create_default_device()

    def connect(self, own: str, other: str, name: str, wanted: Callable[[], bool]) -> Any:
        """Both must call this. Raises `RuntimeError` if it fails, or is no longer `wanted`."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # gloo tries for five times its timeout.
        options._devices, options._threads = [self._device], 1
        options._timeout = timedelta(seconds=CONNECTING_SECONDS / 5)
        store = _Store(self._client, self._run, (f"{own} {other} {name}", f"{other} {own} {name}"), wanted)
        try:
            return gloo(store, int(own > other), 2, options)
        finally:
            with suppress(OSError):
                self._client.close()


def meet(client: Client, seat: Seat, timeout_seconds: float) -> None:
    """A founding node's script may load for long. Once all are here, connecting is quick or will never be."""
    began = time.monotonic()
    with waiting_for(OTHER_NODES):
        try:
            client.call("put", run=seat.run, key=f"{seat.id} arrived", value="")
            for node in seat.nodes:
                told = False
                while client.call("get", run=seat.run, key=f"{node['id']} arrived") is None:
                    name, waited = node["name"], time.monotonic() - began
                    if waited > timeout_seconds:
                        raise NoAnswer(f"No answer from node {name}, whose script has not come as far as connecting.")
                    if waited > WAITS.patience_seconds and not told:
                        told = True
                        warnings.warn(silence_warning(f"node {name}", waited), stacklevel=1)
        except (OSError, ValueError) as error:
            raise NoAnswer(str(error)) from None
