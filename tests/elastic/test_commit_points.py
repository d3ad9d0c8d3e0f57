"""A node dies at each point of a round, so that one peer has heard from it and another has not."""

import os
import signal
import time
from itertools import product

import pytest
from cluster import Cluster
from cluster_scripts import assert_learned, play, with_optimizer

# The lane, the kind of message, and to how many of its two peers the node has sent that.
POINTS = [*product(["exchanges"], ["data", "confirm"], [0, 1, 2]), *product(["steps"], ["data", "confirm"], [1])]
HALF_A_PAYLOAD = "exchanges", "frames", 1


def stop_at(lane, kind, sent, number):
    from hf_detonation.elastic.transport import frames
    from hf_detonation.elastic.transport.peer import Peer

    original, frames_of, seen = Peer.send, frames.frames_of, []

    def stop():
        time.sleep(0.05)  # for what it has sent to get there
        os.kill(os.getpid(), number)

    def send(peer, header, *bodies):
        if (header.get("lane"), header["kind"]) != (lane, kind):
            return original(peer, header, *bodies)
        if len(seen) < sent:
            original(peer, header, *bodies)
            seen.append(peer)
        return stop() if len(seen) == sent else None

    def first_frame(header, bodies):
        for frame in frames_of(header, bodies):
            yield frame
            if len(frame) == frames.FRAME_BYTES:
                stop()

    Peer.send = send
    if kind == "frames":
        frames.frames_of = first_frame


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
