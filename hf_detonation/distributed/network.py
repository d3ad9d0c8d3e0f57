"""This machine's addresses, the one at which gloo will listen, and whether a peer's can be reached."""

import ipaddress
import os
import socket
import time
from contextlib import suppress

import psutil

_NOBODY = "192.0.2.1"  # an address that is kept for examples, so only the default route leads there


def interfaces() -> dict[str, list[str]]:
    families = (socket.AF_INET, socket.AF_INET6)
    found = psutil.net_if_addrs().items()
    return {name: [each.address for each in own if each.family in families] for name, own in found}


def interface_of(address: str | None) -> str | None:
    named = next((name for name, addresses in interfaces().items() if address in addresses), None)
    return named or (interface_of("127.0.0.1") if address != "127.0.0.1" and str(address).startswith("127.") else None)


def loopback() -> str:
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def gloo_address() -> str | None:
    """That of the chosen interface, if it has one. Without a choice, the host name's if it is ours, or the loopback."""
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return next(iter(interfaces().get(chosen.split(",")[0], [])), None)
    with suppress(OSError):
        for *_, (address, *_) in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            if interface_of(str(address)):
                return str(address)
    return "127.0.0.1"


def interface_towards(host: str) -> str | None:
    return interface_of(_address_towards(host))


def own_address() -> str:
    """The one that other machines are likeliest to reach: a public one, or else that of the default route."""
    found = [ipaddress.ip_address(each) for own in interfaces().values() for each in own if ":" not in each]
    public = (str(each) for each in found if each.is_global)
    other = next((str(each) for each in found if not each.is_loopback), "127.0.0.1")
    return next(public, None) or _address_towards(_NOBODY) or other


def _address_towards(host: str) -> str | None:
    """By the routing table; nothing is sent."""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    return None


def listen(address: str) -> socket.socket:
    """On a port that the system picks, as gloo does."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=4096)


def round_trip_seconds(address: str, port: int) -> float:
    """The quickest of a few TCP handshakes. Raises `OSError` if there is no way through."""
    times = []
    for _ in range(5):
        began = time.perf_counter()
        with socket.create_connection((address, port), timeout=5):
            times.append(time.perf_counter() - began)
    return min(times)
