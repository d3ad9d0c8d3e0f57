"""Which rows are held out, and how a stream is read."""

from collections import Counter

import datasets
import numpy as np
import pytest
from reading import TEXT, json_lines, labelled, load, own_folder, read, save, values  # noqa: F401

from hf_detonation.data import chosen_rows, first_pass
from hf_detonation.data.holdout import Sample

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


def test_a_sample_has_its_size_and_knows_its_positions():
    for rows in range(1, 30):
        for sample in (Sample(rows, count, at_end) for count in range(rows + 1) for at_end in (False, True)):
            chosen = [position in sample for position in range(rows + 2)]
            assert sum(chosen) == sample.count
            assert [sample.before(position) for position in range(rows + 2)] == [0, *np.cumsum(chosen)[:-1]]


@pytest.mark.parametrize("labels", [sorted("abcd" * 100), "abcd" * 100], ids=["sorted", "in turn"])
def test_the_same_fair_sample_is_held_out_with_and_without_streaming(labels, monkeypatch):
    monkeypatch.setattr(first_pass, "STREAM_CHARACTERS", 100)
    everything = read(labelled("a.csv", labels))
    train, held_out = map(values, load("a.csv", validation_fraction=0.1))
    assert sorted(train + held_out) == sorted(everything) and len(held_out) == 40
    assert min(Counter(label for _, label in held_out)[label] for label in "abcd") >= 5
    stream, same = load("a.csv", validation_fraction=0.1, streaming=True)
    assert isinstance(stream, datasets.IterableDataset) and isinstance(same, datasets.Dataset)
    assert values(same) == held_out and sorted(values(stream)) == sorted(train)
    for streaming in (False, True):
        limits = {"max_train_samples": 50, "max_eval_samples": 20, "validation_fraction": 0.1, "streaming": streaming}
        few, fewer = map(values, load("a.csv", **limits))
        assert (len(few), len(fewer)) == (50, 20) and set(few) < set(train) and set(fewer) < set(held_out)
        assert {label for _, label in few} == {label for _, label in fewer} == set("abcd")


def test_a_stream_is_shuffled_by_its_seed_and_epoch():
    labelled("a.csv", "ab" * 50)
    first, again, other = (load("a.csv", seed=seed, streaming=True)[0] for seed in (1, 1, 2))
    order = values(first)
    assert order == values(again) != values(other) and order != values(load("a.csv")[0])
    first.set_epoch(1)
    assert values(first) != order and sorted(values(first)) == sorted(order)


def test_only_the_start_of_a_long_stream_is_read_ahead(monkeypatch):
    monkeypatch.setattr(first_pass, "STREAM_CHARACTERS", 400)
    lines = json_lines({"text": f"{index:04}"} for index in range(1000))
    stream, held_out = load(save("a.jsonl", lines + '{"text": ""}'), TEXT, streaming=True)
    with pytest.warns(UserWarning, match="Skipped 1 row.*line 1001"):
        assert len(held_out) == 5 and sorted(values(stream) + values(held_out)) == read("a.jsonl", TEXT)
    assert len(values(load("a.jsonl", TEXT, streaming=True, max_train_samples=300)[0])) == 300
    with pytest.warns(UserWarning, match="Only the first 100 rows"):
        assert len(load("a.jsonl", TEXT, streaming=True, validation_file="a.jsonl")[1]) == 100
    stream, _ = load(save("a.jsonl", lines + "{"), TEXT, streaming=True)
    with pytest.raises(ValueError, match="line 1001"):
        list(stream)


def test_a_stream_that_its_buffer_cannot_mix_is_pointed_out(monkeypatch):
    monkeypatch.setattr(chosen_rows, "BUFFER_ROWS", 10)
    with pytest.warns(UserWarning, match="30 rows on end with one label"):
        load(labelled("a.csv", sorted("ab" * 30)), streaming=True)
