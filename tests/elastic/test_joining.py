"""A node with an empty disk copies a snapshot while the others train."""

import re

import peft
import torch
from cluster import Cluster, wait_until
from cluster_scripts import assert_learned, play, small_model, with_optimizer, with_trainer
from training import assert_trained, weights

WIDTH = 600  # a snapshot of 2.9 MB


def source_of(node, attempt):
    found = wait_until(lambda: re.findall(r"snapshot of .* from node (\w+)", node.log)[attempt:], "a snapshot")
    return found[0]


def lose_the_source():
    with Cluster(with_optimizer, {"topk": 16}, WIDTH, 0.05) as cluster:
        founders = {node.name: node for node in cluster.found(1, 1)}
        cluster.go_on(*founders.values(), steps=5)
        cluster.limit(10)
        c = cluster.start("c")
        founders.pop(source_of(c, 0)).kill()
        (other,) = founders.values()
        assert source_of(c, 1) == other.name
        began = other.step
        wait_until(lambda: re.search(r"joining: copying a snapshot, \d+%", str(cluster.status())), "its progress")
        cluster.go_on(other, c)
        assert c.journal[0]["step"] > began + 10, "the run has waited"
        assert not [path for node in (other, c) for path in node.folder.glob("tmp*/*")], "a copy is left"
        results = cluster.finish(other, c)
        cluster.check_journals()
        return results


def test_the_run_goes_on_and_the_source_may_die():
    assert_learned(play(lose_the_source))


def damage_one_snapshot():
    from hf_detonation.elastic.joining.source import Source

    tell = Source.tell

    def damage_and_tell(source, nodes, answer):
        Source.tell = tell
        with next(iter(source._snapshots.values())).open("r+b") as file:
            file.write(b"damage")
        tell(source, nodes, answer)

    Source.tell = damage_and_tell


def join_badly():
    with Cluster(with_optimizer, {"topk": 64}, WIDTH) as cluster:
        (a,) = cluster.found(1)
        a.order(damage_one_snapshot)
        cluster.go_on(a, steps=5)
        b = cluster.start("b")
        cluster.go_on(a, b)
        assert "does not match its hash" in b.log
        cluster.limit(0.5, [2], inward=True)
        slow = cluster.start("slow")
        assert slow.wait(20) == 1 and "can never catch up" in slow.log and "Mbit/s" in slow.log
        cluster.go_on(a, b)
        results = cluster.finish(a, b)
        cluster.check_journals()
        assert cluster.events() == [("b", "joined")]
        return results


def test_a_damaged_snapshot_is_copied_again_and_a_link_that_is_too_slow_is_named_at_once():
    assert_learned(play(join_badly))


def adapted(shift=0.0):
    base = small_model()
    with torch.no_grad():
        base.lm_head.weight.add_(shift)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def on_another_base():
    return adapted(0.1)


def join_an_adapter():
    with Cluster(with_trainer, {}, {}, 60, adapted) as cluster:
        (a,) = cluster.found(1)
        cluster.go_on(a)
        odd = cluster.start("odd", args=({}, {}, 60, on_another_base))
        assert odd.wait() == 1 and "differs in the checksum of the frozen weights" in odd.log
        b = cluster.start("b", 2)
        cluster.go_on(a, b)
        return cluster.finish(a, b), b.log


def test_a_frozen_base_is_compared_and_never_sent():
    results, log = play(join_an_adapter)
    assert_trained(weights(adapted()), [each["weights"] for each in results])
    assert "a snapshot of 0.0 MB" in log  # the base has 0.2
