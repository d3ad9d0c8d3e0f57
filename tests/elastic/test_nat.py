"""Nodes train from behind NAT, each at the same private address, by the best path that works at the moment."""

import signal
import statistics
import time
from itertools import pairwise

from cluster import Cluster, wait_until
from cluster_scripts import assert_learned, play, with_optimizer
from internet import MAPPED, NAT, NODE_PORT, PUBLIC

from hf_detonation.cli.status_text import describe
from hf_detonation.elastic.protocol import failure_detector

# Its payloads take the connections for large messages, and the counts of tokens take the other.
LARGE_PAYLOADS = {"method": "dense"}


def wait_for_paths(cluster, *kinds):
    wait_until(lambda: cluster.paths() == dict(zip("abcd", kinds, strict=False)), f"the paths {kinds}", 30)


def finish(cluster, *nodes):
    wait_until(lambda: nodes[0].step > 40, "enough steps to learn")
    results = cluster.finish(*nodes)
    cluster.check_journals()
    return results


def outlast_silence():
    time.sleep(1.25 * failure_detector.SILENCE_SECONDS)


def drop_mappings():
    with Cluster(with_optimizer, LARGE_PAYLOADS, places=[PUBLIC, MAPPED, NAT, NAT]) as cluster:
        nodes = cluster.found(1, 1, 1, 1)
        # A reset races with the redialling, so it gets several chances.
        for resets, victims in (*[(True, nodes[1:])] * 4, (False, nodes[2:3]), (False, nodes[1:])):
            cluster.go_on(*nodes)
            wait_for_paths(cluster, "direct", "direct", "partly relayed", "partly relayed")
            for node in victims:
                node.machine.router.drop_mappings(resets)
        cluster.go_on(*nodes, steps=10)
        wait_for_paths(cluster, "direct", "direct", "partly relayed", "partly relayed")
        status = cluster.status()
        return finish(cluster, *nodes), status, cluster.events()


def test_a_mixed_run_names_its_paths_and_loses_nothing_when_its_nats_forget_their_mappings():
    results, status, events = play(drop_mappings)
    assert_learned(results)
    assert [each["relayed_to"] for each in status["nodes"]] == [[], [], ["d"], ["c"]]
    assert all(each["round_trip_seconds"] > 0 for each in status["nodes"])
    assert not events


def drop_a_waiting_dial():
    with Cluster(with_optimizer, LARGE_PAYLOADS, places=[NAT, NAT]) as cluster:
        a, b = cluster.found(1, 1)
        cluster.go_on(a, b)
        cluster.cut(b)  # so that a's next dial waits at the relay, where it sends nothing that a reset could answer
        a.machine.router.drop_mappings(resets=True)
        time.sleep(0.2 * failure_detector.SILENCE_SECONDS)
        a.machine.router.drop_mappings(resets=True)
        cluster.connect(b)
        cluster.go_on(a, b)
        return finish(cluster, a, b), cluster.events()


def test_a_dial_that_a_nat_has_forgotten_puts_nobody_out():
    results, events = play(drop_a_waiting_dial)
    assert_learned(results)
    assert not events


def lose_the_coordinator():
    with Cluster(with_optimizer, LARGE_PAYLOADS, places=[NAT, NAT]) as cluster:
        a, b = cluster.found(1, 1)
        cluster.go_on(a, b)
        wait_for_paths(cluster, "relayed", "relayed")
        shown = describe(cluster.status())
        cluster.kill_coordinator()
        stopped_at = max(a.step, b.step)
        outlast_silence()
        assert max(a.step, b.step) <= stopped_at + 2
        cluster.start_coordinator()
        cluster.go_on(a, b)
        a.machine.router.map_port(NODE_PORT)  # as `status` has advised
        wait_for_paths(cluster, "direct", "direct")
        cluster.kill_coordinator()
        outlast_silence()
        cluster.go_on(a, b, steps=10)
        cluster.start_coordinator()
        wait_for_paths(cluster, "direct", "direct")
        results = finish(cluster, a, b)
        assert all(own["nodes"] == ["a", "b"] for node in (a, b) for own in node.journal)
        return results, shown, cluster.events()


def test_a_relayed_run_waits_for_its_coordinator_and_needs_none_once_a_direct_path_has_appeared():
    results, shown, events = play(lose_the_coordinator, haste=0.3)
    assert_learned(results)
    assert f"let TCP port {NODE_PORT} of node a be reached from outside" in shown
    assert not events


def step_seconds(node, steps):
    return statistics.median(later["time"] - own["time"] for own, later in pairwise(node.journal[-steps:]))


def pause_a_relayed_node():
    with Cluster(with_optimizer, LARGE_PAYLOADS, places=[MAPPED, NAT, NAT]) as cluster:
        cluster.machines[0].router.lose_large_packets()
        a, b, c = nodes = cluster.found(1, 1, 1)
        cluster.go_on(*nodes, steps=20)
        wait_for_paths(cluster, "relayed", "relayed", "relayed")
        before = step_seconds(a, 15)
        c.signal(signal.SIGSTOP)
        cluster.go_on(a, b, steps=20)
        after = step_seconds(a, 15)
        c.signal(signal.SIGCONT)
        cluster.go_on(*nodes)
        wait_for_paths(cluster, "relayed", "relayed", "relayed")
        return finish(cluster, *nodes), after / before, cluster.events()


def test_a_path_that_loses_large_packets_is_not_used_and_a_paused_node_does_not_clog_the_relay():
    results, slowing, events = play(pause_a_relayed_node, haste=0.3)
    assert_learned(results)
    assert slowing < 2  # it is about 1, but the tests share the machine; `make benchmark-transport` measures it
    assert events == [("c", "was lost"), ("c", "joined")]
