"""An evaluation's logits cross the link once, to rank 0, and are counted."""

import warnings

import numpy as np
import pytest
from processes import assert_all_refuse, attempt, rank, run
from training import arguments, batch, language_model, rows

from hf_detonation import DetonationTrainer

ROWS, PADDED, LOGIT_BYTES = 7, 8, 32 * 131 * 4


def evaluate(shrink=None, fail=False, **changes):
    calls = []

    def compute_metrics(outputs, compute_result=True):
        calls.append(np.asarray(outputs.label_ids).tolist())
        return {"total": float(outputs.predictions.sum()) / (not fail), "table": np.eye(2)}

    trainer = DetonationTrainer(
        language_model(),
        arguments(max_steps=1, learning_rate=0.0, per_device_eval_batch_size=1, **changes),
        train_dataset=rows(8),
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=shrink,
    )
    trainer.train()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        metrics = trainer.evaluate(rows(ROWS))
    return metrics, calls, " ".join(str(each.message) for each in caught)


def evaluate_in_each_way():
    shrunk, by_batch = evaluate(lambda logits, labels: logits[:, :1, 0]), evaluate(batch_eval_metrics=True)
    return evaluate(), shrunk, by_batch, attempt(evaluate, fail=True, batch_eval_metrics=True)


def test_rank_0_alone_gets_the_logits_and_all_get_its_metrics():
    whole, shrunk, by_batch, failed = zip(*run(evaluate_in_each_way, nodes=2, per_node=2), strict=True)
    labels = [row["labels"].tolist() for row in rows(ROWS)]
    assert [calls for _, calls, _ in whole] == [[labels], [], [], []]
    assert [calls for _, calls, _ in by_batch] == [[labels[:4], labels[4:]], [], [], []]
    alone = language_model()(**batch(ROWS))
    for metrics, _, said in whole:
        assert [metrics["eval_total"], metrics["eval_loss"]] == pytest.approx(
            [alone.logits.sum().item(), alone.loss.item()], 1e-4
        )
        assert np.array_equal(metrics["eval_table"], np.eye(2))
        assert metrics["eval_bytes_sent"] == PADDED // 2 * (LOGIT_BYTES + 32 * 8 + 4)  # with labels and losses
        assert "more than the" in said and "preprocess_logits_for_metrics" in said
    assert all(metrics["eval_bytes_sent"] < 2000 and "more than the" not in said for metrics, _, said in shrunk)
    assert_all_refuse(failed[:1], "division by zero", kind="ZeroDivisionError")
    assert_all_refuse(failed[1:], "On rank 0", "division by zero")


def predict_as_objects():
    def with_objects(logits, labels):
        return logits[:, :, 0], [{"first": row[: 1 + int(row[0]) % 3]} for row in labels]

    args = arguments(per_device_eval_batch_size=2, eval_use_gather_object=True)
    trainer = DetonationTrainer(language_model(), args)
    plain = [trainer.predict(rows(ROWS)) for _ in range(2)]
    trainer.preprocess_logits_for_metrics = lambda logits, labels: labels[:, : 1 + rank()]
    ragged = trainer.predict(rows(ROWS)).predictions
    trainer.preprocess_logits_for_metrics, args.eval_do_concat_batches = with_objects, False
    return plain, ragged, trainer.predict(rows(ROWS)).predictions


def test_outputs_that_are_gathered_as_objects_are_those_of_one_process():
    inputs = batch(ROWS)
    alone = language_model()(**inputs)
    cut = np.where(np.arange(3) <= (np.arange(ROWS) // 2 % 3)[:, None], inputs["labels"][:, :3], -100)
    for plain, ragged, batches in run(predict_as_objects, nodes=3):
        np.testing.assert_array_equal(ragged, cut)
        for each in plain:
            np.testing.assert_array_equal(each.label_ids, inputs["labels"])
            np.testing.assert_allclose(each.predictions, alone.logits.detach(), atol=1e-5)
            assert each.metrics["test_loss"] == pytest.approx(alone.loss.item(), 1e-5)
        logits, objects = zip(*batches, strict=True)
        np.testing.assert_allclose(np.concatenate(logits), alone.logits[:, :, 0].detach(), atol=1e-5)
        found = [row["first"].tolist() for own in objects for row in own]
        assert found == [row[: 1 + int(row[0]) % 3].tolist() for row in inputs["labels"]]
