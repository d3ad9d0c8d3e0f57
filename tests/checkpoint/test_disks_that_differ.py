"""Disks that were away, empty or caught amid a save: the run goes on from the newest checkpoint that it should."""

import os
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from processes import attempt, rank, run
from resuming import disk, flip_a_bit, model_with_dropout, train
from safetensors.torch import load_file
from training import assert_identical, batch, weights
from transformers.trainer_utils import get_last_checkpoint

from hf_detonation import DetonationPlugin, FlexDeMo
from hf_detonation.cli.exporting import export

EVERY_STEP = {"save_steps": 1, "save_total_limit": 4, "gradient_accumulation_steps": 1}


def steps(folder, resume, last, **changes):
    """The steps taken, and the checkpoints that the disk then holds."""
    model = model_with_dropout(hidden_size=4)
    result = train(folder, resume, model=model, max_steps=last, **EVERY_STEP | changes)
    result.held = sorted(int(path.name.partition("-")[2]) for path in folder.iterdir())
    return result


def change_disks(root):
    """Node 0 always has disk A. Node 1 has B up to step 1, and then C."""
    first, results = root / ("A", "B")[rank()], {}
    second = root / ("A", "C")[rank()]

    def copy(source, name):
        return shutil.copytree(source, disk(root / name))

    steps(first, None, 1)
    steps(second, True, 2)
    results["away for one save"] = steps(copy(first, "one"), True, 3)
    steps(second, True, 4)
    results["away"] = steps(back := copy(first, "away"), True, 5)
    results["empty"] = steps(copy(first, "empty") if rank() == 0 else root / "none", True, 5)
    if rank() == 1:
        shutil.rmtree(back / "checkpoint-5")
    results["away, and then lost one"] = steps(back, True, 5, save_total_limit=None)

    stale = copy(first, "stale")
    results["the last of another disk"] = steps(stale, get_last_checkpoint(stale), 5)
    own = copy(first, "none") if rank() == 0 else root / "new"
    results["the last of an empty disk"] = steps(own, get_last_checkpoint(own) if own.exists() else None, 5)
    older = copy(second, "named")
    results["two that are not the last"] = attempt(steps, older, str(older / f"checkpoint-{2 + rank()}"), 5)

    damaged = copy(second, "damaged")
    if rank() == 1:
        flip_a_bit(damaged / "checkpoint-4/manifest.json")
        flip_a_bit(next(damaged.glob("checkpoint-3/*.safetensors")))
    results["passed over"] = steps(damaged, True, 3, save_total_limit=1)
    return results


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    return run(change_disks, tmp_path_factory.mktemp("disks"), nodes=2)


@pytest.mark.parametrize("case", ["away", "the last of another disk", "the last of an empty disk"])
def test_a_disk_that_was_away_is_as_good_as_an_empty_one(changed, case):
    assert [own[case].steps for own in changed] == [[5], [5]] and changed[0][case].held == [2, 3, 4, 5]
    assert_identical([own[name].weights for own in changed for name in (case, "empty")])


def test_the_run_never_goes_back_for_a_disk_that_was_away(changed):
    assert [own["away for one save"].steps for own in changed] == [[3], [3]]
    assert not any(step < 5 for own in changed for step in own["away, and then lost one"].steps)


def test_checkpoints_that_a_script_names_must_be_the_same(changed):
    assert all("differ in the name of the checkpoint" in own["two that are not the last"].message for own in changed)


def test_a_checkpoint_that_was_passed_over_outlives_the_rotation(changed):
    for result in (own["passed over"] for own in changed):
        assert result.steps == [3] and result.held == [3, 4] and "not whole on every node" in result.said


def disks_at_every_kill(folder, save):
    """Copies of this node's disk as a kill would leave it before each change of a name, and at the end."""
    copies, stock = [], {name: getattr(os, name) for name in ("replace", "link")}

    def keep(name):
        copies.append(shutil.copytree(folder, folder.parent / f"kill {len(copies)}" / folder.name))
        names.append(name)

    names = []
    for name, function in stock.items():
        setattr(os, name, lambda a, b, function=function: (keep(os.path.basename(b)), function(a, b)))
    try:
        save()
    finally:
        vars(os).update(stock)
    keep("end")
    # No process waits for another before it renames the manifest.
    last = len(copies) - 1 - names[::-1].index("manifest.json")
    return [*copies, copies[last + rank()], copies[last + 1 - rank()]]


def kill_the_trainer(root):
    folder = disk(root / "trainer")
    old = steps(folder, None, 2)
    new = []
    copies = disks_at_every_kill(folder, lambda: new.append(steps(folder, str(folder / "checkpoint-1"), 2, seed=1)))
    return old.weights, new[0].weights, [(own.weights, own.steps, own.said) for own in map(resume_at_2, copies)]


def resume_at_2(folder):
    return steps(folder, True, 2)


def kill_a_loop(root):
    folder, accelerator = disk(root / "loop"), Accelerator(fsdp_plugin=DetonationPlugin())
    config = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(model_with_dropout(hidden_size=4), config)
    model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=0.1))
    old = weights(model)
    accelerator.save_state(folder)
    accelerator.backward(model(**batch(2, 2 * rank())).loss)
    optimizer.step()
    new, results = weights(model), []
    accelerator.register_save_state_pre_hook(lambda *given: Path(given[-1], "README.md").write_text("The script's"))
    for number, copy in enumerate(disks_at_every_kill(folder, lambda: accelerator.save_state(folder))):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            accelerator.load_state(copy)
        results.append((weights(model), [], "".join(str(each.message) for each in caught)))
        export(copy, output := disk(root / f"export {number}"))
        exported = load_file(output / "adapter_model.safetensors")
        assert any(all(map(torch.equal, exported.values(), own.values())) for own in (old, new))
        dist.barrier()
    return old, new, results


def kill_both(root):
    return kill_the_trainer(root), kill_a_loop(root)


def test_a_kill_amid_a_second_save_into_one_folder_leaves_the_old_or_the_new_whole(tmp_path):
    for old, new, results in (each for own in run(kill_both, tmp_path, nodes=2) for each in own):
        assert len(results) > 8 and not all(map(torch.equal, old.values(), new.values()))
        for number, (found, taken, said) in enumerate(results):
            assert_identical([found, old if number < len(results) - 3 else new])
            assert not taken and "whole" not in said and "bit for bit" not in said
