"""`hf-detonation leave`: takes a node out of an open run, at no cost to the run."""

import socket
import time
from argparse import Namespace
from typing import Any

from ..elastic.transport.addresses import Address
from .coordinate import DEFAULT_ADDRESS
from .launch import name_from

_POLL_SECONDS = 0.3


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "leave",
        help="let a node of an open run hand over, and end",
        description="It returns once the node has left. Run it on any machine that has the HF_DETONATION_KEY.",
    )
    parser.add_argument("address", nargs="?", default=DEFAULT_ADDRESS, help="the coordinator (default: %(default)s)")
    parser.add_argument("--name", help="of the node, as `status` shows it (default: this machine's host name)")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from ..elastic.transport.calls import Client

    client, name = Client(Address.parse(arguments.address)), arguments.name or name_from(socket.gethostname())
    node = client.call("leave", name=name)
    print(f"Node {name} leaves after its present step.", flush=True)
    while client.call("has_node", node=node):
        time.sleep(_POLL_SECONDS)
    print(f"Node {name} has left.")
