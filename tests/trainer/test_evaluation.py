"""Evaluating and generating give what one process gives, however the rows divide."""

import datasets
import numpy as np
import pytest
import torch
import transformers
from processes import run
from training import arguments, assert_trained, language_model, rows, weights

from hf_detonation import DetonationSeq2SeqTrainer, DetonationTrainer

pytestmark = pytest.mark.usefixtures("reused_workers")

END = 1


def translator():
    torch.manual_seed(0)
    sizes = {"d_model": 36, "d_kv": 9, "d_ff": 53, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=259, decoder_start_token_id=0, eos_token_id=END, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def pairs():
    """The answer to the third and the fourth row is empty, so the second of four ranks finishes at once.

    A question has two kinds of token: over equal ones, the encoder's attention would get no gradient.
    """
    lengths = [5, 3, 0, 0, 6, 2, 4]
    return [
        {"input_ids": [10 + i] * (i + 1) + [END], "labels": [*range(30 + 9 * i, 30 + 9 * i + n), END]}
        for i, n in enumerate(lengths)
    ]


def seq2seq(kind, model, **changes):
    defaults = {"per_device_eval_batch_size": 2, "generation_max_length": 9, "predict_with_generate": True}
    args = transformers.Seq2SeqTrainingArguments(
        "out", use_cpu=True, report_to="none", disable_tqdm=True, save_strategy="no", **defaults | changes
    )
    tokenizer = transformers.ByT5Tokenizer()
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    count = lambda found: {"rows": len(found.predictions)}  # noqa: E731
    return kind(model, args, collator, pairs() * 40, pairs(), processing_class=tokenizer, compute_metrics=count)


def train_translator(folder):
    trainer = seq2seq(transformers.Seq2SeqTrainer, translator(), max_steps=120, learning_rate=1e-2)
    trainer.train()
    trainer.save_model(folder)


def generate(kind, folder):
    trainer = seq2seq(kind, transformers.T5ForConditionalGeneration.from_pretrained(folder), max_steps=2)
    outputs = [trainer.predict(pairs(), num_beams=beams) for beams in (1, 3)] + [trainer.predict(pairs()[:1])]
    answers = [[[token for token in row if token > END] for row in each.predictions.tolist()] for each in outputs]
    # The stock class counts the rows that pad its last batch, even on one process; its parent does not.
    evaluate = transformers.Trainer.evaluate if kind is transformers.Seq2SeqTrainer else kind.evaluate
    metrics, before = evaluate(trainer), weights(trainer.model)
    trainer.train()
    return answers, (metrics["eval_rows"], metrics["eval_loss"]), before, weights(trainer.model)


def test_seven_rows_on_four_ranks_generate_as_on_one(tmp_path):
    run(train_translator, tmp_path)
    ((expected, metrics, _, _),) = run(generate, transformers.Seq2SeqTrainer, tmp_path)
    assert expected[0] == [row["labels"][:-1] for row in pairs()]
    results = run(generate, DetonationSeq2SeqTrainer, tmp_path, nodes=2, per_node=2)
    for answers, own_metrics, _, _ in results:
        assert answers == expected and own_metrics == pytest.approx(metrics, rel=1e-5)
    assert_trained(results[0][2], [own[3] for own in results])


def ragged(count):
    return [{name: ids[: 5 + 7 * i % 23].tolist() for name, ids in row.items()} for i, row in enumerate(rows(count))]


def read(files):
    for start, stop in files:
        yield from ragged(stop)[start:]


def evaluate(kind):
    collator = transformers.DataCollatorForSeq2Seq(transformers.ByT5Tokenizer())
    trainer = kind(language_model(), arguments(use_cpu=True, per_device_eval_batch_size=3), collator)
    files = [(0, 1), (1, 9), (9, 11), (11, 16)]
    stream = datasets.IterableDataset.from_generator(read, gen_kwargs={"files": files})
    outputs = [trainer.predict(data) for data in (ragged(2), ragged(12), ragged(17), stream)]
    return [(each.metrics["test_loss"], each.label_ids) for each in outputs]


def predict_with_experts(kind):
    """The routers' outputs have a row per token, not per example."""
    args = arguments(use_cpu=True, per_device_eval_batch_size=3)
    trainer = kind(language_model("mixtral", output_router_logits=True), args)
    return trainer.predict(rows(5), ignore_keys=["past_key_values", "aux_loss"]).predictions[0]


def test_outputs_of_other_shapes_survive_a_short_last_batch():
    (expected,) = run(predict_with_experts, transformers.Trainer)
    for own in run(predict_with_experts, DetonationTrainer, per_node=2):
        np.testing.assert_allclose(own, expected, atol=1e-6)


def test_each_row_counts_once_in_the_loss_also_of_a_stream():
    (expected,) = run(evaluate, transformers.Trainer)
    for own in run(evaluate, DetonationTrainer, nodes=2, per_node=2):
        for (loss, labels), (expected_loss, expected_labels) in zip(own, expected, strict=True):
            assert loss == pytest.approx(expected_loss, rel=1e-6)
            np.testing.assert_array_equal(labels, expected_labels)
