"""Seeded faults in open runs, often several at once: `make benchmark-open_soak`. Needs Linux and iproute2.

No node may hang or fail by itself. At every step all nodes must have the same weights, and no step may be lost or taken
twice. The seed fixes the faults and their victims; the moment within a step also depends on the machine.
"""

import random
import signal
import time
from argparse import ArgumentParser
from collections import Counter
from importlib import import_module
from itertools import count, cycle

import network
import psutil
from cluster import Cluster, hasten, wait_until
from cluster_scripts import with_optimizer, with_plugin, with_trainer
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
    (with_optimizer, {"replicator": "random", "update": "sign_adamw", "delay": 1}),
    (with_optimizer, {"merge_in_stages": True}),
    (with_trainer, {"merge_in_stages": True, "delay": 1}),
    (with_optimizer, {"method": "muon_demo", "sync_every": 4, "fragments": 2, "delay": 1, "merge_in_stages": True}),
]
FAULTS_PER_RUN, LEAST_NODES, MOST_NODES = 50, 3, 5


class Burst:
    """Faults that overlap. Each method strikes, and gives a check that it has fired. One member is spared."""

    NAMES = ("kill", "leave", "pause", "cut", "partition", "join", "restart_coordinator")

    def __init__(self, cluster, chance, new_node):
        self._cluster, self._chance, self._new_node = cluster, chance, new_node
        self._spared, *self._victims = chance.sample(cluster.alive, len(cluster.alive))
        self._mending = []

    def choose(self):
        nodes = len(self._cluster.alive)
        weights = [3 * (nodes > LEAST_NODES - 1), nodes > LEAST_NODES, 2, 2, 2, 5 * (nodes < MOST_NODES), 2]
        needed = [1, 1, 1, 1, 2, 0, 0]
        weights = [weight * (len(self._victims) >= own) for weight, own in zip(weights, needed, strict=True)]
        return self._chance.choices(self.NAMES, weights)[0]

    def kill(self):
        (victim := self._victims.pop()).kill()
        return lambda: victim.code == -signal.SIGKILL

    def leave(self):
        (victim := self._victims.pop()).signal(signal.SIGTERM)
        self._mending.append(victim.wait)
        return lambda: victim.code == 143

    def pause(self):
        (victim := self._victims.pop()).signal(signal.SIGSTOP)
        processes = psutil.Process(victim.pid).children()
        wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes), "a pause")
        self._mending.insert(0, lambda: victim.signal(signal.SIGCONT))
        return lambda: bool(processes)

    def cut(self, nodes=1):
        victims = [self._victims.pop() for _ in range(nodes)]
        self._cluster.cut(*victims)
        fired = all(self._cluster.is_cut(each) for each in victims)
        self._mending.insert(0, lambda: self._cluster.connect(*victims))
        return lambda: fired

    def partition(self):
        return self.cut(self._chance.randint(2, len(self._victims)))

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


def soak(script, settings, chance, wanted):
    fired, names = Counter(), count()
    with Cluster(script, settings, places=MOST_NODES + 1) as cluster:

        def new_node():
            return cluster.start(f"n{next(names)}", 1 + (script is not with_optimizer and chance.random() < 0.2))

        cluster.go_on(*cluster.found(1, 1, 1, 1))
        while fired.total() < wanted:
            burst, checks, before = Burst(cluster, chance, new_node), [], set(cluster.alive)
            for _ in range(chance.choice([1, 2, 2, 3])):
                time.sleep(chance.random() * 0.3)
                name = burst.choose()
                print(f"    {time.monotonic():.1f} {name}", file=(cluster.folder / "log").open("a"))
                checks.append((name, getattr(burst, name)()))
            burst.mend()
            cluster.go_on(*cluster.alive)
            struck = sum(name in ("kill", "leave") for name, _ in checks)
            assert len(before - set(cluster.alive)) == struck, "a node has ended by itself"
            assert all(has_fired() for _, has_fired in checks), f"one of {[name for name, _ in checks]} has not fired"
            fired.update(name for name, _ in checks)
        assert_identical([each["weights"] for each in cluster.finish(*cluster.alive)])
        assert not any("drift" in node.log.replace("drift_repairs", "") for node in cluster.nodes)
        returns = sum(node.log.count("coming back") for node in cluster.nodes)
        return fired, cluster.check_journals(), returns


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--haste", type=float, default=0.2, help="the protocol's waits, over their defaults")
    parser.add_argument("--first", type=int, default=0, help="the number of the first run")
    arguments = parser.parse_args()
    network.isolate()
    import_module("preload")  # so that a new node has nothing left to import
    hasten(arguments.haste)
    fired, steps, returns = Counter(), 0, 0
    for number, (script, settings) in enumerate(cycle(RUNS)):
        if number < arguments.first:
            continue
        wanted = min(FAULTS_PER_RUN, arguments.faults - fired.total())
        own = soak(script, settings, random.Random(f"{arguments.seed} {number}"), wanted)
        fired, steps, returns = fired + own[0], steps + own[1], returns + own[2]
        print(f"Run {number} ({script.__name__}, {settings}) is right; {fired.total()} faults have fired.", flush=True)
        if fired.total() >= arguments.faults:
            break
    print(f"\n{fired.total()} faults in {steps} steps. A node was put out and came back {returns} times.")
    print(", ".join(f"{name.replace('_', ' ')} {fired[name]}" for name in Burst.NAMES))


if __name__ == "__main__":
    main()
