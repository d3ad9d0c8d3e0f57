"""`hf-detonation fetch`: brings an open run's model to this machine, which needs no GPU and no script."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ..distributed.sigterm import exit_at_stop_signals
from ..elastic.transport.addresses import Address
from .node_paths import PortFlags, add_port_flags


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "fetch",
        help="copy an open run's model to this machine",
        description="It writes the model as it is now, ready for from_pretrained. Run it on any machine with the key.",
    )
    parser.add_argument("address", help="the coordinator, as in 10.0.0.1:29510")
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument(
        "--follow", action="store_true", help="keep the newest checkpoint and the best model too, until the final model"
    )
    add_port_flags(parser, "any")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from .fetching import fetch

    exit_at_stop_signals()
    fetch(Address.parse(arguments.address), arguments.folder, arguments.follow, PortFlags.of(arguments))
