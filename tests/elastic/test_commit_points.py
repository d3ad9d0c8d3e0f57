"""A node dies at each point of a round, so that one peer has heard from it and another has not."""

import os
import signal
import subprocess
import time
from itertools import product

import pytest
from cluster import Cluster
from cluster_scripts import assert_learned, play, with_optimizer

# The lane, the kind of message, and to how many of its two peers the node has sent that.
POINTS = [*product(["exchanges"], ["data", "confirm"], [0, 1, 2]), *product(["steps"], ["data", "confirm"], [1])]
HALF_A_PAYLOAD = "exchanges", "part of data", 1


def stop_at(lane, kind, sent, number):
    from hf_detonation.elastic.transport.launch_client import LaunchClient

    original = LaunchClient.send

    def send(client, peers, header, *bodies, **options):
        if (header.get("lane"), header["kind"]) != (lane, kind.removeprefix("part of ")):
            return original(client, peers, header, *bodies, **options)
        if kind == "part of data":  # the link then needs seconds for the payload, and its first chunk passes at once
            limit = "tc qdisc replace dev link0 root tbf rate 100kbit burst 200kb latency 100s"
            subprocess.run(limit.split(), check=True)
        original(client, peers[: sent - len(seen)], header, *bodies, **options)
        seen.extend(peers)
        if len(seen) >= sent:
            time.sleep(0.05)  # for what it has sent to get there
            os.kill(os.getpid(), number)

    LaunchClient.send, seen = send, []


def die_at_each(points, settings, width=70):
    with Cluster(with_optimizer, settings, width, 0.005) as cluster:
        a, b = cluster.found(1, 1)
        for point in points:
            victim = cluster.start("victim")
            cluster.go_on(a, b, victim)
            victim.order(stop_at, *point, signal.SIGKILL)
            assert victim.wait() == 256 - signal.SIGKILL
            cluster.go_on(a, b, steps=8)
        results = cluster.finish(a, b)
        cluster.check_journals()
        assert cluster.events() == [("victim", "joined"), ("victim", "was lost")] * len(points)
        assert "drift" not in a.log + b.log
        return results


@pytest.mark.parametrize(
    "settings", [{}, {"delay": 2}, {"method": "streaming_diloco", "sync_every": 4, "fragments": 2}], ids=str
)
def test_the_replicas_stay_identical(settings):
    assert_learned(play(die_at_each, POINTS, settings))


@pytest.mark.parametrize("settings", [{}, {"delay": 2}], ids=str)
def test_they_do_so_when_an_owner_dies_in_either_stage(settings):
    points = product(["exchanges", "exchanges 1"], [("data", 1), ("confirm", 1), ("confirm", 2)])
    assert_learned(play(die_at_each, [(lane, *rest) for lane, rest in points], settings | {"merge_in_stages": True}))


def test_half_a_payload_is_never_used():
    assert_learned(play(die_at_each, [HALF_A_PAYLOAD], {"method": "dense"}, 200))
