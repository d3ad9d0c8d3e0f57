"""A Trainer refuses a micro-batch before training if it is certain not to fit, and otherwise tries."""

import io
from contextlib import redirect_stdout

import pytest
import torch
from processes import assert_all_refuse, attempt, run
from torch import nn
from torch.utils.data import DataLoader
from training import arguments, language_model, rows
from transformers import DataCollatorWithFlattening

from hf_detonation import DetonationConfig, DetonationTrainer

WIDE = {"hidden_size": 128, "num_hidden_layers": 3}


class StepByRows(DetonationTrainer):
    def training_step(self, model, inputs, *args, **kwargs):
        parts = ({name: each[at : at + 1] for name, each in inputs.items()} for at in range(len(inputs["input_ids"])))
        return sum(super(StepByRows, self).training_step(model, part, *args, **kwargs) for part in parts)


class OwnLoader(DetonationTrainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(self.train_dataset, collate_fn=self.data_collator))


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = language_model(**WIDE).model, nn.Linear(128, 2)

    def forward(self, input_ids, labels):
        with torch.no_grad():
            hidden = self.body(input_ids).last_hidden_state[:, -1]
        return {"loss": nn.functional.cross_entropy(self.head(hidden), labels[:, 0] % 2)}


def with_replaced_forward():
    model = language_model(**WIDE)
    usual = model.forward
    model.forward = lambda input_ids, labels: usual(input_ids[:1], labels=labels[:1])
    return model


def cut(features):
    return {name: torch.stack([row[name][:32] for row in features]) for name in features[0]}


def train(count=32, kind=DetonationTrainer, model=None, data=None, collator=None, **settings):
    """Give the steps taken, and what was said."""
    args, config = arguments(max_steps=1, per_device_train_batch_size=count), {"memory_limit_gb": 0.006} | settings
    model, data = model or language_model(**WIDE), data or rows(72, length=32)
    trainer = kind(model, args, collator, train_dataset=data, detonation=DetonationConfig(**config))
    with redirect_stdout(io.StringIO()) as printed:
        trainer.train()
    return trainer.state.global_step, printed.getvalue()


def train_large_and_small():
    return attempt(train), train(1)


@pytest.mark.parametrize("processes", [1, 2])
def test_it_is_refused_with_the_numbers_and_a_way_out_that_works(processes):
    refused, smaller = zip(*run(train_large_and_small, per_node=processes), strict=True)
    assert_all_refuse(refused, "of 1,024 tokens", "of 6 MB", "per_device_train_batch_size", "To try all the same")
    assert smaller[0][0] == 1 and "run out" not in smaller[0][1]


def train_doubtful_ones():
    return {
        "pinned": train(memory="bf16"),
        "own step": train(kind=StepByRows),
        "own loader": train(kind=OwnLoader),
        "own forward": train(model=Probe()),
        "replaced forward": train(model=with_replaced_forward()),
        "joined rows": train(collator=DataCollatorWithFlattening()),
        "few rows": train(data=rows(1, length=32)),
        "small steps": train(global_batch_size=24),
        "cut rows": train(1, data=[row | {"text": "abc"} for row in rows(8, length=1024)], collator=cut),
    }


def test_a_script_that_may_need_less_is_warned_and_trains():
    for case, (steps, said) in run(train_doubtful_ones)[0].items():
        assert steps == 1 and "may run out of memory" in said, case
