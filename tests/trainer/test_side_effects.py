"""Evaluating, predicting and saving never change training, and a model with buffers resumes and reloads exactly."""

import multiprocessing
import random

import pytest
import torch
from processes import run
from resuming import OnEvents, disk
from safetensors.torch import load_file
from stateful import Stateful, samples, state_of
from torch.utils.data import default_collate
from training import arguments, assert_identical, assert_trained, language_model, rows, weights
from transformers import ByT5Tokenizer, DataCollatorForLanguageModeling

from hf_detonation import DetonationConfig, DetonationTrainer

pytestmark = pytest.mark.usefixtures("reused_workers")

SETTINGS = {"at once": {}, "delayed": {"delay": 2}, "amid a round": {"method": "diloco", "sync_every": 4}}


def train(folder, settings, busy=False, resume=None, always=True):
    """With `busy` it does all that is not training. `always` has every evaluation pass change the buffers."""
    model, held_out = Stateful(always, dropout=0.2, mask=False), samples(16, 1)
    options = {"max_steps": 9, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 3}
    options |= {"per_device_eval_batch_size": 4, "learning_rate": 3e-2, "output_dir": str(folder)}
    if busy:
        options |= {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "save_on_each_node": True}
        options |= {"save_strategy": "steps", "save_steps": 6}

    def predict_and_save(state, **unused):
        if state.global_step == 6:
            trainer.predict(held_out), trainer.save_model(folder / "saved")

    def draw(state, **unused):
        torch.rand(1), random.random()

    callbacks = [OnEvents(step_end=predict_and_save, evaluate=draw, save=draw)] * busy
    config, data = DetonationConfig(**settings), (samples(128), held_out)
    trainer = DetonationTrainer(model, arguments(**options), None, *data, callbacks=callbacks, detonation=config)
    if busy:
        trainer.predict(held_out)
    trainer.train(resume and str(folder / resume))
    history = trainer.state.log_history
    logged = {each["step"]: each["eval_loss"] for each in history if "eval_loss" in each}
    return weights(model), state_of(model), logged, [each["loss"] for each in history if "loss" in each]


def train_in_every_way(root, settings):
    folder = disk(root)
    ways = [{}, {"busy": True}, {"busy": True, "resume": "checkpoint-6"}]
    return [train(folder, settings, **each) for each in ways], train(folder / "plain", settings, True, always=False)


@pytest.mark.parametrize(("name", "per_node"), [("at once", 1), ("delayed", 2), ("amid a round", 1)])
def test_a_model_with_buffers_trains_alike_whatever_else_is_done(tmp_path, name, per_node):
    results = run(train_in_every_way, tmp_path, SETTINGS[name], nodes=2, per_node=per_node)
    runs = [each for ways, last in results for each in (*ways, last)]
    assert_trained(weights(Stateful()), [own for own, *_ in runs])
    assert_identical([state for _, state, *_ in runs])
    assert runs[0][1]["passes"] == 18 and runs[0][3][-1] < runs[0][3][0]
    for node in range(2):
        model = Stateful(mask=False).eval()
        saved = load_file(disk(tmp_path, node) / "plain/saved/model.safetensors")
        model.late, model.cache.table = saved["late"], saved["cache.table"]
        model.load_state_dict(saved)
        loss = model(**default_collate(samples(16, 1)))["loss"].item()
        assert all(logged[6] == pytest.approx(loss, rel=1e-6) for _, (_, _, logged, _) in results)  # sums in fp32


def train_with_masking(evaluates):
    multiprocessing.current_process().name = "MainProcess"  # or the collator takes this for a loader's worker
    tokenizer, model = ByT5Tokenizer(mask_token="<unk>"), language_model(vocab_size=384, num_hidden_layers=1)
    collator = DataCollatorForLanguageModeling(tokenizer, seed=3)
    data = [{"input_ids": row["input_ids"]} for row in rows(8)]
    args = arguments(max_steps=3, eval_strategy="steps" if evaluates else "no", eval_steps=1, eval_on_start=evaluates)
    DetonationTrainer(model, args, collator, data, data[:2]).train()
    return weights(model)


def train_with_masking_twice():
    return [train_with_masking(evaluates) for evaluates in (False, True)]


def test_evaluation_draws_nothing_from_the_generator_of_a_collator():
    (everyone,) = run(train_with_masking_twice)
    assert_trained(weights(language_model(vocab_size=384, num_hidden_layers=1)), everyone)
