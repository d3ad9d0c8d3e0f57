"""However the nodes split a global batch, they train what one process would."""

import time
import warnings
from collections import Counter

import pytest
import torch
import transformers
from open_runs import node, run_open
from processes import assert_all_refuse, attempt, run
from training import arguments, assert_trained, language_model, rows, weights

from hf_detonation import DetonationConfig, DetonationTrainer, DetonationTrainerMixin

ROWS, GLOBAL_BATCH = 38, 12  # an epoch's last step has 2 rows, for 4 processes
SGD = {"method": "demo", "replicator": "full", "update": "sgd"}


class OwnLoss(transformers.Trainer):
    """As many scripts have it: it does not use the count of labels."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def classifier():
    torch.manual_seed(0)
    sizes = {"vocab_size": 131, "dim": 20, "hidden_dim": 23, "n_layers": 1, "n_heads": 2, "max_position_embeddings": 32}
    config = transformers.DistilBertConfig(dropout=0, attention_dropout=0, seq_classif_dropout=0, **sizes)
    return transformers.DistilBertForSequenceClassification(config)


def translator():
    torch.manual_seed(0)
    sizes = {"d_model": 20, "d_kv": 5, "d_ff": 23, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=131, decoder_start_token_id=0, **sizes)
    )


def small(family="llama"):
    return language_model(family, num_hidden_layers=1)


# The model, the Trainer's class, and other arguments.
CASES = {
    "a model that takes the count of labels": (
        small,
        transformers.Trainer,
        {"include_num_input_tokens_seen": "non_padding"},
    ),
    "a loss of one's own": (small, OwnLoss, {"gradient_accumulation_steps": 2}),
    "an encoder and a decoder": (translator, transformers.Trainer, {"dataloader_num_workers": 1}),
    "a label for each row": (classifier, transformers.Trainer, {"dataloader_drop_last": True}),
}


class Collator:
    """Takes the longer the later its node, and notes the rows that it has seen."""

    def __init__(self, by_row, seconds_per_row=lambda: 0.002 * node()):
        self.by_row, self.seconds_per_row, self.sizes = by_row, seconds_per_row, []

    def __call__(self, features):
        time.sleep(self.seconds_per_row() * len(features))
        self.sizes.append(len(features))
        batch = torch.utils.data.default_collate(features)
        return batch | {"labels": batch["input_ids"][:, 5] % 2} if self.by_row else batch


def ragged():
    data = rows(ROWS)
    for number, row in enumerate(data):
        row["labels"][: 1 + 7 * number % 29] = -100
        row["attention_mask"] = (torch.arange(32) < 32 - number % 3).long()
    return data


def train(case, ours, size):
    build, kind, changes = CASES[case]
    options = {"max_steps": -1, "num_train_epochs": 3, "learning_rate": 0.1, "max_grad_norm": 0, "logging_steps": 1}
    if not ours:
        changes = changes | {"gradient_accumulation_steps": 1, "optim": "sgd"}
    args = arguments(use_cpu=True, per_device_train_batch_size=size, **options | changes)
    config = {"detonation": DetonationConfig(global_batch_size=GLOBAL_BATCH, **SGD)} if ours else {}
    kind = type("Ours", (DetonationTrainerMixin, kind), {}) if ours else kind
    trainer = kind(build(), args, collator := Collator(build is classifier), ragged(), **config)
    trainer.train()
    state = trainer.state
    losses = [log["loss"] for log in state.log_history if "loss" in log]
    return weights(trainer.model), losses, (state.global_step, state.epoch, state.num_input_tokens_seen), collator.sizes


def train_all(ours):
    return {case: train(case, ours, (2, 5, 1)[node()] if ours else GLOBAL_BATCH) for case in CASES}


@pytest.fixture(scope="module")
def expected():
    return run(train_all, False)[0]


@pytest.fixture(scope="module")
def split():
    return run_open(train_all, True, sizes=[2, 1, 1])


def assert_as_one_process(results, expected, case):
    assert_trained(weights(CASES[case][0]()), [own[0] for own in results])
    # fp32 sums in another order. One row too many or too few moves the weights by about 1e-3.
    torch.testing.assert_close(results[0][0], expected[0], atol=5e-6, rtol=0)
    for _, losses, progress, _ in results:
        assert losses == pytest.approx(expected[1], rel=1e-5) and progress == expected[2]


@pytest.mark.parametrize("case", CASES)
def test_any_split_gives_the_weights_and_the_logs_of_one_process(split, expected, case):
    assert_as_one_process([own[case] for own in split], expected[case], case)
    assert all(max(own[case][3], default=1) <= most for own, most in zip(split, (2, 2, 5, 1), strict=True))


def test_a_launchers_run_takes_the_global_batch_size_too(expected):
    case = next(iter(CASES))
    assert_as_one_process(run(train, case, True, 5, nodes=2), expected[case], case)


def slow_down(settings):
    """Node b is slow at first, and node a from step 10 on."""
    collator = Collator(False, lambda: 0.04 * (node() == (trainer.state.global_step < 10)))
    args = arguments(use_cpu=True, max_steps=20, logging_steps=1, per_device_train_batch_size=6)
    trainer, seen = DetonationTrainer(small(), args, collator, rows(120), detonation=DetonationConfig(**settings)), []
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: seen.extend(inputs["input_ids"].tolist()), with_kwargs=True
    )
    trainer.train()
    return weights(trainer.model), [log for log in trainer.state.log_history if "loss" in log], seen


@pytest.mark.parametrize("settings", [{"delay": 1}, {"method": "diloco", "sync_every": 6}], ids=str)
def test_a_node_that_slows_down_takes_fewer_rows_and_each_row_is_trained_once_per_epoch(settings):
    results = run_open(slow_down, settings, sizes=[1, 1])
    assert_trained(weights(small()), [own[0] for own in results])
    logs = results[0][1]
    assert logs[-1]["loss"] < 0.8 * logs[0]["loss"]
    assert logs[0]["nodes/a/share"] == 0.5 and logs[9]["nodes/a/share"] > 0.6 and logs[-1]["nodes/a/share"] < 0.4
    assert logs[9]["nodes/b/data_seconds"] > 0.8 and logs[9]["nodes/a/wait_seconds"] > 0
    assert {name: own for name, own in logs[-1].items() if "nodes/" in name}.items() <= results[1][1][-1].items()
    everything = Counter(tuple(row["input_ids"].tolist()) for row in rows(120) * 2)
    assert Counter(tuple(row) for own in results for row in own[2]) == everything


class Gathering(DetonationTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.accelerator.gather(inputs["input_ids"])
        return super().compute_loss(model, inputs, *args, **kwargs)


class BypassingAccelerate(DetonationTrainer):
    def training_step(self, model, inputs, *args):
        (loss := self.compute_loss(model, inputs)).backward()
        return loss.detach()


def misuse():
    def trainer(kind, data, **changes):
        args = arguments(use_cpu=True, max_steps=4, **changes)
        return kind(small(), args, train_dataset=data, detonation=DetonationConfig(global_batch_size=7))

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows(40))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(Gathering, rows(40)).train()
        trainer(DetonationTrainer, Stream()).train()
    bypassing = attempt(trainer(BypassingAccelerate, rows(40)).train)
    reseeded = trainer(DetonationTrainer, rows(40), accelerator_config={"use_seedable_sampler": True})
    torch.manual_seed(node())
    return " ".join(str(each.message) for each in caught), bypassing, attempt(reseeded.train)


def test_what_a_split_cannot_honour_is_said():
    said, bypassing, reseeded = zip(*run_open(misuse, sizes=[2, 1]), strict=True)
    assert all("reaches this node's processes alone" in own and "since the data is a stream" in own for own in said)
    assert_all_refuse(bypassing, "self.accelerator.backward(loss)")
    assert_all_refuse(reseeded, "different orders")


def resume_at_the_ends_of_epochs(folder):
    """Twelve rows end with a whole step, and eighteen with a step that has fewer batches than it accumulates."""
    results = []
    for count, accumulation, size in ((12, 1, 4), (18, 2, 8)):
        options = {"max_steps": 7, "gradient_accumulation_steps": accumulation, "save_strategy": "steps"}
        args = arguments(use_cpu=True, output_dir=str(folder / str(count)), save_steps=3, **options)
        for resume in (None, str(folder / f"{count}/checkpoint-3")):
            config = DetonationConfig(global_batch_size=size, **SGD)
            DetonationTrainer(model := small(), args, train_dataset=rows(count), detonation=config).train(resume)
            results.append(weights(model))
    return results


def test_a_run_that_was_saved_at_the_last_step_of_an_epoch_goes_on_with_the_next(tmp_path):
    (results,) = run(resume_at_the_ends_of_epochs, tmp_path)
    assert_trained(weights(small()), results[:2])
    assert_trained(weights(small()), results[2:])


class Comparing(DetonationTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return model(**inputs).logits.mean(1).var(0, correction=0).mean()


def batches_that_models_get():
    def sizes(model, data, kind=DetonationTrainer, **changes):
        seen, args = [], arguments(use_cpu=True, max_steps=10, per_device_train_batch_size=4, **changes)
        model.register_forward_pre_hook(lambda _, __, own: seen.append(next(iter(own.values()))), with_kwargs=True)
        kind(model, args, Collator(False, lambda: 0.01 * node()), data).train()
        return seen

    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    pictures = [{"pixel_values": torch.full((3, 8, 8), i / 40), "labels": i % 2} for i in range(40)]
    unlabelled = [{"input_ids": row["input_ids"]} for row in rows(40)]
    whole = sizes(transformers.ResNetForImageClassification(resnet), pictures)
    whole += sizes(small(), unlabelled, Comparing, dataloader_drop_last=True)
    with pytest.warns(UserWarning, match="as few as one"):
        sizes(small(), unlabelled, Comparing)
    dropping = language_model("gpt2", num_hidden_layers=1, resid_pdrop=0.1)
    grouped = sizes(dropping, rows(40), train_sampling_strategy="group_by_length")
    return {len(batch) for batch in whole}, [tuple(row) for batch in grouped for row in batch.tolist()]


def test_rows_that_depend_on_each_other_stay_in_whole_batches_and_grouped_ones_come_once_per_epoch():
    results = run_open(batches_that_models_get, sizes=[1, 1])
    assert [sizes for sizes, _ in results] == [{4}, {4}]
    everything = Counter(tuple(row["input_ids"].tolist()) for row in rows(40) * 2)
    assert Counter(row for _, seen in results for row in seen) == everything
