"""Two network namespaces joined by a virtual cable. They need no privileges, and reach nothing else."""

import subprocess
from contextlib import ExitStack, contextmanager

ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACE = "link0"


@contextmanager
def two_nodes():
    """For each node, the words that run a command inside it."""
    with ExitStack() as stack:

        def hold(*command):
            # `cat` keeps the namespace alive until its input closes.
            holder = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1)
            assert stack.enter_context(holder).stdout.readline(), "no network namespace could be made"
            return holder.pid, ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

        _, first = hold("unshare", "--map-root-user", "--net")
        pid, second = hold(*first, "unshare", "--net")
        steps = [(first, f"link add {INTERFACE} type veth peer name {INTERFACE} netns {pid}")]
        for node, address in zip((first, second), ADDRESSES, strict=True):
            steps += [(node, f"address add {address}/24 dev {INTERFACE}")]
            steps += [(node, f"link set {device} up") for device in ("lo", INTERFACE)]
        for node, step in steps:
            subprocess.run([*node, "ip", *step.split()], check=True)
        yield first, second
