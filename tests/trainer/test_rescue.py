"""Under a launcher, the replicas that outlive a failure save their last whole step, or say why they cannot."""

import os
import signal
import time

import pytest
import torch
from cluster import wait_until
from processes import assert_all_refuse, rank, run
from resuming import OnEvents, disk, model_with_dropout, new_trainer, train
from training import assert_identical, assert_trained, weights

from hf_detonation.compression import buckets
from hf_detonation.optimizer.exchange.exchange import Exchange


def die(*unused):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_step_eight(root, settings, victim, shared_disk=False):
    def keep(state, model, optimizer, **unused):
        with optimizer.shared_weights():
            torch.save(weights(model), root / f"weights{rank()}")

    def fault(state, **unused):
        if (state.global_step, rank()) == (7, victim):
            time.sleep(0.2)  # amid its compute, when all that it has sent has arrived
            die()

    callbacks = [OnEvents(step_end=keep, step_begin=fault)]
    train(root / "all" if shared_disk else disk(root), None, settings, callbacks)


def resume(root, settings, shared_disk=False):
    def look(state, model, optimizer, **unused):
        with optimizer.shared_weights():
            found.update(weights(model))

    found, callbacks = {}, [OnEvents(train_begin=look)]
    return found, train(root / "all" if shared_disk else disk(root), True, settings, callbacks)


@pytest.mark.parametrize(
    ("settings", "victim"), [({}, 0), ({"delay": 1}, 3), ({"method": "sparseloco", "sync_every": 4}, 2)], ids=str
)
def test_a_restart_goes_on_from_the_survivors_last_step(tmp_path, settings, victim):
    layout, first = {"nodes": 2, "per_node": 2}, victim - victim % 2
    step = 7 + settings.get("delay", 0)  # whose exchange is not waited for
    failures = run(die_in_step_eight, tmp_path, settings, victim, may_fail=True, **layout)
    assert_all_refuse([failures[victim ^ 1]], "Step 7 could not be saved", "shard is missing", kind="RuntimeError")
    assert_all_refuse(failures[2 - first :][:2], "No answer", f"has saved step {step} in", kind="RuntimeError")
    resumed, results = zip(*run(resume, tmp_path, settings, **layout), strict=True)
    assert_identical([torch.load(tmp_path / f"weights{2 - first}"), *resumed])
    assert all(each.steps == [*range(step + 1, 11)] and "left after a failure" in each.said for each in results)
    assert_trained(resumed[0], [each.weights for each in results])
    assert [each["step"] for each in results[0].history if "loss" in each] == [5, 10]


@pytest.mark.parametrize("shared_disk", [False, True])
def test_each_survivor_keeps_its_momentum_unless_they_share_a_disk(tmp_path, shared_disk):
    _, *failures = run(die_in_step_eight, tmp_path, {}, 0, shared_disk, nodes=3, may_fail=True)
    assert sum("has saved step 7" in each.message for each in failures) == 2 - shared_disk
    _, results = zip(*run(resume, tmp_path, {}, shared_disk, nodes=3), strict=True)
    assert_trained(weights(model_with_dropout()), [each.weights for each in results])
    assert results[0].steps == [8, 9, 10]
    assert f"Replicas {[1, 2] if shared_disk else [0]} have no saved state" in results[0].said
    assert ("over the link" in results[0].said) != shared_disk


def die_amid_an_exchange(root):
    start, apply, begun = Exchange._start_transfer, Exchange._apply, root / "begun"

    def start_unless_last(exchange, index, payload):
        if index == len(exchange.buckets) - 1 > 3 and (trainer.state.global_step, rank()) == (7, 1):
            wait_until(begun.exists, "the survivor's first update")
            die()
        return start(exchange, index, payload)

    def apply_and_tell(*args):
        apply(*args)
        if (trainer.state.global_step, rank()) == (7, 0):
            begun.touch()

    Exchange._start_transfer, Exchange._apply, buckets.BUCKET_ENTRIES = start_unless_last, apply_and_tell, 4096
    trainer = new_trainer(disk(root))
    trainer.train()


def test_a_step_that_is_half_applied_is_not_saved(tmp_path):
    survivor, _ = run(die_amid_an_exchange, tmp_path, nodes=2, may_fail=True)
    assert_all_refuse([survivor], "Step 7 could not be saved", "a part of the weights", kind="RuntimeError")
    assert [path.name for path in disk(tmp_path, 0).iterdir()] == ["checkpoint-5"]
