"""Nodes whose data differs anywhere, or that would all train on the same rows, are stopped."""

import random
from functools import partial

import datasets
import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from open_runs import node, run_open
from processes import assert_all_refuse, attempt, run
from torch.utils.data import DataLoader, IterableDataset
from training import arguments, assert_trained, language_model, rows, weights

from hf_detonation import DetonationTrainer, FlexDeMo
from hf_detonation.checkpoint.random_state import get_random_state, has_moved
from hf_detonation.plugin.data_digests import data_facts

model = partial(language_model, num_hidden_layers=1)


def lists(count, start=0):
    return [{name: ids.tolist() for name, ids in row.items()} for row in rows(count, start, 8)]


def swapped(data):
    """Two neighbours that no spread of 64 rows meets."""
    return [data[0], data[2], data[1], *data[3:]]


def test_a_table_has_the_same_facts_however_it_is_stored_and_others_for_any_change():
    data = [row | {"text": f"é{at}", "turns": [{"role": "user", "tags": None}]} for at, row in enumerate(lists(9000))]
    table = datasets.Dataset.from_list(data)
    halves = datasets.concatenate_datasets([table.select(range(17)), table.select(range(17, 9000))])
    backwards = datasets.Dataset.from_list(data[::-1]).select(range(8999, -1, -1)).with_format("torch")
    assert data_facts(table) == data_facts(halves) == data_facts(backwards)
    changes = {"text": "e8001"}, {"labels": [0] * 8}, {"turns": [{"role": "User", "tags": None}]}
    others = [swapped(data), *([*data[:8001], data[8001] | change, *data[8002:]] for change in changes)]
    for kind in (list, datasets.Dataset.from_list):
        facts = [str(data_facts(kind(each))) for each in (data, *others)]
        assert len(set(facts)) == len(facts)


class Drawing(IterableDataset):
    def __init__(self, start):
        self.start, self.chance = start, random.Random(0)

    def __iter__(self):
        return (
            {"id": self.start + at, "own": self.chance.getrandbits(9), "any": random.getrandbits(9)}
            for at in range(200)
        )


def test_the_facts_of_a_stream_leave_it_and_the_generators_alone():
    stream, before = Drawing(0), get_random_state()
    assert data_facts(stream) == data_facts(Drawing(0)) != data_facts(Drawing(1))
    assert not has_moved(before) and stream.chance.getstate() == random.Random(0).getstate()


def train(data, kind=DetonationTrainer, steps=2):
    trainer = kind(own := model(), arguments(use_cpu=True, max_steps=steps), train_dataset=data)
    trainer.train()
    return weights(own)


def train_on_copies_and_on_parts():
    data = rows(300, length=8)
    garbled = [*data[:298], data[298] if node() else data[0], data[299]]
    shuffled = datasets.Dataset.from_list(lists(300)).shuffle(seed=node())
    return [attempt(train, each) for each in (garbled, shuffled)], train(rows(300, 300 * node(), 8))


def test_under_a_launcher_copies_must_be_equal_but_each_rank_may_have_its_own_part():
    refusals, trained = zip(*run(train_on_copies_and_on_parts, nodes=2), strict=True)
    for each in zip(*refusals, strict=True):
        assert_all_refuse(each, "checksum of some training rows")
    assert_trained(weights(model()), trained)


class Garbled:
    """On the last node, in rows that no spread of 64 meets."""

    def __init__(self):
        self.rows = rows(127, length=8)

    def __len__(self):
        return 127

    def __getitem__(self, at):
        return self.rows[0 if at % 2 and node() == 2 else at]


def read(files):
    for start in files:
        yield from (
            row if at < 40 or not start or node() < 2 else rows(1, 0, 8)[0]
            for at, row in enumerate(rows(900, start, 8))
        )


def train_on_garbled(kind):
    stream = datasets.IterableDataset.from_generator(read, gen_kwargs={"files": [0, 1000, 2000]})
    return train(split_dataset_by_node(stream, 0, 1) if kind == "files" else Garbled(), steps=20)


@pytest.mark.parametrize("kind", ["files", "a data set of the script's own"])
def test_a_node_whose_later_rows_differ_leaves_and_the_others_go_on(kind):
    *trained, odd = run_open(train_on_garbled, kind, sizes=[1, 1, 1], may_fail=True)
    assert_all_refuse([odd], "training data differs from the other nodes'")
    assert_trained(weights(model()), trained)


class ByTorchRank(DetonationTrainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 2, sampler=range(dist.get_rank(), 24, dist.get_world_size()))


def divide_on_unequal_nodes():
    by_sampler = attempt(train, rows(24), ByTorchRank)
    return by_sampler, attempt(train, rows(24)[dist.get_rank() :: dist.get_world_size()])


def test_unequal_nodes_that_divide_by_torch_rank_are_told_what_to_do():
    for refusals in zip(*run_open(divide_on_unequal_nodes, sizes=[1, 2]), strict=True):
        assert_all_refuse(refusals, "the same --num_processes")


def step_on_equal_rows():
    def steps(batches):
        optimizer, seen = FlexDeMo(own := model(), lr=3e-3), []
        for batch in batches:
            seen += batch.pop("row").tolist()
            own(**batch).loss.backward()
            optimizer.step(), optimizer.zero_grad()
        optimizer.finish()
        return weights(own), seen

    equal = [rows(1)[0] | {"row": number} for number in range(10)]
    return attempt(steps, [torch.utils.data.default_collate(equal)]), steps(DataLoader(equal, 2))


def test_equal_gradients_stop_a_loop_without_a_loader_and_one_with_a_loader_gets_its_own_rows():
    refusals, results = zip(*run_open(step_on_equal_rows, sizes=[1, 1]), strict=True)
    assert_all_refuse(refusals, "Take the batches from a DataLoader")
    assert_trained(weights(model()), [own for own, _ in results])
    assert [seen for _, seen in results] == [[0, 1, 2, 3, 6, 7], [0, 1, 4, 5, 8, 9]]
