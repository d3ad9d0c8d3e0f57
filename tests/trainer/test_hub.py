"""Every `hub_strategy`, with uploads that take longer than the whole run."""

import json
import shutil
import warnings
from pathlib import Path
from unittest.mock import patch

import huggingface_hub
import pytest
import safetensors.torch
from hub import REPOSITORY, serving_hub
from processes import rank, run
from resuming import OnEvents
from training import arguments, assert_identical, language_model, rows, weights

from hf_detonation import DetonationTrainer, checkpoint
from hf_detonation.trainer.checkpoints import hub_storage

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
    hub.empty()
    hub.refuses = name == "refused"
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


def push_each_step(hub, folder, before_save=lambda trainer, step: None, **options):
    """Each upload ends before the next step does. Gives the warnings about the Hub."""
    saving = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1, "hub_strategy": "checkpoint"}
    args = arguments(max_steps=5, push_to_hub=True, hub_model_id=REPOSITORY, **saving | options)
    trainer = DetonationTrainer(language_model(num_hidden_layers=1, hidden_size=16), args, train_dataset=rows(16))

    def step_end(state, **_):
        if getattr(trainer, "push_in_progress", None):
            trainer.push_in_progress.wait_until_done()
        before_save(trainer, state.global_step)

    trainer.add_callback(OnEvents(step_end=step_end))
    hub.open.set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert trainer.train().global_step == 5
    return [str(each.message) for each in caught if REPOSITORY in str(each.message)]


def push_beside_the_users_commits(folder):
    """Gives for each case which commits can still be downloaded whole, and which still have their model."""

    def meddle(trainer, step):
        if step == 2:
            hub.tags["mine"] = len(hub.commits)
            hub.quota = 3.1 * sum(map(len, hub.stored.values())) if case == "full" else hub.quota

    results = {}
    with serving_hub() as hub:
        for case in ("room to spare", "large", "full"):
            hub.empty(), hub.open.set()
            for content in (b"the user's first", b"and second"):
                huggingface_hub.HfApi().upload_file(
                    path_or_fileobj=content, path_in_repo="last-checkpoint/own.safetensors", repo_id=REPOSITORY
                )
            with patch.object(hub_storage, "_SPARE_BYTES", 1000 if case == "large" else 10**9):
                assert not push_each_step(hub, folder / case, meddle)
            models = [{"model.safetensors": files["model.safetensors"]} for _, files in hub.commits[2::2]]
            results[case] = [hub.is_whole(files) for _, files in hub.commits], list(map(hub.is_whole, models))
    return results


def test_replaced_weights_leave_the_quota_and_the_users_commits_and_tags_stay_whole(tmp_path):
    (results,) = run(push_beside_the_users_commits, tmp_path)
    for whole, _ in results.values():
        # Two of the user's, and two for each step, of which the first step's has a tag. No push was refused.
        assert len(whole) == 12 and all(whole[:4]) and whole[-1] and not any(whole[5:-1])
    assert results["room to spare"][1] == [True] * 5
    assert results["large"][1] == [True, False, False, False, True]
    assert results["full"][1][0] and results["full"][1][-1] and not all(results["full"][1])


def push_through_trouble(folder):
    """The repository comes at step 2, the disk is full at step 3, and step 4 has no checkpoint. Xet is on."""

    def trouble(trainer, step):
        if step == 1:
            trainer.hub_model_id = None
            push = trainer._hub_uploads.push
            trainer._hub_uploads.push = lambda path: push(path.with_name("none") if path.name[-1] == "4" else path)
        elif step == 2:
            trainer.init_hf_repo()
        if rank() == 0:
            shutil.rmtree(folder / "notes", ignore_errors=True)
            (folder / "notes").mkdir(parents=True)
            for number in range(260 * (step == 2)):  # more than Xet puts in one commit
                (folder / f"notes/{number}").touch()
            (folder / "config.json").unlink(missing_ok=True)
            if step == 3:
                (folder / "config.json").symlink_to("/dev/full")

    with serving_hub() as hub, patch.object(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False):
        return push_each_step(hub, folder, trouble), hub.commits


def test_a_push_is_one_commit_and_one_that_cannot_be_written_stops_nothing(tmp_path):
    ((warned,), commits), others = run(push_through_trouble, tmp_path, per_node=2)
    assert "No space left" in warned and others == ([], [])
    places = [message.removeprefix("Training in progress, step ") for message, _ in commits]
    assert places == ["2", "2, checkpoint", "4", "5", "5, checkpoint"]
    assert within(commits[2][1], "last-checkpoint") == within(commits[1][1], "last-checkpoint") != {}
