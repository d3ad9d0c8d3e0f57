"""A resumed run says what it does differently, and nothing of what is harmless."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from processes import Failure, attempt, rank, run
from resuming import model_with_dropout
from training import arguments, assert_trained, batch, rows, weights

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer, FlexDeMo
from hf_detonation.checkpoint import snapshot
from hf_detonation.config import settings


@dataclass
class OwnArguments(transformers.TrainingArguments):
    beta: float = 0.1
    corpus: str = "/data/a"
    api_key: str = "opensesame"


def said_by(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = attempt(function, *args, **kwargs)
    if isinstance(result, Failure):
        return f"{result.kind}: {result.message}"
    return "\n".join(str(each.message) for each in caught if each.category is UserWarning)


def train(resume=None, model=None, lora=None, config=None, **changes):
    model = model_with_dropout(hidden_size=4, **model or {})
    lora = {"r": 1, "target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True} | (lora or {})
    given = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1, "report_to": "none", "disable_tqdm": True}
    given |= {"output_dir": "out", "lr_scheduler_type": "cosine", "dataloader_pin_memory": False}
    config = DetonationConfig(**{"method": "dense"} | (config or {}))
    model = peft.get_peft_model(model, peft.LoraConfig(**lora))
    DetonationTrainer(model, OwnArguments(**given | changes), train_dataset=rows(8), detonation=config).train(resume)


HARMLESS = {"output_dir": "elsewhere", "logging_steps": 3, "run_name": "b", "save_total_limit": 9, "corpus": "/mnt/a"}
HARMLESS |= {"api_key": "other", "ddp_timeout": 99, "model": {"use_cache": False, "name_or_path": "moved"}}
CHANGES = {
    "betas was [0.9, 0.999] and is [0.8, 0.9], but the saved value holds": {"config": {"betas": (0.8, 0.9)}},
    "lr_scheduler_kwargs was None and is {'num_cycles': 2}": {"lr_scheduler_kwargs": {"num_cycles": 2}},
    "train_sampling_strategy was random and is sequential": {"train_sampling_strategy": "sequential"},
    "label_smoothing_factor was 0.0 and is 0.1": {"label_smoothing_factor": 0.1},
    "beta was 0.1 and is 0.5": {"beta": 0.5},
    "own_scale was absent and is 2": {"model": {"own_scale": 2}},
    "activation_function was gelu_new and is relu. Build it": {"model": {"activation_function": "relu"}},
    "lora_alpha was 8 and is 16. Build it": {"lora": {"lora_alpha": 16}},
}


def loop(folder, resume, lr=0.1, steps=8, accumulation=1, **given):
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(), gradient_accumulation_steps=accumulation)
    model = model_with_dropout(hidden_size=4)
    optimizer = FlexDeMo(model, lr=lr, **given)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, steps)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if resume:
        accelerator.load_state(folder)
    for step in range(2):
        accelerator.backward(model(**batch(2, 4 * step + 2 * rank())).loss)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    optimizer.finish()
    accelerator.save_state(folder)
    return weights(model)


def save_as_the_first_release(given):
    take, rule = snapshot.take, settings._leaves_presets_bits

    def without_new_values(run):
        tensors, values = take(run)
        return tensors, [{key: own[key] for key in ("state", "param_groups", "progress", "meter")} for own in values]

    snapshot.take, settings._leaves_presets_bits = without_new_values, lambda *_: False
    loop("old", False, **given)
    snapshot.take, settings._leaves_presets_bits = take, rule


def resume_with_each_change():
    train(), loop("loop", False)
    said = {name: said_by(train, "out", **changes) for name, changes in (CHANGES | {"harmless": HARMLESS}).items()}
    said["loop"] = [said_by(loop, "loop", True, lr=0.2, steps=9, accumulation=2) for _ in range(2)]
    save_as_the_first_release(given := {"method": "sparseloco", "replicator": "full"})
    said["old"] = [said_by(loop, "old", True, **given), said_by(loop, "old", True, betas=(0.5, 0.6), **given)]
    return said | {"files": b"".join(path.read_bytes() for path in Path("out").rglob("*.json"))}


@pytest.fixture(scope="module")
def said():
    return run(resume_with_each_change)[0]


@pytest.mark.parametrize("words", CHANGES)
def test_a_change_gets_its_warning_and_another_model_its_error(said, words):
    assert words in said[words] and said[words].count(" was ") - said[words].count("it was built") == 1
    assert said[words].startswith("ValueError") == ("Build it" in words)


def test_paths_logging_and_secrets_are_neither_compared_nor_saved(said):
    assert said["harmless"] == "" and b"opensesame" not in said["files"]


def test_a_plain_loop_hears_of_changes_and_again_while_the_saved_rate_holds(said):
    first, second = said["loop"]
    assert "num_training_steps of scheduler 0 was 8 and is 9" in first and "accumulation_steps was 1 and is 2" in first
    assert "lr was 0.1 and is 0.2, but the saved value holds" in first and "lr was 0.1" in second


def test_a_run_that_began_with_its_presets_bits_keeps_them(said):
    assert all("so it keeps them" in each for each in said["old"]) and "betas was" in said["old"][1]


# Powers of two and their sums, which every type holds exactly.
NUMBERS = {"lr": 0.125, "weight_decay": 0.25, "eps": 2.0**-20, "topk": 8, "momentum_decay": 0.75, "timeout_seconds": 64}


def train_with_numbers_of_each_kind():
    results = []
    for number, kind in enumerate([lambda value: value, torch.tensor, lambda value: np.array(value, "f4")[()]]):
        given = {name: kind(value) for name, value in (NUMBERS | {"betas": (0.5, 0.75)}).items()}
        given |= {"topk": kind(8) if number < 2 else np.int64(8), "method": "demo", "update": "adamw"}
        loop(f"loop {number}", False, steps=16, **given)
        own = [loop(f"loop {number}", True, steps=16, **given)]
        rates = {"learning_rate": given.pop("lr"), "weight_decay": given.pop("weight_decay")}
        for resume in (None, f"trainer {number}/checkpoint-1"):
            args = arguments(output_dir=f"trainer {number}", max_steps=2, save_strategy="steps", save_steps=1, **rates)
            args.logging_steps, model = 1, model_with_dropout(hidden_size=4)
            trainer = DetonationTrainer(model, args, train_dataset=rows(8), detonation=DetonationConfig(**given))
            assert said_by(trainer.train, resume) == ""
        results.append([*own, weights(model)])
    return results


def test_tensors_and_numpys_numbers_train_save_and_resume_as_plain_ones():
    first, second = run(train_with_numbers_of_each_kind, nodes=2)
    for everyone in zip(*first, *second, strict=True):
        assert_trained(weights(model_with_dropout(hidden_size=4)), everyone)
