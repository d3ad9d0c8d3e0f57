"""An open run whose nodes and coordinator can be killed, paused and cut off: real processes, each in its own network.

A scenario runs in a process that has entered namespaces of its own, and forks the nodes from there.
"""

import ctypes
import faulthandler
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from itertools import count, pairwise
from pathlib import Path

import torch
from internet import HOST, PUBLIC, Internet

COORDINATOR = f"{HOST}:29510"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_NEW_USER, _NEW_NET, _DIE_WITH_PARENT = 0x10000000, 0x40000000, 1
_LIBC = ctypes.CDLL(None, use_errno=True)
_TIMES = {
    "protocol.failure_detector": ("SILENCE_SECONDS", "_CONFIRMING_SECONDS"),
    "protocol.peer_table": ("_OVERSLEPT_SECONDS",),
    "protocol.views": ("LEASE_SECONDS", "SILENT_SECONDS", "_FOR_OUTVOTED", "_FOR_SUSPECT", "_FOR_ANY"),
    "gateway.reporter": ("_RETRY_SECONDS",),
    "coordinator.coordinator": ("BEAT_SECONDS", "_REGATHERING_SECONDS"),
    "transport.node": ("TICK_SECONDS", "CALL_SECONDS"),
    "transport.pairs": ("REDIALLING_SECONDS",),
    "transport.pair": ("BEAT_SECONDS", "REDIALLING_SECONDS", "_LONGEST_URGENT_PAUSE", "_LONGEST_PAUSE"),
    "transport.sockets": ("CONNECTING_SECONDS", "UNANSWERED_SECONDS"),
}


def isolate():
    """For a process with one thread."""
    user, group = os.getuid(), os.getgid()
    assert not _LIBC.unshare(_NEW_USER | _NEW_NET), f"no namespace could be made: {os.strerror(ctypes.get_errno())}"
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
        Path("/proc/self", name).write_text(text)


def hasten(factor):
    """Shorten every wait of the protocol alike, and that for a node which stands still in a step much further."""
    for name, constants in _TIMES.items():
        module = import_module(f"hf_detonation.elastic.{name}")
        vars(module).update({each: getattr(module, each) * factor for each in constants})
    import_module("hf_detonation.elastic.protocol.failure_detector").HOLDING_UP_SECONDS = 11 * factor


def wait_until(condition, what, seconds=100):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{what}: not within {seconds} s"
        time.sleep(0.02)
    return found


def fork(function, log, leader=True):
    sys.stdout.flush()
    if pid := os.fork():
        if leader:
            with suppress(OSError):
                os.setpgid(pid, pid)
        return pid
    code = 1
    try:
        _LIBC.prctl(_DIE_WITH_PARENT, signal.SIGKILL)
        for descriptor in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
        sys.stdout, sys.stderr = (open(each, "w", buffering=1, closefd=False) for each in (1, 2))  # noqa: SIM115
        faulthandler.register(signal.SIGUSR1)
        code = function() or 0
    except SystemExit as error:
        code = error.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


class Node:
    """A machine with its `launch`, which does not start it again."""

    def __init__(self, cluster, name, place, folder):
        self.name, self.place, self.folder, self.pid, self._code = name, place, folder, None, None
        self.machine, self._entries, self._read = cluster.machines[place], [], 0

    @property
    def code(self):
        """`None` while it runs."""
        if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def journal(self):
        """What its script has written with `note`."""
        with suppress(FileNotFoundError), (self.folder / "journal").open() as file:
            file.seek(self._read)
            for line in (line for line in file.readlines() if line.endswith("\n")):
                self._entries.append(json.loads(line))
                self._read += len(line)
        return self._entries

    @property
    def step(self):
        return self.journal[-1]["step"] if self.journal else 0

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def order(self, function, *args, process=0):
        """Have its script call `function(*args)` at the end of a step."""
        torch.save((function, args), self.folder / "order")
        os.replace(self.folder / "order", self.folder / f"order-{process}")

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def wait(self, seconds=100):
        wait_until(lambda: self.code is not None, f"the end of node {self.name}", seconds)
        return self.code

    def results(self):
        assert self.wait() == 0, self.log
        return [torch.load(path, weights_only=False) for path in sorted(self.folder.glob("result-*"))]


class Cluster:
    """Call `isolate` first. `script(*args)` runs on each process of each node, in that node's own folder.

    `places` is the number of machines, or the kind of each as `internet.py` names it. A node takes the first free one.
    """

    def __init__(self, script, *args, places=6, folder=None):
        from hf_detonation.elastic.transport.addresses import Address
        from hf_detonation.elastic.transport.calls import Client

        self._script, self._args, self._numbers = script, args, count()
        self._folder = tempfile.TemporaryDirectory(dir=folder)
        self.folder, self.nodes, self._coordinator = Path(self._folder.name), [], None
        os.environ.update(HF_DETONATION_KEY="the cluster's key", GLOO_SOCKET_IFNAME="lo", CLUSTER=str(self.folder))
        self.client = Client(Address.parse(COORDINATOR), 2)
        self._internet = Internet([PUBLIC] * places if isinstance(places, int) else places)
        self.machines = self._internet.machines
        self.start_coordinator(listening_seconds=0)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        running = [node for node in self.nodes if node.code is None]
        if error is not None:
            for node in running:
                node.signal(signal.SIGUSR1)
            time.sleep(0.5)
            error.add_note(f"--- the coordinator\n{(self.folder / 'log').read_text()[-3000:]}")
            for node in dict.fromkeys([*running, *self.nodes[-6:]]):
                error.add_note(f"--- {node.name}, at step {node.step}, code {node.code}\n{self._tail(node)}")
        for node in running:
            node.kill()
        self.kill_coordinator()
        self.client.close()
        self._internet.close()
        self._folder.cleanup()

    @property
    def alive(self):
        return [node for node in self.nodes if node.code is None]

    def start_coordinator(self, listening_seconds=1):
        def serve():
            from hf_detonation.elastic.coordinator.server import Server

            Server(self.client.address, print, listening_seconds).serve()

        self._coordinator = fork(serve, self.folder / "log")
        wait_until(self.status, "the coordinator's start")

    def kill_coordinator(self):
        if self._coordinator is not None:
            os.kill(self._coordinator, signal.SIGKILL)
            os.waitpid(self._coordinator, 0)
            self._coordinator = None

    def kill_all(self):
        """At one moment, and the coordinator too. A new one then starts."""
        for node in self.alive:
            node.signal(signal.SIGSTOP)
        for node in self.alive:
            node.kill()
        self.kill_coordinator()
        self.start_coordinator(0)

    def status(self):
        with suppress(OSError):
            return self.client.call("status")

    def events(self):
        return [(each["name"], each["event"]) for each in self.status()["events"]]

    def start(self, name, processes=1, start_nodes=1, min_nodes=1, args=None, disk=None, fresh=False):
        """`disk` is a node whose `out` folder this one has."""
        place = min(set(range(len(self.machines))) - {node.place for node in self.alive})
        (folder := self.folder / f"{name}-{next(self._numbers)}").mkdir()
        (folder / "log").touch()
        if disk is not None:
            (folder / "out").symlink_to((disk.folder / "out").resolve())
        self.connect(node := Node(self, name, place, folder))
        own = processes, start_nodes, min_nodes, self._args if args is None else args, fresh
        node.pid = fork(lambda: self._launch(node, *own), folder / "log")
        self.nodes.append(node)
        return node

    def found(self, *sizes, **options):
        nodes = [self.start("abcdefgh"[at], size, len(sizes), **options) for at, size in enumerate(sizes)]
        wait_until(lambda: self.status()["state"] != "waiting for nodes", "the start", 30)
        return nodes

    def paths(self):
        """By each node's name, what `status` says of its paths."""
        return {each["name"]: each["path"] for each in self.status()["nodes"]}

    def connect(self, *nodes):
        for node in nodes:
            node.machine.plug_into("hub")
        if any(node.pid for node in nodes):
            self._internet.forget_failed_lookups()

    def cut(self, *nodes):
        """They then reach each other alone."""
        for node in nodes:
            node.machine.plug_into("island")

    def limit(self, mbit, places=None, inward=False):
        """What the nodes at those places can send, or receive."""
        for place in range(len(self.machines)) if places is None else places:
            self.machines[place].limit(mbit, inward)

    def go_on(self, *nodes, steps=3, seconds=100):
        """Until these have taken so many more steps together, and no other has been a member of the last."""
        names, before = sorted(node.name for node in nodes), max(node.step for node in self.nodes)

        def have(node):
            assert node.code is None, f"node {node.name} has ended"
            latest = node.journal[-steps:]
            return len(latest) == steps and all(own["step"] > before and own["nodes"] == names for own in latest)

        wait_until(lambda: all(map(have, nodes)), f"steps of {names}", seconds)

    def finish(self, *nodes):
        """What their scripts return, process after process."""
        (self.folder / "last").write_text(str(max(node.step for node in nodes) + 20))
        os.replace(self.folder / "last", self.folder / "last step")
        return [result for node in nodes for result in node.results()]

    def rows_by_step(self):
        found = {}
        for own in (own for node in self.nodes for own in node.journal if own["nodes"]):
            found.setdefault(own["step"], []).extend(own["rows"])
        return found

    def check_journals(self, nodes=None):
        """At every step all had the same weights, and none was left out or taken twice. Gives the last."""
        weights = {}
        for node in nodes or self.nodes:
            for own, later in pairwise(node.journal):
                assert own["step"] < later["step"], f"node {node.name} has gone from {own} to {later}\n{node.log}"
            for own in node.journal:
                assert weights.setdefault(own["step"], own["weights"]) == own["weights"], f"{node.name} differs: {own}"
        assert sorted(weights) == list(range(min(weights), max(weights) + 1)), "a step is missing"
        assert len(set(weights.values())) > 1, "the weights have not moved"
        return max(weights)

    def _tail(self, node):
        """The end of its log, and where its main threads stand."""
        text, *stacks = re.split("(?:Current t|T)hread 0x", node.log)
        places = ["\n".join(re.findall("hf_detonation/.*", each)[:8]) for each in stacks if " in _work" in each]
        return "\n\n".join([text[-3500:], *places])

    def _launch(self, node, processes, start_nodes, min_nodes, args, fresh):
        from hf_detonation.cli.node_processes import Outcome
        from hf_detonation.elastic.launching.applicant import Applicant
        from hf_detonation.elastic.launching.status_files import StatusFiles
        from hf_detonation.elastic.transport.calls import Client

        node.machine.enter()
        os.chdir(node.folder)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        client, files = Client(self.client.address, 5), StatusFiles(node.folder)
        for attempt in count():
            applicant = Applicant(client, node.name, processes, start_nodes, min_nodes)
            transport = self._start_transport(node, applicant.id)
            seat = applicant.wait_for_seat(print, "unless finished" if attempt else "always")
            seat = replace(seat, folder=str(node.folder), fresh=fresh)
            client.close()
            port = 20000 + (os.getpid() + attempt) % 9000
            work = [lambda rank=rank, s=seat, p=port: self._work(s, rank, p, args) for rank in range(processes)]
            pids, codes = [fork(each, node.folder / "log", leader=False) for each in work], []
            while pids and not files.again.exists():
                for pid, status in [each for pid in pids if (each := os.waitpid(pid, os.WNOHANG))[0]]:
                    pids.remove(pid)
                    codes.append(os.waitstatus_to_exitcode(status))
                time.sleep(0.05)
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            outcome = Outcome.of(next(filter(None, codes), 0) % 256, files)
            with suppress(OSError):
                client.call("end", node=seat.id, ending=outcome.ending, sure=files.finished.exists())
            os.kill(transport, signal.SIGKILL)
            os.waitpid(transport, 0)
            if not outcome.again:
                return outcome.code
            fresh &= not files.member.exists()
            for sign in (files.again, *node.folder.glob("running-*")):
                sign.unlink()

    def _start_transport(self, node, launch):
        """In a process of its own, since one that has a transport's threads could not safely fork the script."""
        from hf_detonation.elastic.fetching.file_server import FileServer
        from hf_detonation.elastic.launching.status_files import StatusFiles
        from hf_detonation.elastic.transport.addresses import Address
        from hf_detonation.elastic.transport.node import NodeTransport

        def serve():
            announced = node.machine.announced and Address(*node.machine.announced)
            with NodeTransport(launch, self.client.address, announced=announced) as transport:
                FileServer(transport, StatusFiles(node.folder))
                os.close(ready)
                signal.pause()

        started, ready = os.pipe()
        pid = fork(serve, node.folder / "log", leader=False)
        os.close(ready)
        os.read(started, 1)
        os.close(started)
        return pid

    def _work(self, seat, rank, port, args):
        import hf_detonation
        from hf_detonation.elastic import open_run

        size = seat.sizes[seat.node]
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
        places = {name: str(value) for name, value in places.items()} | {"MASTER_ADDR": "127.0.0.1"}
        os.environ.update(seat.as_environment() | (places if size > 1 else {}))
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        torch.set_num_threads(1)  # after a fork, threads would race to make torch's pool again
        hf_detonation._prepare_for_open_run()
        try:
            torch.save(self._script(*args), f"result-{rank}")
        except Exception as error:
            sys.last_value = error
            raise
        finally:
            open_run.current().close()


def last_step():
    """In a script: the step after which it is to end, which the scenario names while it runs."""
    with suppress(FileNotFoundError):
        return int(Path(os.environ["CLUSTER"], "last step").read_text())
    return 10**9


def note(step, weights, **more):
    """In a script, on every process. A node that has lost the run's state has nothing to tell."""
    from hf_detonation.distributed.agreement import checksum
    from hf_detonation.elastic import open_run

    run = open_run.current()
    if run.process == 0 and run.gateway.history.whole and not run.is_over:
        member = run.gateway.peer_table.holds and not run.roster.following
        nodes = sorted(each.name for each in run.roster.members) if member else []
        own = {"step": step, "weights": checksum(torch.cat([each.flatten() for each in weights])), "nodes": nodes}
        with open("journal", "a") as file:
            file.write(json.dumps(own | {"time": time.monotonic()} | more) + "\n")
