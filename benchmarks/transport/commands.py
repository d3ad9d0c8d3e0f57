"""Two nodes train by the real commands, as users without privilege, in each layout of NAT and with UDP blocked."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from cluster import wait_until
from internet import MAPPED, NAT, PUBLIC, Internet

PORT, OUTSIDE_PORT, STEPS = 29510, 41000, 100
# In a user namespace within ours, a program has no capability, and none over our network either.
AS_USER = ["unshare", "--map-user=1000", "--map-group=1000"]


class Layout(NamedTuple):
    words: str
    kinds: list[str]
    """The first two machines are the nodes, and the last has the coordinator."""
    path: str


LAYOUTS = {
    "nat": Layout("Both behind NAT, at the same private address", [NAT, NAT, PUBLIC], "relayed"),
    "public": Layout("One public, and one behind NAT", [PUBLIC, NAT, PUBLIC], "direct"),
    "mapped": Layout("Both behind NAT, one with a mapped port and `--announce`", [MAPPED, NAT, PUBLIC], "direct"),
    "on_node": Layout("The coordinator on a public node, and one behind NAT", [NAT, PUBLIC], "direct"),
    "on_nat_node": Layout("Both behind NAT, with the coordinator at a mapped port of one", [NAT, NAT], "relayed"),
}


class Command:
    """`hf-detonation` on a machine. It keeps each line of its output, with the time at which that came."""

    def __init__(self, machine, words, folder, environment, python=sys.executable):
        folder.mkdir(exist_ok=True)
        command = [*machine.inside, *AS_USER, Path(python).with_name("hf-detonation"), *words]
        own = {
            name: value for name, value in os.environ.items() if name not in ("HF_DETONATION_KEY", "GLOO_SOCKET_IFNAME")
        }
        self.folder, self.lines = folder, []
        self.process = subprocess.Popen(command, cwd=folder, env=own | environment, stdout=-1, stderr=-2, text=True)
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if error is not None:
            error.add_note(f"--- {self.folder.name}\n" + "".join(line for _, line in self.lines[-40:]))
        if self.process.poll() is None:
            for each in [own := psutil.Process(self.process.pid), *own.children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()
        self.process.wait()

    def find(self, pattern):
        """The time of the first line that has it, and its match."""
        return next(((at, found) for at, line in self.lines if (found := re.search(pattern, line))), None)

    def steps(self):
        """Those that its script has taken."""
        assert self.process.poll() is None, "a node has ended"
        with suppress(FileNotFoundError):
            return [int(each) for each in (self.folder / "steps").read_text().split()]
        return []

    def _read(self):
        for line in self.process.stdout:
            self.lines.append((time.monotonic(), line))


def train_in_layouts(arguments):
    for layout in map(LAYOUTS.get, arguments.layouts):
        with ExitStack() as stack:
            path, seconds = train(stack, layout)
        figure = f"Equal weights; {path}; the path test took {seconds:.1f} s"
        yield layout.words, figure, f"Equal weights; {layout.path}; at most 15 s"


def train(stack, layout):
    """The nodes paste the lines that the coordinator prints. Gives the path's kind, and the seconds of its test."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    machines = stack.enter_context(Internet(layout.kinds)).machines
    for machine in machines:
        machine.block_udp()
    host, words = machines[-1], ["coordinate", "--bind", f"0.0.0.0:{PORT}"]
    if host.router:
        host.router.map_port(OUTSIDE_PORT, PORT)
        words += ["--announce", f"{host.host}:{OUTSIDE_PORT}"]
    home = {"XDG_STATE_HOME": str(folder)}  # where it keeps its key
    coordinator = stack.enter_context(Command(host, words, folder / "coordinator", home))
    address = wait_until(lambda: coordinator.find(r"launch --join (\S+)"), "the lines to paste")[1][1]
    key = dict([coordinator.find(r"export (\w+)=(\w+)")[1].groups()])

    nodes = []
    for number, machine in enumerate(machines[:2]):
        # Like many NATs, ours does not lead from inside to its own mapped port.
        words = ["launch", "--join", f"127.0.0.1:{PORT}" if machine is host and host.router else address]
        words += ["--announce", "{}:{}".format(*machine.announced)] if machine.announced else []
        script = Path(__file__).resolve().with_name("train.py")
        nodes.append(stack.enter_context(Command(machine, [*words, script], folder / f"node {number}", key)))
    wait_until(lambda: all(len(node.steps()) > 3 for node in nodes), "steps of both nodes", 200)
    (folder / "last").write_text(str(max(node.steps()[-1] for node in nodes) + STEPS))
    os.replace(folder / "last", folder / "last step")

    assert not any(node.process.wait(200) for node in nodes), "a node has failed"
    first, second = (json.loads((node.folder / "result").read_text()) for node in nodes)
    assert first["weights"] == second["weights"] and first["has_learned"], (first, second)
    tests = [
        (node.find("This is node")[0], *found) for node in nodes if (found := node.find(r"path to node \S+ is (\w+)"))
    ]
    return " and ".join({found[1] for *_, found in tests}), max(ended - began for began, ended, _ in tests)
