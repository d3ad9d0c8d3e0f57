"""`hf-detonation status`: how an open run and each of its nodes are doing."""

import json
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..elastic.transport.addresses import Address
from .coordinate import DEFAULT_ADDRESS
from .status_text import describe

if TYPE_CHECKING:
    from ..elastic.transport.calls import Client

_WATCH_SECONDS = 2


def add_command(commands: Any) -> None:
    parser = commands.add_parser("status", help="show an open run's step, loss and nodes")
    parser.add_argument("address", nargs="?", default=DEFAULT_ADDRESS, help="the coordinator (default: %(default)s)")
    parser.add_argument("--watch", action="store_true", help="keep it up to date, with the loss as a curve")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from ..elastic.transport.calls import Client, Unreachable

    client, show = Client(Address.parse(arguments.address)), json.dumps if arguments.json else describe
    if not arguments.watch:
        print(show(client.call("status")))
        return
    with suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not arguments.json:
            _watch_in_terminal(client)
        while True:
            try:
                print(show(client.call("status")), flush=True)
            except Unreachable as error:
                print(error, file=sys.stderr, flush=True)
            time.sleep(_WATCH_SECONDS)


def _watch_in_terminal(client: "Client") -> None:
    from rich.live import Live
    from rich.text import Text

    from ..elastic.transport.calls import Unreachable
    from .watch import draw

    with Live(screen=True, auto_refresh=False) as live:
        while True:
            try:
                live.update(draw(client.call("status"), client.call("loss_curve"), *live.console.size), refresh=True)
            except Unreachable as error:
                live.update(Text(str(error), "red"), refresh=True)
            time.sleep(_WATCH_SECONDS)
