"""`hf-detonation coordinate`: the meeting point of an open run."""

import time
from argparse import Namespace
from typing import Any

from ..distributed.sigterm import exit_at_stop_signals
from .extras import require_open

DEFAULT_ADDRESS = "127.0.0.1:29510"
# The nodes of a run that has lost its coordinator call several times a second.
_LISTENING_SECONDS = 2.0


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "coordinate",
        help="let the nodes of an open run find each other",
        description="Run this on any small machine, or on one of the nodes, with HF_DETONATION_KEY set.",
    )
    parser.add_argument("--bind", default=DEFAULT_ADDRESS, help="the only address to listen on (default: %(default)s)")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    require_open()
    from ..elastic.coordinator.coordinator import Coordinator
    from ..elastic.transport.calls import Address

    address = Address.parse(arguments.bind)
    try:
        coordinator = Coordinator(address, _say, _LISTENING_SECONDS)
    except OSError as error:
        raise OSError(
            f"Cannot listen on {address}: {error.strerror}. Give --bind an address of this machine, and a free port."
        ) from error
    _say(f"Listening on {coordinator.address}.")
    _say(f"On each node, run: hf-detonation launch --join {coordinator.address} your_script.py")
    exit_at_stop_signals(0)
    coordinator.serve()


def _say(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')}  {text}", flush=True)
