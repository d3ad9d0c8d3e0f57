"""Full disks, slow callbacks and scripts that end early cost an open run nothing, and its best model outlives all."""

import signal
import sys

import cluster as in_script
import pytest
from cluster import Cluster, wait_until
from cluster_scripts import assert_learned, assert_one_model, fill_disk, play, stall_in, with_optimizer, with_trainer
from training import assert_identical, weights
from transformers import AutoModelForCausalLM

from hf_detonation.cli import main

EVERY_FIVE = {"eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 5}


def saved_steps(node, file="trainer_state.json"):
    return sorted(int(path.parent.name[11:]) for path in node.folder.glob(f"out/checkpoint-*/{file}"))


def state_of(cluster, name):
    return next(node["state"] for node in cluster.status()["nodes"] if node["name"] == name)


def lack_room(only_model):
    saving = {"save_strategy": "steps", "save_steps": 5, "save_total_limit": 2, "save_only_model": only_model}
    with Cluster(with_trainer, {}, saving) as cluster:
        a, b, c = nodes = cluster.found(1, 2, 1)
        cluster.go_on(*nodes, steps=6)
        b.order(fill_disk, True)
        wait_until(lambda: "could not write" in state_of(cluster, "b"), "the name of the full disk")
        kept = saved_steps(b)
        cluster.go_on(*nodes, steps=12)
        assert saved_steps(b) == kept and all(saved_steps(node)[-1] > kept[-1] + 5 for node in (a, c))
        assert all("Node b could not write checkpoint-" in node.log for node in nodes)
        if not only_model:
            cluster.kill_all()
            last, nodes = saved_steps(c, "manifest.json")[-1], [cluster.start(n.name, 1, 3, disk=n) for n in nodes]
            cluster.go_on(*nodes)
            assert nodes[0].journal[0]["step"] >= last - 4
        else:
            b.order(fill_disk, False)
        results = cluster.finish(*nodes)
        assert saved_steps(nodes[1]) == saved_steps(nodes[0]) and len(list(nodes[1].folder.glob("out/check*"))) == 2
        return results


@pytest.mark.parametrize("only_model", [False, True])
def test_a_node_with_a_full_disk_is_named_and_trains_on_while_the_others_save(only_model):
    assert_one_model(play(lack_room, only_model))


def be_slow():
    from hf_detonation.elastic.gateway import gateway
    from hf_detonation.elastic.protocol import failure_detector

    failure_detector.HOLDING_UP_SECONDS, gateway._NAMING_SECONDS = 1.5, 0.5
    with Cluster(with_trainer, {}, EVERY_FIVE) as cluster:
        a, b = nodes = cluster.found(1, 1)
        cluster.go_on(*nodes, steps=5)
        for event in ("on_save", "on_evaluate", "on_log"):
            a.order(stall_in, event, 3)
            wait_until(lambda said=f"node a, which is in a callback's {event}": said in b.log, "its name")
            cluster.go_on(*nodes)
        assert not cluster.events()
        a.order(stall_in, "compute_loss", 5)
        cluster.go_on(b)
        cluster.go_on(*nodes)
        assert "held the others up" in cluster.status()["events"][0]["cause"]
        a.signal(signal.SIGSTOP)
        cluster.go_on(b)
        results = cluster.finish(b)
        a.signal(signal.SIGCONT)
        assert a.wait() == 1 and "has no final model" in a.log
        return results


def test_a_callback_is_waited_for_longer_than_a_step_and_a_node_that_misses_the_end_fails():
    assert_one_model(play(be_slow))


def end_loop():
    in_script.last_step = lambda: 0


def end_early(script):
    with Cluster(script) as cluster:
        a, b, c = cluster.found(1, 1, 1)
        cluster.go_on(a, b, c)
        a.order(sys.exit, 0)
        assert a.wait() == 0
        if script is with_optimizer:
            b.order(end_loop)
        else:
            b.order(sys.exit, 0)
        assert b.wait() == 0
        cluster.go_on(c, d := cluster.start("d"))
        assert cluster.status()["state"] == "training"
        results = cluster.finish(c, d)
        assert cluster.status()["state"] == "finished"
        return results


def test_a_script_that_exits_early_has_only_left():
    assert_learned(play(end_early, with_optimizer))
    assert_one_model(play(end_early, with_trainer))


def replace_the_founders(only_model):
    # The highest loss is the first.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    with Cluster(
        with_trainer, {}, best | EVERY_FIVE | {"save_only_model": only_model, "save_total_limit": 2}
    ) as cluster:
        (a,) = cluster.found(2)
        cluster.go_on(a, steps=7)
        b = cluster.start("b")
        cluster.go_on(a, b)
        a.signal(signal.SIGTERM)
        assert a.wait() == 143
        c = cluster.start("c", 2)
        cluster.go_on(b, c)
        wait_until(lambda: 5 in saved_steps(c), "a copy")
        b.kill()
        results = cluster.finish(c)
        folder = c.folder / results[0]["state"].best_model_checkpoint
        if not only_model:
            main(["export", str(folder), str(folder := c.folder / "exported")])
        assert not list(c.folder.glob("out/_[bc]*"))
        return results, weights(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_outlives_every_node_that_was_there_at_its_step(only_model):
    results, on_disk = play(replace_the_founders, only_model)
    assert_one_model(results)
    assert_identical([on_disk, results[0]["weights"]])
    assert all(each["metrics"]["eval_loss"] == pytest.approx(each["state"].best_metric) for each in results)
    assert results[0]["state"].best_global_step == 5
