"""An open run goes on from its own checkpoints by itself, and never from another run's, nor over them."""

import os
import shutil
import signal
from pathlib import Path

from cluster import Cluster, wait_until
from cluster_scripts import assert_one_model, play, set_pace, small_model, with_trainer
from training import arguments, assert_trained, language_model, rows, weights
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from hf_detonation import DetonationTrainer

SAVING = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 2}
EVERY_FIVE = {"save_strategy": "steps", "save_steps": 5}


def saved_steps(node):
    return sorted(int(path.parent.name[11:]) for path in node.folder.glob("out/checkpoint-*/manifest.json"))


def manifests(node):
    return {path.read_bytes() for path in (node.folder / "out").resolve().rglob("manifest.json")}


def start_again(cluster, nodes, **options):
    return [cluster.start(node.name, start_nodes=len(nodes), disk=node, **options) for node in nodes]


def wider_model():
    return language_model(num_hidden_layers=1, intermediate_size=96)


def die_and_come_back():
    with Cluster(with_trainer, {}, SAVING) as cluster:
        nodes = cluster.found(1, 1)
        wait_until(lambda: nodes[0].step > 34, "some checkpoints")
        cluster.kill_all()
        last, before = saved_steps(nodes[0])[-1], manifests(nodes[0])
        changes = {
            "learning_rate was": ({}, SAVING | {"learning_rate": 0.5}),
            "topk was None and is 16": ({"topk": 16}, SAVING),
            "intermediate_size": ({}, SAVING, 60, wider_model),
            "training rows": ({}, SAVING, 61),
        }
        for words, args in changes.items():
            (other,) = start_again(cluster, nodes[:1], args=args)
            assert other.wait() == 1 and words in other.log and "launch --fresh" in other.log, other.log
            assert manifests(nodes[0]) == before
        nodes = start_again(cluster, nodes)
        cluster.go_on(*nodes, steps=12)
        assert nodes[0].journal[0]["step"] in (last + 1, last - 9), "it goes back only for a save that was cut off"
        late = cluster.start("late", fresh=True)
        cluster.go_on(*nodes, late)
        assert late.journal[0]["step"] > last, "--fresh has reset a live run"

        cluster.kill_all()
        last, before = saved_steps(nodes[0])[-1], manifests(nodes[0])
        nodes = start_again(cluster, nodes, fresh=True)
        wait_until(lambda: nodes[0].step > 1, "a step")
        assert nodes[0].journal[0]["step"] == 1
        cluster.kill_all()
        nodes = start_again(cluster, nodes)
        wait_until(lambda: nodes[0].step > last + 31, "the steps of the earlier run")
        assert nodes[0].journal[0]["step"] < last - 10, "it has gone back to the run before --fresh"
        results = cluster.finish(*nodes)
        assert before < manifests(nodes[0]) and len(saved_steps(nodes[0])) == 2
        return results


def test_the_same_commands_go_on_other_ones_are_refused_and_fresh_deletes_nothing():
    assert_one_model(play(die_and_come_back))


def resuming(max_steps, build=small_model):
    return {}, SAVING | {"resume_from_checkpoint": True, "max_steps": max_steps, "save_steps": 100}, 60, build


def join_with_old_checkpoints():
    with Cluster(with_trainer, *resuming(10**5)) as cluster:
        old = []
        for name, build in (("same", small_model), ("wider", wider_model)):
            old.append(cluster.start(name, args=resuming(10**5, build)))
            old[-1].order(set_pace, 0)
            wait_until(lambda: saved_steps(old[-1]), "a checkpoint")
            cluster.kill_all()
            shutil.copytree(old[-1].folder / "out/checkpoint-100", old[-1].folder / "out/checkpoint-9000")
        before = list(map(manifests, old))
        (a,) = cluster.found(1)
        wait_until(lambda: a.step, "a step")
        joiners = [cluster.start(node.name, disk=node) for node in old]
        wait_until(lambda: all(node.step > 101 for node in (a, *joiners)), "a save")
        results = cluster.finish(a, *joiners)
        cluster.check_journals([a, *joiners])
        for node, earlier in zip(joiners, before, strict=True):
            assert earlier < manifests(node) and Path(node.folder, "out/checkpoint-9000/manifest.json").exists()
            assert "checkpoint-9000 is a checkpoint of another run" in node.log and "To go on from there" in node.log
        return results


def test_a_node_with_another_runs_checkpoints_joins_as_new_and_keeps_them():
    assert_one_model(play(join_with_old_checkpoints))


def leave_in_turn():
    with Cluster(with_trainer, {"delay": 1}) as cluster:
        nodes = cluster.found(1, 2, 1)
        cluster.go_on(*nodes)
        for place, number in enumerate((signal.SIGINT, signal.SIGHUP, signal.SIGTERM)):
            nodes[place].signal(number)
            assert nodes[place].wait() == 143 and "Traceback" not in nodes[place].log
            assert saved_steps(nodes[place]) == [nodes[place].step]
            if nodes[place + 1 :]:
                cluster.go_on(*nodes[place + 1 :], steps=30)
        # A machine with an empty disk is back first, and is still the same run.
        new = cluster.start("new")
        new.order(set_pace, 0.2)
        wait_until(lambda: new.step, "a step")
        back = cluster.start("c", disk=nodes[2])
        wait_until(lambda: back.step, "a step from the later disk")
        assert back.journal[0]["step"] == nodes[2].step + 1
        cluster.go_on(new, back)
        return cluster.finish(new, back)


def test_every_node_that_leaves_keeps_a_checkpoint_that_the_run_goes_on_from():
    assert_one_model(play(leave_in_turn))


def restart_plain_models():
    with Cluster(with_trainer, {}, SAVING | {"save_only_model": True}) as cluster:
        (a,) = cluster.found(1)
        wait_until(lambda: a.step > 32, "some checkpoints")
        cluster.kill_all()
        before = sorted(a.folder.glob("out/*"))
        again = cluster.start("a", disk=a)
        assert again.wait() == 1 and "save_only_model" in again.log and "launch --fresh" in again.log
        assert sorted(a.folder.glob("out/*")) == before


def test_a_run_that_cannot_go_on_does_not_start_over_its_models():
    play(restart_plain_models)


class Counting(TrainerCallback, ExportableState):
    steps = 0

    def on_step_end(self, args, state, control, **unused):
        self.steps += 1
        if state.global_step == 7 and Path("out/crash").exists():
            Path("out/crash").unlink()
            os._exit(1)

    def state(self):
        return {"args": {}, "attributes": {"steps": self.steps}}


def in_two_stages(first, rate):
    model, counts = small_model(), []
    for folder, own in ((first, rate), ("second", 3e-3)):
        args = arguments(use_cpu=True, output_dir=f"out/{folder}", learning_rate=own, max_steps=10, **EVERY_FIVE)
        counting = Counting()
        DetonationTrainer(model, args, train_dataset=rows(40), callbacks=[counting]).train()
        counts.append(counting.steps)
        if first == "crashing" and not Path("out/second").exists():
            Path("out/crash").touch()
    return {"weights": weights(model), "counts": counts}


def change_the_first_stage():
    with Cluster(in_two_stages, "crashing", 3e-3) as cluster:
        (a,) = cluster.found(1)
        assert a.wait() == 1
        resumed = cluster.start("a", disk=a)
        (old,) = resumed.results()
        assert "second/checkpoint-5, at step 5" in resumed.log
        return old, *cluster.start("a", disk=a, args=("other", 1e-3)).results()


def test_a_later_stage_goes_on_with_its_callbacks_state_but_not_after_another_first_stage():
    old, new = play(change_the_first_stage)
    assert old["counts"] == new["counts"] == [10, 10]
    assert_trained(old["weights"], [new["weights"]])


def miss_the_end():
    with Cluster(with_trainer, {}, {"resume_from_checkpoint": True}) as cluster:
        a, b = cluster.found(1, 1)
        cluster.go_on(a, b)
        a.signal(signal.SIGTERM)
        assert a.wait() == 143
        results = cluster.finish(b)
        again = cluster.start("a", disk=a)
        assert again.wait() == 1 and "has no final model" in again.log and not again.journal
        return results


def test_a_node_that_had_left_does_not_train_a_second_end_of_a_finished_run():
    assert_one_model(play(miss_the_end))
