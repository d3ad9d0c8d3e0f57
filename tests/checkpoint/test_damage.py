"""Damaged files, a kill amid a save and a full disk: all nodes go on from the newest checkpoint that is whole."""

import json
import os
import resource
import shutil
import signal
import time

import pytest
from processes import Failure, assert_all_refuse, attempt, rank, run
from resuming import OnEvents, copy_of, disk, flip_a_bit, model_with_dropout, train, train_on_own_disk
from training import assert_trained, weights

from hf_detonation.checkpoint import rotation

LAYOUT = {"nodes": 2, "per_node": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    return root, run(train_on_own_disk, root, **LAYOUT)


def one(folder, pattern):
    return sorted(folder.glob(pattern))[-1]


def link_outside(path):
    """To the very same bytes, so that only the guard can notice."""
    path.symlink_to(path.rename(path.parent.parent / "outside"))


DAMAGE = {
    "a missing folder": (shutil.rmtree, "is missing"),
    "a missing shard": (lambda folder: one(folder, "replica*.safetensors").unlink(), "is missing"),
    "a short shard": (lambda folder: os.truncate(one(folder, "replica*.safetensors"), 999), "cut short"),
    "an altered shard": (lambda folder: flip_a_bit(one(folder, "replica*.safetensors")), "checksum"),
    "altered values": (lambda folder: flip_a_bit(one(folder, "replica*.json")), "checksum"),
    "an altered config": (lambda folder: flip_a_bit(folder / "config.json"), "checksum"),
    "an empty manifest": (lambda folder: os.truncate(folder / "manifest.json", 0), "is damaged"),
    "a link": (lambda folder: link_outside(one(folder, "replica*.safetensors")), "leads outside"),
}


def resume_each(root, names):
    return {name: train(disk(root / name), True) for name in names}


@pytest.fixture(scope="module")
def after_damage(saved, tmp_path_factory):
    root = tmp_path_factory.mktemp("damaged")
    for number, (name, (damage, _)) in enumerate(DAMAGE.items()):
        damage(disk(shutil.copytree(saved[0], root / name), number % 2) / "checkpoint-10")
    return run(resume_each, root, list(DAMAGE), **LAYOUT)


def assert_goes_on_from_step_5(saved, results):
    assert all(each.steps == [6, 7, 8, 9, 10] for each in results)
    assert_trained(weights(model_with_dropout()), [each.weights for each in saved[1] + results])


@pytest.mark.parametrize("damage", DAMAGE)
def test_all_take_the_newest_checkpoint_that_is_whole_everywhere(saved, after_damage, damage):
    results = [each[damage] for each in after_damage]
    assert_goes_on_from_step_5(saved, results)
    assert all("not whole on every node" in each.said and DAMAGE[damage][1] in each.said for each in results)


def resume_wrongly(root):
    return {
        "named": attempt(train, disk(root / "named"), str(disk(root / "named") / "checkpoint-10")),
        "everywhere": attempt(train, disk(root / "everywhere"), True),
        "newer": attempt(train, disk(root / "newer"), True),
        "mistyped": attempt(train, disk(root / "whole"), str(disk(root / "whole") / "checkpoint-7")),
        "settings": attempt(train, disk(root / "whole"), True, {"topk": 16}),
        "model": attempt(train, disk(root / "whole"), True, model=model_with_dropout(n_positions=33)),
        "one node": attempt(train, disk(root / "whole"), rank() < 2),
    }


REFUSALS = {
    "named": ("checkpoint-10", "checksum", "newest that is whole"),
    "everywhere": ("whole on any node", "checksum"),
    "newer": ("format 3", "Upgrade"),
    "mistyped": ("checkpoint-7", "check the path"),
    "settings": ("topk is 120", "here it is 16"),
    "model": ("wpe.weight", "[33, 68]"),
    "one node": ("differ in resume_from_checkpoint",),
}


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_a_resume_that_would_be_wrong_is_refused_by_all_and_changes_no_file(saved, tmp_path):
    for name in ("named", "everywhere", "newer", "whole"):
        shutil.copytree(saved[0], tmp_path / name)
    flip_a_bit(one(tmp_path, "named/node1/checkpoint-10/*.safetensors"))
    for path in tmp_path.glob("everywhere/*/*/*shard-1*.safetensors"):
        flip_a_bit(path)
    (tmp_path / "newer/node1/checkpoint-10/manifest.json").write_text(json.dumps({"format_version": 3}))
    before = contents(tmp_path)
    for refusals in run(resume_wrongly, tmp_path, **LAYOUT):
        for name, words in REFUSALS.items():
            assert isinstance(refusals[name], Failure), name
            assert all(word in refusals[name].message for word in words), refusals[name].trace
    assert contents(tmp_path) == before


def die_amid_the_last_save(root, victim, suffix):
    """Just before the victim renames the file with that suffix."""
    stock = os.replace

    def replace(source, target):
        if rank() == victim and "checkpoint-10" in str(target) and str(target).endswith(suffix):
            os.kill(os.getpid(), signal.SIGKILL)
        stock(source, target)

    os.replace = replace
    return train(disk(root), save_total_limit=1, full_determinism=True)  # so that the survivors save nothing


@pytest.mark.parametrize(("victim", "suffix"), [(3, ".safetensors"), (0, "config.json")])
def test_a_kill_amid_a_save_leaves_the_last_checkpoint_even_at_a_limit_of_one(saved, tmp_path, victim, suffix):
    results = run(die_amid_the_last_save, tmp_path, victim, suffix, may_fail=True, **LAYOUT)
    assert results.pop(victim).kind == "Died"
    assert_all_refuse(results, "No answer from", kind="RuntimeError")
    assert_goes_on_from_step_5(saved, run(train_on_own_disk, tmp_path, True, None, {"save_total_limit": 1}, **LAYOUT))
    assert [path.name for path in tmp_path.glob("*/*")] == ["checkpoint-10"] * 2
    assert not list(tmp_path.rglob(".unfinished*"))


def fill_the_disk(root):
    """The kernel cuts one process's writes short, as on a full disk. Then there is room again."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fault(state, **_):
        if (state.global_step, rank()) == (10, 3):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))

    refusal = attempt(train, disk(root), str(disk(root) / "checkpoint-5"), callbacks=[OnEvents(step_end=fault)])
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    return refusal


def test_a_full_disk_stops_all_and_spares_even_the_checkpoint_that_was_to_be_replaced(saved, tmp_path):
    root = copy_of(saved[0], tmp_path)
    before = contents(root)
    assert_all_refuse(
        run(fill_the_disk, root, may_fail=True, **LAYOUT), "could not be written", "make room", kind="OSError"
    )
    assert contents(root) == before


def rotate_with_a_slow_process(root):
    seen, survey = [], rotation.survey

    def slowly(folder):
        time.sleep(0.5 * rank())
        seen.append(sorted(found := survey(folder)))
        return found

    rotation.survey = slowly
    train(root, max_steps=2, save_steps=1, save_total_limit=1)
    return seen[-1]


def test_nothing_is_removed_while_another_process_still_reads_the_disk(tmp_path):
    assert run(rotate_with_a_slow_process, tmp_path, per_node=2) == [["checkpoint-1", "checkpoint-2"]] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
