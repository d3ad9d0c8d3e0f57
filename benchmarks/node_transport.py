"""Runs a node's transport in a process other than its script's, as `hf-detonation launch` does."""

import subprocess
import sys

from hf_detonation.elastic.transport.addresses import Address
from hf_detonation.elastic.transport.node import NodeTransport

_STARTED = []  # each ends when its input closes


def start(launch, coordinator):
    """The transport has that id, and ends with this process."""
    _STARTED.append(subprocess.Popen([sys.executable, __file__, launch, str(coordinator)], stdin=-1, stdout=-1))
    assert _STARTED[-1].stdout.readline(), "the transport has not started"


if __name__ == "__main__":
    with NodeTransport(sys.argv[1], Address.parse(sys.argv[2])):
        print(flush=True)
        sys.stdin.read()
