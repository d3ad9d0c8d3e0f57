"""`hf-detonation stop`: all nodes of an open run save the same step, and end."""

import time
from argparse import Namespace
from typing import Any

from ..elastic.coordinator.status import as_text
from ..elastic.transport.addresses import Address
from .coordinate import DEFAULT_ADDRESS

_POLL_SECONDS = 0.3


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "stop",
        help="have all nodes of an open run save the same step, and end",
        description="It returns once all have ended. The same `launch` lines then go on from that step.",
    )
    parser.add_argument("address", nargs="?", default=DEFAULT_ADDRESS, help="the coordinator (default: %(default)s)")
    parser.add_argument("--without_saving", action="store_true", help="stop a plain loop, which cannot be made to save")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from ..elastic.transport.calls import Client

    client = Client(Address.parse(arguments.address))
    client.call("stop", without_saving=arguments.without_saving)
    print("The nodes stop after their present step, and once any `fetch --follow` has their save.", flush=True)
    while client.call("is_stopping"):
        time.sleep(_POLL_SECONDS)
    status = client.call("status")
    if status["state"] == "finished":
        print(f"The run has finished, at step {status['step']}.")
    else:
        print(f"The run has stopped at step {status['step']}. To go on, give the same `launch` lines again.")
    for node in (each for each in status["nodes"] if each["state"] not in ("left", "finished")):
        print(as_text(f"Node {node['name']}: {node['state']}"))
