"""`hf-detonation coordinate`: the meeting point of an open run."""

import ipaddress
import os
import secrets
import signal
import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

from ..distributed import network
from ..distributed.sigterm import outlive_output, stop_signals
from ..elastic.transport import addresses
from ..elastic.transport.addresses import Address

DEFAULT_ADDRESS = f"127.0.0.1:{addresses.COORDINATOR_PORT}"
# The nodes of a run that has lost its coordinator call several times a second.
_LISTENING_SECONDS = 2.0


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "coordinate",
        help="let the nodes of an open run find each other",
        description="Run this on a machine that all nodes can dial: a small one, or one of the nodes. It makes a key "
        "unless HF_DETONATION_KEY is set, and prints the lines to paste on each node.",
    )
    parser.add_argument(
        "--bind", default=DEFAULT_ADDRESS, help="where to listen; 0.0.0.0 is every interface (default: %(default)s)"
    )
    parser.add_argument("--announce", metavar="HOST:PORT", help="the outside address, if the port is mapped")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from ..elastic.coordinator.server import Server

    address = Address.parse(arguments.bind)
    announced = None if arguments.announce is None else addresses.parse_announced(arguments.announce, 0)
    about_key, export = _settle_key()
    try:
        server = Server(address, _say, _LISTENING_SECONDS, is_announced=announced is not None)
    except OSError as error:
        raise OSError(
            f"Cannot listen on {address}: {error.strerror}. Give --bind an address of this machine, or 0.0.0.0, and a "
            "free port. An outside address that is mapped to this machine goes in --announce."
        ) from error
    for number in stop_signals():
        signal.signal(number, lambda *_: server.stop())
    outlive_output()
    outside, advice = _outside_address(server.address, announced)
    _say(f"Listening on {server.address}. {about_key} On each node, run:")
    lines = [*export, f"hf-detonation launch --join {outside} your_script.py"]
    print("", *(f"    {line}" for line in lines), "", *advice, sep="\n", flush=True)
    server.serve()


def _settle_key() -> tuple[str, list[str]]:
    """A sentence on the key, and the line that exports it. A key that the user has set is never printed."""
    from ..elastic.transport import keys

    if os.environ.get(keys.VARIABLE, "").strip():
        keys.secret()
        return f"Every node needs the {keys.VARIABLE} that is set here.", []
    about = f"The key is kept in {keys.kept_path()}."
    if not (key := keys.kept()):
        try:
            key = keys.keep(secrets.token_hex(16))
        except OSError as error:
            key, about = secrets.token_hex(16), f"The key cannot be kept ({error}), so export it before a restart."
    os.environ[keys.VARIABLE] = key
    return about, [f"export {keys.VARIABLE}={key}"]


def _outside_address(bound: Address, announced: Address | None) -> tuple[Address, list[str]]:
    """Where the nodes are to dial, and what to do if they cannot."""
    if announced is not None:
        return Address(announced.host, announced.port or bound.port), []
    if _has(bound.host, "is_loopback") or bound.host == "localhost":
        return bound, [f"Only this machine can join. For others, pass --bind 0.0.0.0:{bound.port}."]
    if (host := addresses.outside_host()) and (port := addresses.mapped_ports().get(bound.port)):
        return Address(host, port), []
    host = network.own_address() if _has(bound.host, "is_unspecified") else bound.host
    advice = (
        f"{host} is a private address. For nodes outside this network, map a public TCP port to port {bound.port} "
        "here, and have them join there; --announce HOST:PORT then prints that address."
    )
    return Address(host, bound.port), [advice] * _has(host, "is_private")


def _has(host: str, quality: str) -> bool:
    with suppress(ValueError):
        return getattr(ipaddress.ip_address(host), quality)
    return False


def _say(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')}  {text}", flush=True)
