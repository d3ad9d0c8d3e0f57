"""Every `hub_strategy`, with uploads that take longer than the whole run."""

import json
import warnings
from pathlib import Path

import pytest
import safetensors.torch
from hub import REPOSITORY, serving_hub
from processes import run
from resuming import OnEvents
from training import arguments, assert_identical, language_model, rows, weights

from hf_detonation import DetonationTrainer, checkpoint

STEPS = 3
ALWAYS = {"hub_always_push": True}
CASES = {
    "end": {"hub_strategy": "end"},
    "every_save": {"hub_strategy": "every_save"} | ALWAYS,
    "checkpoint": {"hub_strategy": "checkpoint"} | ALWAYS,
    "all_checkpoints": {"hub_strategy": "all_checkpoints"} | ALWAYS,
    "only the model": {"hub_strategy": "checkpoint", "save_only_model": True} | ALWAYS,
    "skipping": {"hub_strategy": "checkpoint"},
    "refused": {"hub_strategy": "every_save"},
}


def train_and_push(hub, folder, name):
    hub.files, hub.commits, hub.refuses = {}, [], name == "refused"
    hub.open.clear()
    model, by_step = language_model(num_hidden_layers=1, hidden_size=16), {}
    saving = {"output_dir": str(folder / name), "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    args = arguments(max_steps=STEPS, push_to_hub=True, hub_model_id=REPOSITORY, **saving, **CASES[name])
    callback = OnEvents(
        step_end=lambda state, **_: by_step.update({state.global_step: weights(model)}),
        train_end=lambda *_, **__: hub.open.set(),
    )
    trainer = DetonationTrainer(model, args, train_dataset=rows(16), callbacks=[callback])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    hub.refuses = False
    trainer.push_to_hub()
    return hub.commits, by_step, [str(each.message) for each in caught if "push" in str(each.message)]


def push_in_every_way(folder):
    with serving_hub() as hub:
        return {name: train_and_push(hub, folder, name) for name in CASES}


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    first, second = run(push_in_every_way, folder, per_node=2)
    assert not any(commits for commits, *_ in second.values()) and not list(folder.glob("*/_*"))
    return first


def within(files, folder):
    return {Path(path).name: content for path, content in files.items() if str(Path(path).parent) == folder}


@pytest.mark.parametrize("name", CASES)
def test_each_commit_holds_the_model_of_its_own_step(pushed, name):
    commits, by_step, warned = pushed[name]
    steps = {"end": [], "refused": [], "skipping": [1]}.get(name, [1, 2, 3])
    expected = {f"Training in progress, step {step}": step for step in steps} | {"End of training": STEPS}
    of_models = [(message, files) for message, files in commits if not message.endswith("checkpoint")]
    assert [message for message, _ in of_models] == list(expected)
    for message, files in of_models:
        assert_identical([by_step[expected[message]], safetensors.torch.load(files["model.safetensors"])])
        assert "config.json" in files and not any(path.startswith(("_", "replica")) for path in files)
    assert [REPOSITORY in each and "no room" in each for each in warned] == [True] * (name == "refused")


@pytest.mark.parametrize("name", ["checkpoint", "all_checkpoints"])
def test_a_pushed_checkpoint_is_whole_and_holds_no_other_saves_shards(pushed, name, tmp_path):
    commits = [files for message, files in pushed[name][0] if message.endswith("checkpoint")]
    assert len(commits) == STEPS
    for step, files in enumerate(commits, 1):
        own = within(files, "last-checkpoint" if name == "checkpoint" else f"checkpoint-{step}")
        (folder := tmp_path / str(step)).mkdir()
        for path, content in own.items():
            (folder / path).write_bytes(content)
        manifest = checkpoint.Manifest.read(folder)
        assert own.keys() == {*manifest.files, *manifest.model_files, "manifest.json"}
        for path, entry in manifest.files.items():
            checkpoint.files.verify(folder, path, [entry])
        assert json.loads(own["trainer_state.json"])["global_step"] == step


def test_the_other_strategies_push_no_shards(pushed):
    for name in ("end", "every_save"):
        assert not any("/" in path for path in pushed[name][0][-1][1])
    last = within(pushed["only the model"][0][-1][1], "last-checkpoint")
    assert_identical([pushed["only the model"][1][STEPS], safetensors.torch.load(last["model.safetensors"])])
