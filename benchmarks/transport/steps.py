"""What the transport costs a run that trains: the coordinator's bytes, and the step's time."""

import os
import signal
import statistics
import time
from pathlib import Path

from cluster import COORDINATOR, Cluster, fork, wait_until
from cluster_scripts import assert_learned, with_optimizer
from internet import MAPPED, NAT, PUBLIC
from training import assert_identical
from turnover import LARGE, step_seconds, train

from hf_detonation.cli import main


def coordinators_bytes():
    """In both directions, with the headers. What the bridge only passes on is not counted."""
    rows = (line.replace(":", " ").split() for line in Path("/proc/self/net/dev").read_text().splitlines())
    return next(int(row[1]) + int(row[9]) for row in rows if row[0] == "hub")


def bytes_through_coordinator(arguments):
    with Cluster(train, LARGE, 3, 32, 0.4, places=[PUBLIC, MAPPED, NAT]) as cluster:
        nodes = cluster.found(1, 1, 1)
        cluster.go_on(*nodes, steps=5)
        wait_until(lambda: set(cluster.paths().values()) == {"direct"}, "direct paths")
        step, before, began = nodes[0].step, coordinators_bytes(), time.monotonic()
        time.sleep(2 * arguments.seconds)
        steps, own, seconds = nodes[0].step - step, coordinators_bytes() - before, time.monotonic() - began
        payloads = steps * sum(each["bytes_sent"] / each["step"] for each in cluster.status()["nodes"])
    each = 1e-3 / seconds / len(nodes)
    figure = f"{own / payloads:.2%}: {own * each:.1f} kB/s for a node that sends {payloads * each:,.0f} kB/s"
    yield "Bytes through the coordinator over the payloads', with only direct paths", figure, "Under 1%"


def median_step(cluster, nodes, seconds):
    cluster.go_on(*nodes, steps=5, seconds=200)
    first = len(nodes[0].journal) - 1
    time.sleep(seconds)
    cluster.go_on(*nodes)
    return statistics.median(step_seconds(nodes[0], first))


def step_after_a_pause(arguments):
    """All three are relayed, so the healthy pair shares the relay with the paused node's unread payloads."""
    with Cluster(with_optimizer, {"method": "dense"}, 300, 0.1, places=[NAT] * 3) as cluster:
        *healthy, third = nodes = cluster.found(1, 1, 1)
        before = median_step(cluster, nodes, arguments.seconds)
        third.signal(signal.SIGSTOP)
        after = median_step(cluster, healthy, arguments.seconds)
        third.kill()
        alone = median_step(cluster, healthy, arguments.seconds)
        assert_learned(cluster.finish(*healthy))
        cluster.check_journals()
    figure = f"{after / before:.2f}; over that once it is killed, {after / alone:.2f}"
    yield "A relayed pair's step once a paused third node is put out, over that before", figure, "At most 1"


def step_beside_a_fetch(arguments):
    """The model's 52 MB leave by the same 100 Mbit/s as the source's payloads."""
    with Cluster(train, LARGE, 2, 32, 0.4) as cluster:
        nodes, ratios = cluster.found(1, 1), []
        cluster.limit(100)
        for number in range(3):
            cluster.go_on(*nodes, steps=20)
            usual, first = statistics.mean(step_seconds(nodes[0], -16)), len(nodes[0].journal) - 1
            words, began = ["fetch", COORDINATOR, str(cluster.folder / f"model {number}")], time.monotonic()
            pid = fork(lambda words=words: cluster.machines[-1].enter() or main(words), cluster.folder / "log")
            assert os.waitpid(pid, 0)[1] == 0, "the fetch has failed"
            ratios.append((statistics.mean(step_seconds(nodes[0], first)) / usual, time.monotonic() - began))
    figure = "{:.2f}; it takes {:.0f} s".format(*map(max, zip(*ratios, strict=True)))
    yield "The step while `fetch` runs at 100 Mbit/s, over the usual one", figure, "At most 1.1"


def step_by_nodes(arguments):
    """A step computes next to nothing, and all nodes share this machine's cores."""
    for count in arguments.nodes:
        with Cluster(with_optimizer, {}, 70, 0, places=count) as cluster:
            nodes = [cluster.start(f"n{number}", start_nodes=count) for number in range(count)]
            seconds = median_step(cluster, nodes, arguments.seconds)
            assert not cluster.events(), "a node was put out"
            assert_identical([each["weights"] for each in cluster.finish(*nodes)])
            cluster.check_journals()
        yield f"A tiny model's step on {count} nodes", f"{1000 * seconds:,.1f} ms, with equal weights", "Equal weights"
