"""`accelerator.save_state` and `load_state` in a plain loop."""

import random

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from processes import rank, run
from resuming import disk, model_with_dropout
from torch.utils.data import DataLoader
from training import assert_trained, rows, weights, whole

from hf_detonation import DetonationPlugin, FlexDeMo


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count, "seen": {(1, 2): torch.arange(3)}}

    def load_state_dict(self, state):
        self.count = state["count"]


def loop(root, resuming):
    """Accelerate's own way to resume, with a scaler that overflows on one rank before the save and after it."""
    torch.manual_seed(resuming), random.seed(resuming)
    project = ProjectConfiguration(str(disk(root)), automatic_checkpoint_naming=True, total_limit=1)
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(), project_config=project)
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    model, counter = model_with_dropout(resuming), Counter()
    model.register_parameter("temperature", torch.nn.Parameter(torch.tensor(1.0)))
    model.register_buffer("own", torch.zeros(2))
    optimizer = FlexDeMo(model, lr=3e-3, method="streaming_diloco", sync_every=4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [12, 28], 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    loader = accelerator.prepare(DataLoader(rows(32), batch_size=2, shuffle=True))
    accelerator.register_for_checkpointing(counter)
    if resuming:
        accelerator.load_state()
    skipped = []
    for epoch in range(counter.count // 4, 3):
        loader.set_epoch(epoch)
        for inputs in accelerator.skip_first_batches(loader, counter.count % 4) if counter.count % 4 else loader:
            counter.count += 1
            overflow = float("inf") if counter.count in (2, 9) and rank() == 3 else 1
            accelerator.backward(model(**inputs).loss * model.temperature * (overflow + random.random()))
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            model.own += 1 + rank()
            skipped += [counter.count] * accelerator.optimizer_step_was_skipped
            if counter.count in (3, 6):
                accelerator.save_state()
    optimizer.finish()
    return weights(model), whole(model.own).tolist(), skipped, (accelerator.scaler.get_scale(), scheduler.get_last_lr())


def test_a_plain_loop_resumes_exactly_and_all_skip_an_overflow(tmp_path):
    results = [each for resuming in (0, 1) for each in run(loop, tmp_path, resuming, nodes=2, per_node=2)]
    everyone, buffers, skipped, rates = zip(*results, strict=True)
    assert_trained(weights(model_with_dropout()) | {"temperature": torch.tensor(1.0)}, everyone)
    assert buffers == ([12.0, 12.0],) * 8
    assert skipped == ([2, 9],) * 4 + ([9],) * 4 and all(each == rates[0] for each in rates)
    assert [path.name for path in tmp_path.glob("node1/checkpoints/*")] == ["checkpoint_1"]


# The step that is saved, and the epoch and the batch at which the script goes on. An epoch has four batches.
PLACES = {"amid an epoch": (6, 1, 2), "the next epoch": (4, 1, 0), "the empty rest of an epoch": (4, 0, 4)}


def loop_from(root, place, shuffle):
    torch.manual_seed(bool(place))
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), model_with_dropout(bool(place))
    loader = DataLoader(rows(8 * accelerator.num_processes), batch_size=2, shuffle=shuffle)
    model, optimizer, loader = accelerator.prepare(model, FlexDeMo(model, lr=3e-3), loader)
    step, first_epoch, done = place or (0, 0, 0)
    if place:
        accelerator.load_state(disk(root) / str(step))
    for epoch in range(first_epoch, 3):
        for inputs in accelerator.skip_first_batches(loader, done) if done and epoch == first_epoch else loader:
            accelerator.backward(model(**inputs).loss)
            optimizer.step(), optimizer.zero_grad()
            if (step := step + 1) in (4, 6) and not place:
                accelerator.save_state(disk(root) / str(step))
    return weights(model)


def loop_from_everywhere(root):
    return [[loop_from(root, place, shuffle) for place in (None, *PLACES.values())] for shuffle in (False, True)]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_loop_goes_on_exactly_from_any_batch(tmp_path, nodes):
    for results in zip(*run(loop_from_everywhere, tmp_path, nodes=nodes), strict=True):
        assert_trained(weights(model_with_dropout()), [each for own in results for each in own])
