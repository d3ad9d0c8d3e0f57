"""Runs a node's transport, or the coordinator, in a process other than the script's, as the commands do."""

import subprocess
import sys
import threading
from contextlib import ExitStack

from hf_detonation.elastic.coordinator.server import Server
from hf_detonation.elastic.transport.addresses import Address
from hf_detonation.elastic.transport.node import NodeTransport

COORDINATOR = "the coordinator"
_STARTED = []  # each ends when its input closes


def start(launch, coordinator):
    """The transport has that id, and ends with this process."""
    _STARTED.append(subprocess.Popen([sys.executable, __file__, launch, str(coordinator)], stdin=-1, stdout=-1))
    assert _STARTED[-1].stdout.readline(), "the transport has not started"


if __name__ == "__main__":
    with ExitStack() as stack:
        if sys.argv[1] == COORDINATOR:
            threading.Thread(target=Server(Address.parse(sys.argv[2])).serve, daemon=True).start()
        else:
            stack.enter_context(NodeTransport(sys.argv[1], Address.parse(sys.argv[2])))
        print(flush=True)
        sys.stdin.read()
