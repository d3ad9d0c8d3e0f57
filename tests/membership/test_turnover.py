"""Nodes of an open run are killed, hang, leave and join, and the others never stop."""

import signal

from cluster import Cluster
from cluster_scripts import play, small_model, with_trainer
from training import assert_trained, weights


def assert_one_model(results):
    assert_trained(weights(small_model()), [each["weights"] for each in results])


def rows_by_step(nodes):
    found = {}
    for own in (own for node in nodes for own in node.journal if own["nodes"]):
        found.setdefault(own["step"], []).extend(own["rows"])
    return found


def events(cluster):
    return [(each["name"], each["event"]) for each in cluster.status()["events"]]


def come_and_go():
    with Cluster(with_trainer, {"global_batch_size": 12}) as cluster:
        a, b, c = cluster.found(1, 1, 1)
        cluster.go_on(a, b, c)
        a.kill()
        cluster.go_on(b, c)
        d = cluster.start("d", 2)
        cluster.go_on(b, c, d)
        e = cluster.start("e")
        cluster.go_on(b, c, d, e)
        d.signal(signal.SIGTERM)
        assert d.wait() == 143
        cluster.go_on(b, c, e, steps=6)
        left_after = c.step
        cluster.client.call("leave", name="b")
        assert b.wait() == 143
        cluster.go_on(c, e, steps=6)
        results, status = cluster.finish(c, e), cluster.status()
        cluster.check_journals()
        rows = {step: own for step, own in rows_by_step(cluster.nodes).items() if step >= left_after}
        return results, status, rows, c.log


def test_the_first_node_is_killed_two_join_and_two_leave():
    results, status, rows, log = play(come_and_go)
    assert_one_model(results)
    losses = [[each["loss"] for each in own["state"].log_history if "loss" in each] for own in results]
    assert losses[0] == losses[1] and losses[0][-1] < 0.8 * losses[0][0]
    assert results[0]["metrics"]["eval_loss"] == results[1]["metrics"]["eval_loss"]
    # Five steps make an epoch, and leaving loses no row of it.
    first = min(step for step in rows if step % 5 == 1)
    for start in range(first, max(rows) - 4, 5):
        assert sorted(row for step in range(start, start + 5) for row in rows[step]) == list(range(60))
    told = [(each["name"], each["event"]) for each in status["events"]]
    assert told == [("a", "was lost"), ("d", "joined"), ("e", "joined"), ("d", "left"), ("b", "left")]
    assert 0 < status["events"][0]["rows"] <= 12 and "snapshot" in status["events"][1]["cause"]
    assert status["state"] == "finished" and "Node a was lost after step" in log and "its connection closed" in log
