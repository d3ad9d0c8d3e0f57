"""Checkpoints, evaluation and the final model of open runs, with a disk for each node."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from open_runs import node, run_open, seat
from processes import run
from resuming import OnEvents
from training import arguments, assert_identical, assert_trained, language_model, rows, weights

from hf_detonation import DetonationConfig, DetonationTrainer
from hf_detonation.checkpoint import Manifest
from hf_detonation.cli import main

SGD = {"method": "demo", "replicator": "full", "update": "sgd"}
SETTINGS = {
    "sgd": SGD,
    "delayed": {"delay": 1},
    "amid a round": {"method": "streaming_diloco", "sync_every": 4, "fragments": 2},
}


def model():
    return language_model(num_hidden_layers=1)


def accuracy(found):
    return {"rows": len(found.label_ids), "right": int((found.predictions[:, :-1] == found.label_ids[:, 1:]).sum())}


def train(root, name, resume, size, kind=DetonationTrainer, **changes):
    """Twelve rows a step. Step 5 is amid the second epoch."""
    folder = Path(root, name, f"node{node()}")
    options = {"max_steps": 8, "save_strategy": "steps", "save_steps": 5, "per_device_train_batch_size": size}
    options |= {
        "max_grad_norm": 0,
        "per_device_eval_batch_size": 2 + bool(seat() and node()),
        "learning_rate": 0.1 if name == "sgd" else 3e-3,
    }
    seen = {}

    def keep(state, optimizer, **unused):
        with optimizer.shared_weights():
            seen[state.global_step] = weights(trainer.model)

    trainer = kind(
        model(),
        arguments(use_cpu=True, output_dir=str(folder), **options | changes),
        train_dataset=rows(36),
        eval_dataset=rows(7, 2000),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        callbacks=[OnEvents(train_begin=keep, save=keep)],
        detonation=DetonationConfig(**SETTINGS[name]),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(resume)
    trainer.save_model(folder / "final")
    said = " ".join(str(each.message) for each in caught)
    return {"weights": weights(trainer.model), "seen": seen, "metrics": trainer.evaluate(), "said": said}


def train_all(root, resume, size):
    return {name: train(root, name, resume, size) for name in SETTINGS}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("open")
    return root, run_open(train_all, root, None, 4, sizes=[2, 1])


def from_step_5(root, target, disks):
    """`disks` gives each node's, by the node that had it, or `None` for an empty one."""
    for name in SETTINGS:
        for new, old in enumerate(disks):
            if old is not None:
                shutil.copytree(root / name / f"node{old}/checkpoint-5", target / name / f"node{new}/checkpoint-5")
    return target


def assert_resumed(results, before):
    for name in SETTINGS:
        assert_identical([before[name]["seen"][5], *(own[name]["seen"][5] for own in results)])
        assert_trained(before[name]["seen"][5], [own[name]["weights"] for own in results])
    # Plain SGD has no state, so the rest of the run is the same if it takes the same rows.
    torch.testing.assert_close(results[0]["sgd"]["weights"], before["sgd"]["weights"], atol=5e-6, rtol=0)


def evaluate_alone(folder):
    args = arguments(use_cpu=True, per_device_eval_batch_size=7)
    options = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    return transformers.Trainer(type(model()).from_pretrained(folder), args, **options).evaluate(rows(7, 2000))


def test_every_node_writes_the_final_model_and_evaluation_is_that_of_one_process(saved):
    root, results = saved
    for name in SETTINGS:
        finals = [weights(type(model()).from_pretrained(root / name / f"node{each}/final")) for each in range(2)]
        assert_trained(weights(model()), finals + [own[name]["weights"] for own in results])
    (expected,) = run(evaluate_alone, root / "delayed/node1/final")
    for own in (result["delayed"]["metrics"] for result in results):
        assert (own["eval_rows"], own["eval_right"]) == (7, expected["eval_right"])
        assert own["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-6)


def test_each_disk_holds_its_own_shards_and_exports_the_model(saved, tmp_path):
    root, results = saved
    for each, shards in enumerate((2, 1)):
        folder = root / f"delayed/node{each}/checkpoint-5"
        assert Manifest.read(folder).layout == [2, 1] and len(list(folder.glob("replica-*.safetensors"))) == shards
        main(["export", str(folder), str(tmp_path / str(each))])
        exported = weights(type(model()).from_pretrained(tmp_path / str(each)))
        assert_identical([exported, results[0]["delayed"]["seen"][5]])


def test_other_nodes_go_on_with_the_runs_own_batch_and_one_with_an_empty_disk_gets_the_weights(saved, tmp_path):
    results = run_open(train_all, from_step_5(saved[0], tmp_path, [None, 0]), True, 1, sizes=[3, 1])
    assert_resumed(results, saved[1][0])
    assert "2 replicas of 2 + 1 processes" in results[0]["delayed"]["said"]
    assert "Replicas [0] get the weights from replica 1" in results[0]["delayed"]["said"]


def test_a_launcher_resumes_an_open_run_and_an_open_run_a_launchers(saved, tmp_path):
    launched = run(train_all, from_step_5(saved[0], tmp_path / "there", [0, 1]), True, 6, nodes=2)
    assert_resumed(launched, saved[1][0])
    launched = run(train_all, tmp_path / "anew", None, 6, nodes=2)
    back = run_open(train_all, from_step_5(tmp_path / "anew", tmp_path / "back", [0, 1]), True, 5, sizes=[1, 2])
    assert_resumed(back, launched[0])
