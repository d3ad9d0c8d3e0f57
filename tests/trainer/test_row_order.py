"""All processes divide one order of the rows, however their global generators go apart."""

from unittest.mock import patch

import pytest
import torch
from processes import rank, run
from resuming import train
from torch.utils.data import default_collate
from training import assert_identical, rows

from hf_detonation.trainer.batches import Batches

ROWS, STEPS_PER_EPOCH = 24, 3


def train_by_length(root, resume=None):
    """The rows that this process reads, and the run. It draws as unequally as masking rows of unequal lengths does."""
    data, read = [row | {"number": number} for number, row in enumerate(rows(ROWS))], []

    def collate(features):
        read.extend(row["number"] for row in features)
        torch.rand(1 + rank())
        return default_collate([{name: row[name] for name in ("input_ids", "labels")} for row in features])

    changes = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False, "save_steps": 4}
    return read, train(root, resume, data=data, collator=collate, max_steps=3 * STEPS_PER_EPOCH, **changes)


def train_and_resume(root):
    straight, resumed = train_by_length(root / "new"), train_by_length(root / "new", str(root / "new/checkpoint-4"))
    with patch.object(Batches, "_seed_sampler"):  # so that the checkpoint holds no generator's state
        unseeded = train_by_length(root / "old")
    return straight, resumed, unseeded, train_by_length(root / "old", str(root / "old/checkpoint-4"))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return list(zip(*run(train_and_resume, tmp_path_factory.mktemp("shared disk"), nodes=2), strict=True))


def test_each_epoch_has_every_row_once_and_an_order_of_its_own(results):
    epochs = [[n for read, _ in results[0] for n in read[start : start + ROWS // 2]] for start in (0, 12, 24)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(ROWS))] * 3
    assert epochs[0] != epochs[1] != epochs[2]


def test_a_resumed_run_keeps_that_order(results):
    assert_identical([own.weights for _, own in results[0] + results[1]])


def test_a_checkpoint_without_the_generator_ends_its_epoch_in_the_order_that_it_began(results):
    for (seeded, _), _, (saved, _), (resumed, _) in zip(*results, strict=True):
        assert resumed[-20:-12] == saved[-20:-12] and resumed[-12:] == seeded[-12:]
