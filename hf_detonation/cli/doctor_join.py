"""`hf-detonation doctor --join`: whether this machine and a coordinator reach each other. It takes no seat."""

import time

from ..distributed import network
from ..elastic.transport.calls import MOST_BYTES, Address, Client
from .launch import link_interface

_ENOUGH_SECONDS = 0.5


def examine_link(address: Address) -> tuple[list[str], bool]:
    """The findings, and whether all is well."""
    try:
        client = Client(address)
        status = client.call("status")
    except (OSError, ValueError) as error:
        return [f"FAILED  {error}"], False
    trip = min(_seconds(client, 0) for _ in range(5))
    lines = [f"ok      The coordinator at {address} takes this key; its run is {status['state']}"]
    interface = link_interface(address.host)
    if not (own := next(iter(network.interfaces().get(interface or "", [])), None)):
        return [*lines, f"FAILED  The interface {interface} has no address. Name another in GLOO_SOCKET_IFNAME."], False
    with network.listen(own) as listener:
        answer = client.call("call_back", host=own, port=listener.getsockname()[1])
    if answer["seen"] != own:
        problem = f"It sees this machine as {answer['seen']}, while the other nodes would look for it at {own}"
    else:
        problem = answer["error"] and f"It cannot connect back to a port at {own}: {answer['error']}"
    if problem:
        way_out = "Put all machines in one VPN, join by the coordinator's address there, and let all TCP ports through"
        return [*lines, f"FAILED  {problem} ({interface}). {way_out}."], False
    lines.append(f"ok      It reaches this machine at {own} ({interface}), as the other nodes must")
    size = 1 << 16
    while (seconds := _seconds(client, size) - trip) < _ENOUGH_SECONDS and 4 * size < MOST_BYTES:
        size *= 4
    mbit = 8 * size / max(seconds, 1e-6) / 1e6
    return [*lines, f"ok      Link to it: {mbit:,.0f} Mbit/s upwards, {1000 * trip:.1f} ms per round trip"], True


def _seconds(client: Client, size: int) -> float:
    began = time.perf_counter()
    client.call("discard", text=" " * size)
    return time.perf_counter() - began
