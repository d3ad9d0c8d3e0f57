"""The split of a step's rows."""

import itertools
import math
import random

import pytest

from hf_detonation.trainer.batches.own_speed import OwnSpeed
from hf_detonation.trainer.batches.row_shares import split_rows, useful_speeds

pytestmark = pytest.mark.quick


def seconds(shares, speeds, sizes):
    return max(math.ceil(own / size) * size / speed for own, speed, size in zip(shares, speeds, sizes, strict=True))


def test_no_split_in_which_every_process_has_a_row_ends_sooner():
    chance = random.Random(0)
    for _ in range(300):
        sizes = [chance.choice([1, 1, 2, 3, 8]) for _ in range(3)]
        speeds, rows = [math.exp(chance.uniform(-2, 2)) for _ in sizes], sum(sizes) + chance.randrange(25)
        shares = split_rows(rows, speeds, sizes)
        assert sum(shares) == rows and all(own >= size for own, size in zip(shares, sizes, strict=True))
        pairs = itertools.product(range(sizes[0], rows), range(sizes[1], rows))
        others = [(*pair, rows - sum(pair)) for pair in pairs if rows - sum(pair) >= sizes[2]]
        assert seconds(shares, speeds, sizes) <= min(seconds(each, speeds, sizes) for each in others) * (1 + 1e-12)


def test_rows_follow_the_speeds_and_a_few_go_to_the_fastest():
    assert split_rows(36, [3, 2, 1], [1, 1, 1]) == [18, 12, 6]
    assert split_rows(96, [8, 3, 1], [8, 3, 1]) == [64, 24, 8]
    assert split_rows(2, [1, 5, 1], [2, 2, 1]) == [0, 2, 0]


def test_a_node_gets_no_rows_if_one_takes_it_longer_than_the_step_takes_the_others():
    def shares(rows, speeds, sizes):
        return split_rows(rows, useful_speeds(rows, speeds, sizes), sizes)

    assert shares(16, [1 / 0.02, 1 / 1.6], [1, 1]) == [16, 0]
    assert shares(160, [1 / 0.02, 1 / 1.6], [1, 1]) == [159, 1]
    assert shares(16, [1 / 1.6, 1 / 1.6], [1, 1]) == [8, 8]
    assert shares(16, [4 / 0.5, 1 / 0.02, 1 / 0.1], [4, 1, 1]) == [0, 14, 2]


@pytest.mark.parametrize("row_seconds", [0.001, 0.03, 5.0])
def test_a_joiners_trial_counts_only_if_its_first_step_bears_it_out(row_seconds):
    def speeds_after(trial):
        own, found = OwnSpeed(), []
        own.note_trial(trial / row_seconds)
        for rows, fixed_cost in ((1, 0.5), (10, 0.5)):
            own.note_step(rows, (rows + fixed_cost) * row_seconds)
            found.append(own.speed * row_seconds)
        return found

    assert speeds_after(trial=1) == pytest.approx([1, 10 / 10.5])
    assert speeds_after(trial=20) == pytest.approx([1 / 1.5, 10 / 10.5])
