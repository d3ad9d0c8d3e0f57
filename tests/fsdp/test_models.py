"""Families with tied weights, convolutions, scalars, experts, adapters and 16-bit weights."""

import os

import peft
import pytest
import torch
import transformers
from families import build, trainer_for, with_lora
from processes import rank, run
from training import arguments, assert_identical, assert_trained, batch, language_model, rows, weights

from hf_detonation import DetonationTrainer

pytestmark = pytest.mark.usefixtures("reused_workers")


def evaluate_saved(family, folder):
    model, data = build(family)
    loaded = type(model).from_pretrained(folder)
    return weights(model), weights(loaded), trainer_for(transformers.Trainer, loaded, data, folder).evaluate()


def train_family(family, folder):
    model, data = build(family)
    trainer = trainer_for(DetonationTrainer, model, data, folder)
    before = trainer.evaluate()["eval_loss"]
    torch.manual_seed(rank())
    trainer.train()
    trainer.save_model()
    return weights(model), before, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "opt", "bert", "t5", "vit", "resnet", "clip"])
def test_a_family_trains_and_loads_without_us(tmp_path, family):
    everyone, before, after = zip(*run(train_family, family, tmp_path, nodes=2, per_node=2), strict=True)
    ((initial, loaded, alone),) = run(evaluate_saved, family, tmp_path)
    assert_trained(initial, [*everyone, loaded])  # equal names also mean that ties survived
    assert after[0] < before[0]
    assert after[0] == pytest.approx(alone["eval_loss"], rel=1e-5)


def train_lora(dtype, folder):
    model = with_lora(dtype)
    trainer = DetonationTrainer(model, arguments(output_dir=str(folder), max_steps=4), train_dataset=rows(48))
    trainer.evaluate(rows(8))
    trainer.train()
    trainer.save_model()
    assert {parameter.dtype for parameter in model.parameters() if not parameter.requires_grad} == {dtype}
    assert len(trainer.optimizer.state) == len(weights(model))
    return weights(model)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_of_rank_1_trains_with_empty_shards(tmp_path, dtype):
    everyone = run(train_lora, dtype, tmp_path, nodes=2, per_node=2)
    loaded = peft.PeftModel.from_pretrained(language_model().to(dtype), tmp_path, is_trainable=True)
    assert_trained(weights(with_lora(dtype)), [*everyone, weights(loaded)])


def train_from_bf16(kind):
    model = language_model()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().to(torch.float32 if kind == "fp32" else torch.bfloat16)
    model.model.embed_tokens.requires_grad_(kind != "partly frozen")
    before = weights(model)
    args = arguments(max_steps=1, learning_rate=2e-5, use_cpu=True, bf16=kind == "mixed precision")
    DetonationTrainer(model, args, train_dataset=rows(48)).train()
    return before, weights(model)


def test_weights_loaded_in_bf16_follow_the_fp32_run():
    assert_identical([run(train_from_bf16, kind, nodes=2)[0][1] for kind in ("fp32", "bf16")])


@pytest.mark.parametrize("kind", ["partly frozen", "mixed precision"])
def test_small_steps_are_not_rounded_away_when_computing_in_bf16(kind):
    before, everyone = zip(*run(train_from_bf16, kind, nodes=2, per_node=2), strict=True)
    assert_trained(before[0], everyone)
    assert (everyone[0]["lm_head.weight"] != before[0]["lm_head.weight"]).float().mean() > 0.99


def load_with_little_ram(folder):
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")  # the launcher's defaults
    args = arguments(use_cpu=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=0)
    inputs, had_meta = batch(2)["input_ids"], any(parameter.is_meta for parameter in model.parameters())
    with torch.no_grad():
        expected = model(inputs).logits if rank() == 0 else None
        DetonationTrainer(model, args).predict([{"input_ids": row} for row in inputs])
        return had_meta, expected, model(inputs).logits


def test_low_ram_loading_with_a_new_head_gives_every_rank_the_same_model(tmp_path):
    language_model().save_pretrained(tmp_path)
    had_meta, expected, logits = zip(*run(load_with_little_ram, tmp_path, nodes=2, per_node=2), strict=True)
    assert had_meta == (False, True, False, True)
    assert all(torch.equal(own, expected[0]) for own in logits)


def evaluate_with(kind, case):
    model, data = build("resnet" if case == "batch norm" else "vit" if case == "regression" else "llama")
    if case == "regression":  # labels that bf16 would round, and a loss of hundreds if it did
        model.config.problem_type = "regression"
        model.classifier.bias.data.fill_(4096)
        data = [row | {"labels": torch.full((3,), 4110.0)} for row in data]
    changes = {"label_smoothing_factor": 0.2} if case == "label smoothing" else {"bf16": True}
    trainer = kind(model, arguments(use_cpu=True, max_steps=2, **changes), train_dataset=data, eval_dataset=data)
    loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    return loss


@pytest.mark.parametrize("case", ["label smoothing", "batch norm", "regression"])
def test_sharding_does_not_change_the_loss(case):
    (ours, _), (stock,) = (
        run(evaluate_with, DetonationTrainer, case, per_node=2),
        run(evaluate_with, transformers.Trainer, case),
    )
    assert ours == pytest.approx(stock, rel=1e-5 if case == "label smoothing" else 0.02)
