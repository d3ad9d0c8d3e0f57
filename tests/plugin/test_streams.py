"""Data without a length, and too little of it."""

import warnings

import datasets
import pytest
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from processes import assert_all_refuse, attempt, run
from torch.utils.data import DataLoader
from training import arguments, assert_trained, language_model, rows, weights

from hf_detonation import DetonationPlugin, DetonationTrainer, FlexDeMo

pytestmark = pytest.mark.usefixtures("reused_workers")


def read(files):
    for start, count in files:
        for index, row in enumerate(rows(count, start)):
            yield {name: ids[: 8 + (start + 5 * index) % 23].tolist() for name, ids in row.items()}


def stream(*sizes):
    files = [(100 * number, size) for number, size in enumerate(sizes)]
    return datasets.IterableDataset.from_generator(read, gen_kwargs={"files": files})


class Collator:
    def __init__(self):
        self.seen, self.pad = [], transformers.DataCollatorForSeq2Seq(transformers.ByT5Tokenizer())

    def __call__(self, features):
        self.seen += [tuple(feature["input_ids"]) for feature in features]
        return self.pad(features)


def train_by(route, data):
    model, collator = language_model(), Collator()
    if route == "trainer":
        steps = DetonationTrainer(model, arguments(max_steps=6), collator, data).train().global_step
    else:
        accelerator, steps = Accelerator(fsdp_plugin=DetonationPlugin(), gradient_accumulation_steps=2), 0
        loader = accelerator.prepare(DataLoader(data, batch_size=2, collate_fn=collator))
        model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=3e-3))
        for inputs in (inputs for _ in range(3) for inputs in loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(**inputs).loss)
                optimizer.step(), optimizer.zero_grad()
            steps += accelerator.sync_gradients
    return steps, set(collator.seen), weights(model)


def train_on_streams(route):
    broadcasts, stock = [], dist.broadcast
    dist.broadcast = lambda tensor, *args, **kwargs: broadcasts.append(tensor.shape) or stock(tensor, *args, **kwargs)
    with warnings.catch_warnings(record=True) as caught:
        results = train_by(route, stream(10, 6)), train_by(route, stream(12))
    assert any("stream of rank 1 has ended" in str(each.message) for each in caught)
    assert all(len(shape) < 2 for shape in broadcasts)  # no batch
    return results


@pytest.mark.quick
@pytest.mark.parametrize("route", ["trainer", "loop"])
def test_each_node_reads_its_own_rows_and_streams_of_5_and_3_batches_end_together(route):
    for results in zip(*run(train_on_streams, route, nodes=2), strict=True):
        steps, seen, everyone = zip(*results, strict=True)
        assert steps == (6, 6) and len(seen[1]) == 6 and not seen[0] & seen[1]
        assert_trained(weights(language_model()), everyone)


def train_on_little():
    def train(data, **changes):
        trainer = DetonationTrainer(language_model(), arguments(max_steps=2, **changes), Collator(), data)
        return trainer.train().global_step, weights(trainer.model)

    few = list(stream(3))
    enough = [train(few), train(stream(3))]
    return enough, [attempt(train, stream(4, 4, 0, 4)), attempt(train, few, dataloader_drop_last=True)]


def test_fewer_rows_than_ranks_train_together_or_are_refused():
    enough, too_few = zip(*run(train_on_little, nodes=2, per_node=2), strict=True)
    for results in zip(*enough, strict=True):
        assert [steps for steps, _ in results] == [2] * 4
        assert_trained(weights(language_model()), [own for _, own in results])
    for results in zip(*too_few, strict=True):
        assert_all_refuse(results, "has no whole batch")
