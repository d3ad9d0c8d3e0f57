"""Seeded faults in open runs, often several at once: `make benchmark-open_soak`. Needs iproute2 and nftables.

No node may hang or fail by itself. At every step all nodes must have the same weights, and no step may be lost or taken
twice. A slow node must be waited for, one that leaves must save, and another run's checkpoints must stay. The seed
fixes the faults and their victims; the moment within a step also depends on the machine. The runs take turns
among layouts of public nodes and nodes behind NAT, so that some pairs are direct and others relayed.
"""

import ctypes
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter
from contextlib import ExitStack, suppress
from importlib import import_module
from itertools import count, cycle
from pathlib import Path
from types import SimpleNamespace

import network
import psutil
from cluster import Cluster, hasten, wait_until
from cluster_scripts import stall_in, with_optimizer, with_plugin, with_trainer
from internet import MAPPED, NAT, PUBLIC
from training import assert_identical

RUNS = [
    (with_optimizer, {}),
    (with_trainer, {}),
    (with_optimizer, {"delay": 2}),
    (with_plugin, {"delay": 1}),
    (with_optimizer, {"method": "streaming_diloco", "sync_every": 4, "fragments": 2}),
    (with_trainer, {"delay": 1}),
    (with_optimizer, {"method": "dense"}),
    (with_optimizer, {"method": "muon_demo", "sync_every": 3}),
    (with_trainer, {"method": "sparseloco", "sync_every": 3}),
    (with_optimizer, {"method": "demo", "replicator": "random", "update": "sign_adamw", "delay": 1}),
    (with_optimizer, {"merge_in_stages": True}),
    (with_trainer, {"merge_in_stages": True, "delay": 1}),
    (with_optimizer, {"method": "muon_demo", "sync_every": 4, "fragments": 2, "delay": 1, "merge_in_stages": True}),
]
LEAST_NODES, MOST_NODES = 3, 5
# Each has a machine more than `MOST_NODES`. Their number shares no factor with that of the `RUNS`.
LAYOUTS = {
    "mixed": [NAT, PUBLIC, NAT, MAPPED, NAT, PUBLIC],
    "relayed": [NAT] * 6,
    "public": [PUBLIC] * 6,
    "mapped": [MAPPED, NAT] * 3,
}
SAVE_STEPS, _NEW_MOUNTS = 10, 0x20000
SAVING = {"save_strategy": "steps", "save_steps": SAVE_STEPS, "save_total_limit": 2}
SAVING |= {"eval_strategy": "steps", "eval_steps": 3 * SAVE_STEPS}


def new_disk(stack):
    """A small one, for a node's `out` folder."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (folder / "out").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "disk", folder / "out"], check=True)
    stack.callback(subprocess.run, ["umount", "--lazy", folder / "out"])
    return SimpleNamespace(folder=folder)


def foreign_checkpoint(stack, settings):
    """Of an earlier experiment with the same script."""
    with Cluster(with_trainer, settings, SAVING, places=1) as cluster:
        cluster.finish(cluster.start("earlier", disk=(disk := new_disk(stack))))
    return max(disk.folder.glob("out/checkpoint-*"))


class Burst:
    """Faults that overlap. Each method strikes, and gives a check that it has fired. One member is spared."""

    NAMES = (
        *("kill", "leave", "ctrl_c", "pause", "cut", "partition", "join", "restart_coordinator"),
        *("slow_callback", "full_disk", "foreign_checkpoints", "mappings_reset", "mappings_lost"),
    )

    def __init__(self, cluster, chance, new_node, foreign, stall_seconds):
        """`foreign` is another run's checkpoint, if the script is one that saves."""
        self._cluster, self._chance, self._new_node = cluster, chance, new_node
        self._foreign, self._stall_seconds = foreign, stall_seconds
        self._spared, *self._victims = chance.sample(cluster.alive, len(cluster.alive))
        self._mending = []

    def choose(self):
        nodes, saves = len(self._cluster.alive), self._foreign is not None
        spare, room = nodes > LEAST_NODES, nodes < MOST_NODES
        weights = [3 * (nodes >= LEAST_NODES), spare, spare, 2, 2, 2, 5 * room, 2, 1, 2 * saves, 4 * saves * room]
        weights += [2 * any(node.machine.router for node in self._cluster.alive)] * 2
        needed = [1, 1, 1, 1, 1, 2, 0, 0, 1, 1, 0, 0, 0]
        weights = [weight * (len(self._victims) >= own) for weight, own in zip(weights, needed, strict=True)]
        return self._chance.choices(self.NAMES, weights)[0]

    def kill(self):
        (victim := self._victims.pop()).kill()
        return lambda: victim.code == -signal.SIGKILL

    def leave(self, number=signal.SIGTERM):
        (victim := self._victims.pop()).signal(number)
        self._mending.append(victim.wait)

        def has_left():
            must_save = self._foreign is not None and "handed over" in victim.log
            saved = victim.folder / f"out/checkpoint-{victim.step}/manifest.json"
            return victim.code == 143 and (saved.exists() or not must_save)

        return has_left

    def ctrl_c(self):
        """Or a terminal that hangs up."""
        return self.leave(self._chance.choice([signal.SIGINT, signal.SIGHUP]))

    def slow_callback(self):
        """For longer than a step is waited for."""
        victim, event = self._victims.pop(), self._chance.choice(["on_save", "on_evaluate", "on_log"])
        victim.order(*((stall_in, event) if self._foreign else (time.sleep,)), self._stall_seconds)
        self._mending.append(lambda: wait_until(lambda: not (victim.folder / "order-0").exists(), "a stall"))
        before = self._spared.log.count("held the others up")
        return lambda: self._spared.log.count("held the others up") == before

    def full_disk(self):
        victim, said = self._victims.pop(), "could not write"
        before, ballast = victim.log.count(f"Node {victim.name} {said}"), victim.folder / "out/ballast"
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))

        os.truncate(ballast, max(ballast.stat().st_size - self._chance.randrange(200_000), 0))

        def make_room():
            wait_until(lambda: victim.log.count(f"Node {victim.name} {said}") > before, "a save that fails")
            step = self._spared.step // SAVE_STEPS * SAVE_STEPS + 2 * SAVE_STEPS
            saved = self._spared.folder / "out"
            wait_until(
                lambda: any(int(p.parent.name[11:]) >= step for p in saved.glob("check*/manifest.json")), "a save"
            )
            ballast.unlink()

        self._mending.append(make_room)
        return lambda: victim.code is None

    def foreign_checkpoints(self):
        """A node joins with some at the run's next steps, and one far ahead."""
        first = self._spared.step // SAVE_STEPS * SAVE_STEPS
        steps = [*range(first, first + 8 * SAVE_STEPS, SAVE_STEPS), 99_990]
        node = self._new_node(lambda out: [shutil.copytree(self._foreign, out / f"checkpoint-{n}") for n in steps])
        node.foreign = len(steps)
        return lambda: bool(node.journal) and "of another run" in node.log

    def pause(self):
        (victim := self._victims.pop()).signal(signal.SIGSTOP)
        processes = psutil.Process(victim.pid).children()
        wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes), "a pause")
        self._mending.insert(0, lambda: victim.signal(signal.SIGCONT))
        return lambda: bool(processes)

    def cut(self, nodes=1):
        victims = [self._victims.pop() for _ in range(nodes)]
        self._cluster.cut(*victims)
        fired = all(each.machine.is_cut for each in victims)
        self._mending.insert(0, lambda: self._cluster.connect(*victims))
        return lambda: fired

    def partition(self):
        return self.cut(self._chance.randint(2, len(self._victims)))

    def mappings_reset(self, resets=True):
        """Some NATs forget all their connections. That is to put nobody out, so the spared member may be behind one."""
        routers = [node.machine.router for node in self._cluster.alive if node.machine.router]
        victims = self._chance.sample(routers, self._chance.randint(1, len(routers)))
        for router in victims:
            router.drop_mappings(resets)
        return lambda: bool(victims)

    def mappings_lost(self):
        """And the packets of those connections vanish."""
        return self.mappings_reset(resets=False)

    def join(self):
        node = self._new_node()
        return lambda: bool(node.journal)

    def restart_coordinator(self):
        self._cluster.kill_coordinator()
        fired = self._cluster.status() is None
        time.sleep(self._chance.random() * 0.5)
        self._cluster.start_coordinator()
        return lambda: fired

    def mend(self):
        """Sometimes before the others have given up on anyone, and sometimes after."""
        time.sleep(self._chance.random() * 0.5)
        if self._chance.random() < 0.6:
            before = self._spared.step
            wait_until(lambda: self._spared.step > before + 8, "steps amid the faults")
        for each in self._mending:
            each()


def count_returns(cluster):
    return sum(node.log.count("coming back") for node in cluster.nodes)


def soak(script, settings, layout, chance, wanted, stall_seconds):
    fired, names, saves = Counter(), count(), script is with_trainer
    with ExitStack() as stack:
        foreign = foreign_checkpoint(stack, settings) if saves else None
        cluster = stack.enter_context(Cluster(script, settings, *[SAVING] * saves, places=LAYOUTS[layout]))

        def new_node(fill=lambda out: None, start_nodes=1):
            fill((disk := new_disk(stack)).folder / "out")
            processes = 1 + (script is not with_optimizer and chance.random() < 0.2)
            return cluster.start(f"n{next(names)}", processes, start_nodes, disk=disk)

        cluster.go_on(*(new_node(start_nodes=4) for _ in range(4)))
        while fired.total() < wanted:
            burst, checks, before = Burst(cluster, chance, new_node, foreign, stall_seconds), [], set(cluster.alive)
            returns = count_returns(cluster)
            for _ in range(chance.choice([1, 2, 2, 3])):
                time.sleep(chance.random() * 0.3)
                name = burst.choose()
                print(f"    {time.monotonic():.1f} {name}", file=(cluster.folder / "log").open("a"))
                checks.append((name, getattr(burst, name)()))
            burst.mend()
            cluster.go_on(*cluster.alive)
            struck = sum(name in ("kill", "leave", "ctrl_c") for name, _ in checks)
            assert len(before - set(cluster.alive)) == struck, "a node has ended by itself"
            assert all(has_fired() for _, has_fired in checks), f"one of {[name for name, _ in checks]} has not fired"
            if all(name.startswith("mappings") for name, _ in checks):
                assert count_returns(cluster) == returns, "a dropped mapping has put a node out"
            fired.update(name for name, _ in checks)
        assert_identical([each["weights"] for each in cluster.finish(*cluster.alive)])
        assert not any("drift" in node.log.replace("drift_repairs", "") for node in cluster.nodes)
        for node in (node for node in cluster.nodes if hasattr(node, "foreign")):
            held = [path.read_bytes() for path in (node.folder / "out").resolve().rglob("manifest.json")]
            assert held.count((foreign / "manifest.json").read_bytes()) == node.foreign, "a checkpoint is lost"
        return fired, cluster.check_journals(), count_returns(cluster)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--faults_per_run", type=int, default=50)
    parser.add_argument("--haste", type=float, default=0.2, help="the protocol's waits, over their defaults")
    parser.add_argument("--first", type=int, default=0, help="the number of the first run")
    arguments = parser.parse_args()
    network.isolate()
    assert not ctypes.CDLL(None).unshare(_NEW_MOUNTS), "no mount namespace could be made"
    import_module("preload")  # so that a new node has nothing left to import
    hasten(arguments.haste)
    fired, steps, returns = Counter(), 0, 0
    for number, ((script, settings), layout) in enumerate(zip(cycle(RUNS), cycle(LAYOUTS))):
        if number < arguments.first:
            continue
        wanted = min(arguments.faults_per_run, arguments.faults - fired.total())
        chance = random.Random(f"{arguments.seed} {number}")
        own = soak(script, settings, layout, chance, wanted, 15 * arguments.haste)
        fired, steps, returns = fired + own[0], steps + own[1], returns + own[2]
        run = f"{script.__name__}, {settings}, {layout}"
        print(f"Run {number} ({run}) is right; {fired.total()} faults have fired.", flush=True)
        if fired.total() >= arguments.faults:
            break
    print(f"\n{fired.total()} faults in {steps} steps. A node was put out and came back {returns} times.")
    print(", ".join(f"{name.replace('_', ' ')} {fired[name]}" for name in Burst.NAMES))


if __name__ == "__main__":
    main()
