"""A plain loop resumes with the same batches and random numbers, whoever draws them.

The fixtures are from the releases that wrote their formats, and must never be written again. `write_fixture` made them.
"""

import random

import datasets
import pytest
import torch
from accelerate import Accelerator
from processes import ROOT, run
from resuming import mask_at_random
from torch.utils.data import DataLoader

from hf_detonation import DetonationPlugin, FlexDeMo

pytestmark = pytest.mark.usefixtures("reused_workers")

FIXTURE = ROOT / "tests/fixtures/format-1/plain-loop"
STREAM_FIXTURE = ROOT / "tests/fixtures/format-2/plain-loop-on-a-stream"
ROWS = [{"labels": torch.arange(32) + 100 * row} for row in range(16)]
LOADERS = {
    "shuffled": lambda: DataLoader(ROWS, batch_size=2, shuffle=True),
    "stream": lambda: DataLoader(datasets.Dataset.from_list(ROWS).to_iterable_dataset(2).with_format("torch"), 2),
    "masked": lambda: DataLoader(ROWS, batch_size=2, shuffle=True, collate_fn=mask_at_random),
    "masked by a worker": lambda: DataLoader(ROWS, 2, shuffle=True, collate_fn=mask_at_random, num_workers=1),
    "masked stream": lambda: DataLoader(
        datasets.Dataset.from_list(ROWS).to_iterable_dataset(2).with_format("torch"), 2, collate_fn=mask_at_random
    ),
}


def read(kind, output, start=0, source=None, saves=()):
    """By step, the batch and the numbers that the step draws. An epoch has four steps on two processes."""
    accelerator, seen = Accelerator(fsdp_plugin=DetonationPlugin()), {}
    torch.manual_seed(start), random.seed(start)
    model = torch.nn.Linear(1, 1)
    model, _, loader = accelerator.prepare(model, FlexDeMo(model, lr=0.1), LOADERS[kind]())
    if step := start:
        accelerator.load_state(source)
    for epoch in range(start // 4, 2):
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, step % 4) if step % 4 else loader:
            model(torch.ones(1))
            seen[step] = batch["labels"].tolist(), torch.rand(1).item(), random.random()
            if (step := step + 1) in saves:
                accelerator.save_state(output / str(step))
    return seen


def read_and_resume(kind, root):
    straight = read(kind, root, saves=(1, 2, 3, 4))
    resumed = [read(kind, root / "again", start, root / str(start), saves=[2]) for start in (1, 3, 4)]
    return straight, [*resumed, read(kind, root, 2, root / "again/2")]


@pytest.mark.parametrize("kind", [kind for kind in LOADERS if "masked" in kind])
def test_a_loop_gets_the_same_batches_from_any_step_and_from_a_save_of_a_resumed_run(tmp_path, kind):
    for straight, resumed in run(read_and_resume, kind, tmp_path, nodes=2):
        assert [len(each) for each in (straight, *resumed)] == [8, 7, 5, 4, 6]
        assert all(each.items() <= straight.items() for each in resumed)


def write_fixture(kind, folder):
    run(read, kind, folder, 0, None, [2], nodes=2)


def read_and_resume_the_fixture():
    return read("shuffled", None), read("shuffled", None, 2, FIXTURE / "2")


def test_a_loop_of_format_1_goes_on_amid_its_epoch():
    for straight, resumed in run(read_and_resume_the_fixture, nodes=2):
        assert len(resumed) == 6 and resumed.items() <= straight.items()


def test_a_stream_that_was_saved_while_divided_by_files_ends_its_epoch_so():
    resumed = run(read, "stream", None, 2, STREAM_FIXTURE / "2", nodes=2)
    firsts = [[labels[0][0] // 100 for labels, _, _ in own.values()] for own in resumed]
    assert firsts == [[4, 6, 0, 4, 8, 12], [12, 14, 2, 6, 10, 14]]
