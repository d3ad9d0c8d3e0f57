"""`hf-detonation logs`: the end of a node's output, also after the node has failed or vanished."""

from argparse import Namespace
from typing import Any

from ..config.validation import check_whole
from ..elastic.coordinator.status import as_text
from ..elastic.transport.addresses import Address
from .coordinate import DEFAULT_ADDRESS

_OF_ONE, _OF_EACH = 200, 10


def add_command(commands: Any) -> None:
    parser = commands.add_parser("logs", help="show the end of a node's output, also after it has failed")
    parser.add_argument("address", nargs="?", default=DEFAULT_ADDRESS, help="the coordinator (default: %(default)s)")
    parser.add_argument("--name", help="of the node, as `status` shows it (default: all)")
    parser.add_argument("--lines", type=int, help=f"of each node (default: {_OF_ONE} with --name, else {_OF_EACH})")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from ..elastic.transport.calls import Client

    usual = _OF_EACH if arguments.name is None else _OF_ONE
    count = usual if arguments.lines is None else check_whole("--lines", arguments.lines, 1)
    outputs = Client(Address.parse(arguments.address)).call("output", name=arguments.name)
    if not outputs:
        print("No node has sent any output yet.")
    for name, text in outputs.items():
        prefix = f"{name}: " if arguments.name is None else ""
        for line in text.rstrip("\r\n").split("\n")[-count:]:
            print(as_text(prefix + line.expandtabs()))
