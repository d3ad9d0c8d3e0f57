"""`hf-detonation doctor --join`: how this machine reaches a coordinator and its nodes. It takes no seat."""

import secrets
import time
from collections.abc import Iterator

from ..elastic.coordinator.paths import describe_rate, describe_trip
from ..elastic.transport.addresses import Address, ports_to_try
from ..elastic.transport.calls import MOST_BYTES, Client
from ..elastic.transport.node import NodeTransport
from .node_paths import PortFlags, check_line, examine_paths

_ENOUGH_SECONDS = 0.5


def examine_link(address: Address, flags: PortFlags, name: str) -> tuple[list[str], bool]:
    """The findings, and whether all is well."""
    lines: list[str] = []
    try:
        for finding in _findings(Client(address), flags, name):
            lines.append(f"ok      {finding}")
    except (OSError, ValueError) as error:
        return [*lines, f"FAILED  {error}"], False
    return lines, True


def _findings(client: Client, flags: PortFlags, name: str) -> Iterator[str]:
    yield f"The coordinator at {client.address} takes this key; its run is {client.call('status')['state']}"
    with NodeTransport(secrets.token_hex(8), client.address, *flags) as transport:
        check_line(transport, client)
        yield _link_to_coordinator(client)
        yield _own_port(client, transport, flags)
        yield from (line.removesuffix(".") for line in examine_paths(transport, client, name))


def _link_to_coordinator(client: Client) -> str:
    trip, size = min(_seconds(client, 0) for _ in range(5)), 1 << 16
    while (seconds := _seconds(client, size) - trip) < _ENOUGH_SECONDS and 4 * size < MOST_BYTES:
        size *= 4
    return f"Link to it: {describe_rate(size / max(seconds, 1e-6))} upwards, {describe_trip(trip)} per round trip"


def _own_port(client: Client, transport: NodeTransport, flags: PortFlags) -> str:
    own = [Address(host or client.address.host, port) for host, port in transport.addresses]
    answers = client.call("call_back", launch=transport.launch, addresses=own)
    reached = [each for each, leads_here in zip(own, answers, strict=True) if leads_here]
    if flags.announced is not None and not reached:
        raise ValueError(
            f"--announce {flags.announced} does not lead to port {transport.port} of this machine. Map it to that "
            "port, or name the port that it is mapped to with --port. Without --announce, this node is relayed."
        )
    if reached:
        return f"It reaches this machine at {reached[0]}, so paths to this node are direct"
    if flags.port is None and transport.port not in (usual := ports_to_try(flags.announced)):
        return f"Port {usual[0]} is not tested, since it is in use. If a node runs here, `status` shows its paths"
    return (
        "It cannot dial this machine, so paths to other such nodes are relayed. To make them direct, let TCP port "
        f"{transport.port} be reached from outside, with --announce HOST:PORT if the outside number differs"
    )


def _seconds(client: Client, size: int) -> float:
    began = time.perf_counter()
    client.call("discard", text=" " * size)
    return time.perf_counter() - began
