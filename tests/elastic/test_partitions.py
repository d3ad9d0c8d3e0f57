"""Nodes hang and are cut off, and the coordinator goes down: only one run goes on, and it loses no step."""

import signal
import time

from cluster import Cluster, wait_until
from cluster_scripts import assert_learned, assert_one_model, play, set_pace, stall_in, with_optimizer, with_trainer


def go_silent(script):
    with Cluster(script, {"delay": 1}) as cluster:
        a, b, c = nodes = cluster.found(1, 1, 1)
        cluster.go_on(*nodes, steps=5)
        a.signal(signal.SIGSTOP)
        cluster.go_on(b, c)
        a.signal(signal.SIGCONT)
        cluster.go_on(*nodes, steps=5)
        b.order(stall_in, "compute_loss", 7)  # its gateway still answers
        cluster.go_on(a, c)
        cluster.go_on(*nodes)
        results = cluster.finish(*nodes)
        cluster.check_journals()
        return results, cluster.status()["events"]


def test_a_node_that_was_paused_or_stuck_is_put_out_and_then_only_replays():
    results, events = play(go_silent, with_trainer)
    assert_one_model(results)
    assert [(each["name"], each["event"]) for each in events] == [
        (name, event) for name in "ab" for event in ("was lost", "joined")
    ]
    assert "nothing was heard" in events[0]["cause"] and "held the others up" in events[2]["cause"]
    assert all(each["cause"].startswith("it replayed") for each in events[1::2])
    assert all(each["seconds"] > 1 and each["rows"] for each in events[::2])


def split():
    with Cluster(with_optimizer) as cluster:
        a, b, c, d = nodes = cluster.found(1, 1, 1, 1)
        cluster.go_on(*nodes, steps=5)
        for apart, rest in (([a, b], [c, d]), ([b, c, d], [a])):
            cluster.cut(*apart)
            cut_at = max(node.step for node in nodes)
            cluster.go_on(*rest, steps=10)
            assert all(node.step <= cut_at + 2 for node in apart)
            cluster.connect(*apart)
            cluster.go_on(*nodes)
        results = cluster.finish(*nodes)
        cluster.check_journals()
        return results


def test_of_two_halves_only_that_with_the_coordinator_goes_on():
    assert_learned(play(split))


def lose_the_coordinator():
    with Cluster(with_optimizer) as cluster:
        a, b, c = cluster.found(1, 1, 1)
        cluster.go_on(a, b, c)
        cluster.kill_coordinator()
        cluster.go_on(a, b, c, steps=30)
        cluster.start_coordinator()
        d = cluster.start("d")
        cluster.go_on(a, b, c, d)
        cluster.kill_coordinator()
        a.kill()
        time.sleep(1)
        waited_at, e = b.step, cluster.start("e")  # it must not found a run of its own
        time.sleep(1)
        assert b.step == waited_at
        cluster.start_coordinator()
        cluster.go_on(b, c, d, e)
        results = cluster.finish(b, c, d, e)
        cluster.check_journals()
        assert cluster.events() == [("d", "joined"), ("a", "was lost"), ("e", "joined")]
        return results


def test_the_nodes_go_on_without_a_coordinator_and_a_new_one_takes_over():
    assert_learned(play(lose_the_coordinator))


def saved_steps(node):
    return [int(path.parent.name.rpartition("-")[2]) for path in node.folder.glob("out/*/manifest.json")]


def all_die():
    with Cluster(with_trainer, {}, {"save_strategy": "steps", "save_steps": 10}) as cluster:
        a, b = cluster.found(1, 1)
        wait_until(lambda: saved_steps(a), "a checkpoint")
        a.kill()
        wait_until(lambda: b.step > max(saved_steps(a)) + 60, "later checkpoints")
        b.kill()
        newest = max(saved_steps(b))
        wait_until(lambda: cluster.status()["state"] == "stopped", "the end of the run")
        # The node with the older disk is back first.
        early, oldest = cluster.start("a", disk=a), max(saved_steps(a))
        early.order(set_pace, 0.15)
        wait_until(lambda: max(saved_steps(early)) > oldest, "a checkpoint that is newer only by the clock")
        late = cluster.start("b", disk=b)
        wait_until(lambda: late.step, "a step of the later disk's")
        assert late.journal[0]["step"] == newest + 1
        cluster.go_on(early, late)
        return cluster.finish(early, late)


def test_when_all_have_died_the_newest_checkpoint_on_any_disk_wins():
    assert_one_model(play(all_die))
