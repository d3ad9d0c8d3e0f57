"""Addresses as people type them, and those at which other nodes may reach this one."""

import os
import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

COORDINATOR_PORT, NODE_PORT = 29510, 29511
# RunPod and Vast.ai give a container's outside address, and the outside number of each mapped port.
_OUTSIDE_HOSTS, _MAPPED_PORT = ("RUNPOD_PUBLIC_IP", "PUBLIC_IPADDR"), re.compile(r"(?:RUNPOD|VAST)_TCP_PORT_(\d+)")
_LAST_PORT = 65535


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = COORDINATOR_PORT) -> "Address":
        with suppress(ValueError):
            parts = urlsplit(text.strip() if "//" in text else f"//{text.strip()}")
            if parts.hostname and not parts.path.strip("/") and re.fullmatch(r"[\w.:%-]+", parts.hostname):
                return cls(parts.hostname, default_port if parts.port is None else parts.port)
        port = default_port or COORDINATOR_PORT
        raise ValueError(f"{text!r} is no address; write it as 10.0.0.1:{port}, or [fd00::1]:{port}.")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_announced(text: str, default_port: int) -> Address:
    address = Address.parse(text, default_port)
    if address.host in ("0.0.0.0", "::"):
        raise ValueError(f"--announce {text} is no address that others can dial; give this machine's outside address.")
    return address


def mapped_ports() -> dict[int, int]:
    """By its number in this rented container, the outside number of each mapped port."""
    found = {
        int(inside[1]): int(value)
        for name, value in os.environ.items()
        if (inside := _MAPPED_PORT.fullmatch(name)) and value.strip().isdecimal()
    }
    # Both vendors take a number beyond the last port as a request for the same number inside and outside.
    return {outside if inside > _LAST_PORT else inside: outside for inside, outside in sorted(found.items())}


def outside_host() -> str | None:
    """That of this rented container, if its vendor tells it."""
    return next((host for name in _OUTSIDE_HOSTS if (host := os.environ.get(name, "").strip())), None)


def ports_to_try(announced: Address | None) -> list[int]:
    """For a node that was given no `--port`. It listens on the first that is free."""
    mapped = mapped_ports()
    if announced is not None:
        return [next((inside for inside, outside in mapped.items() if outside == announced.port), NODE_PORT)]
    usable = [port for port in mapped if port >= 1024 and port != COORDINATOR_PORT]
    return [*sorted(usable, key=lambda port: port != NODE_PORT), NODE_PORT, 0]
