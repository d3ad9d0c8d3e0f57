"""All processes divide one order of the rows, however their global generators go apart."""

from unittest.mock import patch

import pytest
import torch
from processes import rank, run
from resuming import train
from torch.utils.data import default_collate
from training import assert_identical, rows

from hf_detonation.trainer.batches import sampler_seed

ROWS, STEPS_PER_EPOCH = 24, 3


def train_by_length(root, resume=None, settings=None):
    """The rows that this process reads, and the run. It draws as unequally as masking rows of unequal lengths does."""
    data, read = [row | {"number": number} for number, row in enumerate(rows(ROWS))], []

    def collate(features):
        read.extend(row["number"] for row in features)
        torch.rand(1 + rank())
        return default_collate([{name: row[name] for name in ("input_ids", "labels")} for row in features])

    changes = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False, "save_steps": 1}
    changes |= {"data_seed": 7}
    resume = resume and str(root.with_name(resume[0]) / f"checkpoint-{resume[1]}")
    return read, train(root, resume, settings, data=data, collator=collate, max_steps=3 * STEPS_PER_EPOCH, **changes)


def train_and_resume(root):
    runs = {"new": train_by_length(root / "new")}
    runs["split"] = train_by_length(root / "split", None, {"global_batch_size": 8})
    with patch.object(sampler_seed, "random_samplers", lambda loader: []):  # its checkpoints hold no generator
        runs["old"] = train_by_length(root / "old")
    for saved in (("new", 4), ("split", 4), ("old", 4)):
        runs[saved] = train_by_length(root / f"from {saved[0]}", saved)
    return runs


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run(train_and_resume, tmp_path_factory.mktemp("shared disk"), nodes=2)


def last_steps(results, name, count):
    """The rows of each. A process reads four in a step."""
    reads = [own[name][0][-4 * count :] for own in results]
    return [sorted(n for read in reads for n in read[4 * step : 4 * step + 4]) for step in range(count)]


def test_each_epoch_has_every_row_once_and_an_order_of_its_own(results):
    steps = last_steps(results, "new", 9)
    epochs = [[n for step in steps[start : start + STEPS_PER_EPOCH] for n in step] for start in (0, 3, 6)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(ROWS))] * 3
    assert epochs[0] != epochs[1] != epochs[2]


def test_a_resumed_run_keeps_that_order_even_if_its_batches_were_split(results):
    assert_identical([own[name][1].weights for own in results for name in ("new", ("new", 4))])
    assert last_steps(results, ("split", 4), 5) == last_steps(results, "split", 5) == last_steps(results, "new", 5)


def test_a_checkpoint_without_the_generator_ends_its_epoch_in_the_order_that_it_began(results):
    steps = last_steps(results, ("old", 4), 5)
    assert steps[:2] == last_steps(results, "old", 5)[:2] and steps[2:] == last_steps(results, "new", 3)
