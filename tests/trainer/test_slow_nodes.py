"""A node that would only slow the run gets no rows, and the run goes on as if it were not there."""

import time
from collections import Counter
from pathlib import Path

import pytest
from cluster import Cluster, wait_until
from cluster_scripts import Journal, assert_one_model, play, small_model
from open_runs import node, run_open
from training import arguments, assert_trained, rows, weights
from transformers import PrinterCallback, TrainerCallback, default_data_collator

from hf_detonation import DetonationConfig, DetonationTrainer, FlexDeMo
from hf_detonation.cli.status_text import describe
from hf_detonation.optimizer.share import Share

ROWS, STEP_ROWS = 160, 16


def with_speed(loading, passes):
    """Each takes so many seconds for a row, until the node's folder has a file `fast`."""
    journal, model, data = Journal(), small_model(), rows(ROWS)
    numbers = {id(row): number for number, row in enumerate(data)}

    def take(seconds, count):
        time.sleep(count * (min(seconds, 0.01) if Path("fast").exists() else seconds))

    def collate(examples):
        take(loading, len(examples))
        journal.rows += [numbers[id(each)] for each in examples if model.training]
        return default_data_collator(examples)

    def before_pass(module, unused, inputs):
        take(passes, len(inputs["input_ids"]))

    model.register_forward_pre_hook(before_pass, with_kwargs=True)
    options = {"per_device_train_batch_size": 8, "remove_unused_columns": False, "logging_steps": 1}
    args, config = arguments(max_steps=10**5, use_cpu=True, **options), DetonationConfig(global_batch_size=STEP_ROWS)
    trainer = DetonationTrainer(model, args, collate, data, callbacks=[journal], detonation=config)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"weights": weights(model), "logs": trainer.state.log_history}


def slow_nodes_join():
    with Cluster(with_speed, 0.01, 0.0, places=3) as own:
        (a,) = own.found(1)
        own.go_on(a)
        b, c = own.start("b", args=(1.6, 0.0)), own.start("c", args=(0.0, 1.6))
        own.go_on(a, b, c, steps=8)
        status = wait_until(lambda: str(found := own.status()).count("gets no rows") == 2 and found, "their state")
        resting = [[row for entry in each.journal for row in entry["rows"]] for each in (b, c)]
        c.kill()
        own.go_on(a, b)
        (b.folder / "fast").touch()
        a.kill()
        own.go_on(b)
        results = own.finish(b)
        own.check_journals()
        return results, status, resting, own.rows_by_step(), b.log


def test_a_slow_joiner_never_gets_a_row_until_the_fast_node_goes():
    results, status, resting, by_step, log = play(slow_nodes_join)
    assert_one_model(results)
    losses = [each["loss"] for each in results[0]["logs"] if "loss" in each]
    assert min(losses) > 0 and losses[-1] < 0.8 * losses[0]
    assert resting == [[], []] and [each["share"] for each in status["nodes"]] == [1, 0, 0]
    assert describe(status).count("gets no rows: one row takes it 1.") == 2
    assert log.index("This node gets no rows") < log.index("This node gets rows again")
    per_epoch = ROWS // STEP_ROWS
    epochs = [
        [row for step in range(per_epoch) for row in by_step[epoch * per_epoch + step + 1]]
        for epoch in range(max(by_step) // per_epoch)
    ]
    assert all(len(set(each)) == len(each) for each in epochs)
    assert sum(map(len, epochs)) >= ROWS * len(epochs) - STEP_ROWS  # the dead node's last step


def change_speeds():
    """The main node is slow from the start, and fast from step 9 on. The other then stalls once."""
    model, taken, evaluated, stalled = small_model(), Counter(), [], []

    def before_pass(module, unused, inputs):
        step, count = trainer.state.global_step, len(inputs["input_ids"])
        if not module.training:
            return evaluated.append(count)
        taken[step] += count
        time.sleep(count * (1.0 if node() == 0 and step < 9 else 0.02))
        return time.sleep(1.5 * (node() == 1 and stalled == [step]))

    class Ending(TrainerCallback):
        def on_log(self, args, state, control, logs, **unused):
            if state.global_step > 9 and logs.get("nodes/a/share", 0) > 1 / 8 and not stalled:  # it has its rows back
                stalled.append(state.global_step)

        def on_step_end(self, args, state, control, **unused):
            control.should_evaluate |= state.global_step == 5
            control.should_training_stop |= bool(stalled) and state.global_step > stalled[0] + 3

    model.register_forward_pre_hook(before_pass, with_kwargs=True)
    args = arguments(max_steps=150, use_cpu=True, per_device_train_batch_size=4, logging_steps=1, fp16=True)
    data = {"train_dataset": rows(ROWS), "eval_dataset": rows(11, 2000), "callbacks": [Ending()]}
    data["compute_metrics"] = lambda outputs: {"rows": len(outputs.label_ids)}
    trainer = DetonationTrainer(model, args, detonation=DetonationConfig(global_batch_size=8), **data)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return weights(model), taken, evaluated, stalled, trainer.state.log_history


def test_a_founders_share_shrinks_at_once_and_comes_back_and_a_hiccup_starves_nobody():
    results = run_open(change_speeds, sizes=[1, 2])
    assert_trained(weights(small_model()), [own[0] for own in results])
    (_, slow, evaluated, _, logs), (_, _, _, (stall,), _), _ = results
    assert slow[0] == 3 and slow[1] + slow[2] <= 4 and slow[3] == slow[4] == 0 and not evaluated
    assert [each["eval_rows"] for own in results for each in own[4] if "eval_rows" in each] == [11] * 3
    logs = [each for each in logs if "loss" in each]
    assert logs[-1]["loss"] < 0.8 * logs[0]["loss"] and all(each["grad_norm"] > 0 for each in logs)
    shares = [each["nodes/b/share"] for each in logs[stall:]]
    assert min(shares) > 0 and shares[1] < shares[0] and shares[1] < max(shares[2:])


METHODS = {
    "adaptive_demo": {},
    "looking ahead": {"delay": 1},
    "demo": {"method": "demo"},
    "dense": {"method": "dense"},
    "in stages": {"method": "demo", "merge_rule": "all", "update": "sgd", "merge_in_stages": True},
    "values in stages": {"method": "dense", "update": "sgd", "merge_in_stages": True},
    "streaming_diloco": {"method": "streaming_diloco", "sync_every": 4},
    "muon_demo": {"method": "muon_demo", "sync_every": 3},
}


def step_beside_resting_nodes():
    """Two nodes work, and any further one rests."""
    results = {}
    for name, settings in METHODS.items():
        model = small_model()
        optimizer = FlexDeMo(model, lr=3e-3, **settings)
        optimizer._engine.plan()
        nodes = optimizer._engine.topology.link.identities()
        parts = dict(zip(nodes, [0.75, 0.25, 0.0], strict=False))
        for step in range(8):
            optimizer.controls.set_share(Share(parts[nodes[node()]], everyone=parts))
            if node() < 2:
                model(**default_data_collator(rows(2, 10 * step + 5 * node()))).loss.backward()
            optimizer.step(), optimizer.zero_grad()
        optimizer.finish()
        results[name] = weights(model)
    return results


@pytest.fixture(scope="module")
def with_and_without():
    return [run_open(step_beside_resting_nodes, sizes=[1] * nodes) for nodes in (3, 2)]


@pytest.mark.parametrize("name", METHODS)
def test_a_node_without_rows_does_not_change_a_bit_of_the_update(with_and_without, name):
    assert_trained(weights(small_model()), [own[name] for results in with_and_without for own in results])
