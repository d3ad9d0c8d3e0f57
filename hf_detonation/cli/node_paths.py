"""A node's port, and the test of its paths to the other nodes, for `launch` and `doctor --join`."""

import time
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, NamedTuple

from ..elastic.coordinator import paths
from ..elastic.coordinator.status import as_text
from ..elastic.transport import addresses
from ..elastic.transport.addresses import Address

if TYPE_CHECKING:
    from ..elastic.transport.calls import Client
    from ..elastic.transport.node import NodeTransport

_SECONDS, _LINE_SECONDS = 14.0, 8.0
# A node that has not been heard for this long is paused or dead, and no path to it is expected.
_ALIVE_SECONDS = 5.0


def add_port_flags(parser: ArgumentParser, default: str = f"{addresses.NODE_PORT} if it is free") -> None:
    parser.add_argument("--port", type=int, help=f"where the nodes may dial this machine (default: {default})")
    parser.add_argument("--announce", metavar="HOST:PORT", help="the outside address of that port, if it is mapped")


class PortFlags(NamedTuple):
    port: int | None
    announced: Address | None

    @classmethod
    def of(cls, arguments: Namespace) -> "PortFlags":
        if not 0 <= (arguments.port or 0) < 1 << 16:
            raise ValueError(f"--port {arguments.port} is no TCP port; choose one up to 65535.")
        if arguments.announce is None:
            return cls(arguments.port, None)
        return cls(arguments.port, addresses.parse_announced(arguments.announce, arguments.port or addresses.NODE_PORT))


def check_line(transport: "NodeTransport", client: "Client") -> float:
    """Gives the seconds that it took. Raises `OSError` if this node can keep no connection to the coordinator."""
    began = time.monotonic()
    if not transport.wait_for_coordinator(_LINE_SECONDS):
        client.call("discard", text="")
        cause = "Most likely large packets are lost on the way: lower the MTU of this machine's interface or tunnel."
        if not isinstance(failure := transport.line_failure, TimeoutError | None):
            cause = as_text(f"The cause: {failure}")
        raise OSError(
            f"The coordinator at {client.address} answers short calls, but no lasting connection to it can be made. "
            + cause
        )
    return time.monotonic() - began


def examine_paths(transport: "NodeTransport", client: "Client", name: str, spent_seconds: float = 0) -> list[str]:
    """Tests the paths from the node of that name, and words them. Raises `OSError` if there is none to any node."""
    others = client.call("launches", seconds=_ALIVE_SECONDS)
    others.pop(transport.launch, None)
    found = transport.test_paths(list(others), _SECONDS - spent_seconds)
    alive = client.call("launches", seconds=_ALIVE_SECONDS) if len(found) < len(others) else {}
    if not found and (unreached := [each for own, each in others.items() if own in alive]):
        raise OSError(
            as_text(f"There is no path to node {' or '.join(unreached)}, neither directly nor through the coordinator ")
            + f"at {client.address}. Check that no proxy or firewall on the way cuts lasting connections."
        )
    named = {each: found[own] for own, each in others.items() if own in found}
    lines = [f"The path to node {each} is {paths.describe_path(path)}." for each, path in named.items()]
    lines += [f"Node {each} does not answer." for own, each in others.items() if own not in found]
    limit = paths.relay_limit({name: named}, {name: transport.port})
    return [as_text(line) for line in (*lines, limit) if line]
