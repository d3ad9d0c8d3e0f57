import os
from pathlib import Path

import accelerate
import pytest
import torch
from processes import assert_all_refuse, rank, run
from training import arguments, assert_identical, assert_trained, batch, language_model, rows, weights
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from hf_detonation import DetonationConfig, DetonationTrainer, FlexDeMo

pytestmark = pytest.mark.usefixtures("reused_workers")

METRICS = ("bytes_sent", "bytes_per_step", "saving_over_dense", "compress_seconds", "wait_seconds")


def new_trainer(args, model=None, **kwargs):
    kwargs = {"train_dataset": rows(200), "eval_dataset": rows(48, 2000)} | kwargs
    return DetonationTrainer(model or language_model(seed=rank()), args, **kwargs)


def train_and_save(folder, changes=None):
    changes = {"report_to": "tensorboard", "eval_on_start": True} | (changes or {})
    trainer = new_trainer(arguments(output_dir=str(folder), **changes))
    trainer.train()
    before = trainer.state.log_history[0]["eval_loss"]
    trainer.save_model()
    return weights(trainer.model), before, trainer.evaluate()["eval_loss"], trainer.state.log_history


@pytest.mark.quick
@pytest.mark.parametrize(("replicas", "shard_size"), [(1, 1), (2, 2), (3, 1), (1, 3), (3, 2)])
def test_it_trains_evaluates_logs_and_saves(tmp_path, replicas, shard_size):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = run(train_and_save, tmp_path, nodes=replicas, per_node=shard_size)
    everyone, before, after, history = zip(*results, strict=True)
    assert_trained(weights(language_model()), everyone)
    assert after[0] < before[0] - 0.5

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_identical([everyone[0], weights(loaded)])
    assert loaded(**batch(48, 2000)).loss.item() == pytest.approx(after[0], rel=1e-5)

    logs = [entry for entry in history[0] if "loss" in entry]
    assert [entry["bytes_sent"] for entry in logs] == [step * logs[0]["bytes_per_step"] for step in (4, 8, 12)]
    dense = 8 * sum(weight.numel() for weight in everyone[0].values()) * (replicas - 1) / replicas
    assert logs[0]["bytes_per_step"] * logs[0]["saving_over_dense"] == pytest.approx(dense, rel=1e-4)
    assert logs[0]["saving_over_dense"] > 20
    assert all(0 < logs[0][name] < logs[-1][name] for name in ("compress_seconds", "wait_seconds"))
    (events,) = {path.parent for path in tmp_path.rglob("events.out.*")}
    assert {f"train/{name}" for name in METRICS} <= set(EventAccumulator(str(events)).Reload().Tags()["scalars"])


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"bf16": True}, {"fp16": True}])
@pytest.mark.parametrize("side", [1, 2])
def test_it_trains_and_saves_on_cuda(tmp_path, changes, side):
    results = run(train_and_save, tmp_path, changes | {"report_to": "none"}, nodes=side, per_node=side, cuda=True)
    everyone, before, after, _ = zip(*results, strict=True)
    assert_trained(weights(language_model()), [*everyone, weights(AutoModelForCausalLM.from_pretrained(tmp_path))])
    assert after[0] < before[0] - 0.5


# As in the plugin's test, a large epsilon keeps AdamW from magnifying the order of summation.
ADAMW = {"max_steps": 5, "max_grad_norm": 0, "weight_decay": 0.1, "adam_beta2": 0.95, "adam_epsilon": 1e-4}


def ragged_rows():
    data = rows(120)
    for index, row in enumerate(data):
        row["labels"][: index % 23] = -100
    return data


def train_dense():
    args = arguments(gradient_accumulation_steps=2, warmup_steps=2, **ADAMW)
    trainer = new_trainer(args, train_dataset=ragged_rows(), detonation=DetonationConfig(method="dense"))
    trainer.train()
    return weights(trainer.model)


def train_stock():
    args = arguments(per_device_train_batch_size=24, warmup_steps=2, use_cpu=True, **ADAMW)
    trainer = Trainer(language_model(), args, train_dataset=ragged_rows())
    trainer.train()
    return weights(trainer.model)


@pytest.mark.quick
def test_dense_matches_a_stock_trainer_on_the_whole_batch():
    everyone = run(train_dense, nodes=3, per_node=2)
    assert_trained(weights(language_model()), everyone)
    torch.testing.assert_close(everyone[0], run(train_stock)[0], atol=2e-6, rtol=0)


def train_by(route):
    changes = {
        "use_cpu": {"use_cpu": True},
        "fsdp": {
            "fsdp": True,
            "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT", "activation_checkpointing": True},
        },
        "checkpointing": {"gradient_checkpointing": True},
        "evaluations and saves": {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 3},
    }
    args, model, kwargs = arguments(max_steps=5, data_seed=0, **changes.get(route, {})), language_model(), {}
    if route == "optimizers":
        kwargs = {"optimizers": (FlexDeMo(model, lr=args.learning_rate), None)}
    if route == "model_init":
        model, kwargs = None, {"model_init": lambda: language_model()}
    trainer = DetonationTrainer(model, args, train_dataset=rows(200), eval_dataset=rows(9, 2000), **kwargs)
    if route == "optimizers":
        trainer.evaluate()
        model.generate(batch(1)["input_ids"], max_new_tokens=2, min_new_tokens=2, use_cache=True)
    trainer.train()
    return weights(trainer.model)


@pytest.fixture(scope="module")
def plainly_trained():
    return run(train_by, None, nodes=2, per_node=2)[0]


@pytest.mark.parametrize(
    "route", ["use_cpu", "fsdp", "checkpointing", "evaluations and saves", "optimizers", "model_init"]
)
def test_every_route_gives_the_same_weights(plainly_trained, route):
    assert_trained(weights(language_model()), [plainly_trained, *run(train_by, route, nodes=2, per_node=2)])


def train_twice_and_then_anew():
    args = arguments(max_steps=2)
    first = new_trainer(args, detonation=DetonationConfig(shard_size=1))
    first.train()
    first.train()
    second = new_trainer(args)
    second.train()
    return (
        first.optimizer.optimizer._engine.meter._steps,
        second.model.lm_head.weight.device_mesh.size(),
        weights(second.model),
    )


def test_trainers_can_follow_each_other_in_one_process():
    steps, shard_size, everyone = zip(*run(train_twice_and_then_anew, per_node=2), strict=True)
    assert steps == (4, 4) and shard_size == (2, 2)
    assert_trained(weights(language_model()), everyone)


class Spoil(TrainerCallback):
    """Makes the model worse after step 4, and remembers the weights at each save."""

    def __init__(self):
        self.saved = {}

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        for parameter in model.parameters() if state.global_step >= 4 else ():
            parameter.grad.neg_().mul_(100)

    def on_save(self, args, state, control, model, **kwargs):
        self.saved[state.global_step] = weights(model)


def train_on_own_disk(folder, save_on_each_node):
    schedule = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_steps": 8}
    output = Path(folder, f"node{rank() // 2}")
    args = arguments(
        output_dir=str(output),
        save_only_model=True,
        load_best_model_at_end=True,
        save_on_each_node=save_on_each_node,
        **schedule,
    )
    spoil = Spoil()
    trainer = new_trainer(args, callbacks=[spoil])
    trainer.train()
    trainer.save_model()
    assert trainer.state.best_global_step == 4
    return [spoil.saved[4], weights(trainer.model)]


@pytest.mark.parametrize("save_on_each_node", [False, True])
def test_with_only_models_saved_the_best_is_restored_without_a_shared_disk(tmp_path, save_on_each_node):
    everyone = [
        each for pair in run(train_on_own_disk, tmp_path, save_on_each_node, nodes=2, per_node=2) for each in pair
    ]
    folders = [path.parent for path in tmp_path.rglob("model.safetensors") if path.parent.name[-1] not in "268"]
    assert len(folders) == (4 if save_on_each_node else 2)
    assert_identical(everyone + [weights(AutoModelForCausalLM.from_pretrained(folder)) for folder in folders])
    assert not list(tmp_path.rglob("optimizer*"))


def train_through_nan():
    trainer = new_trainer(arguments())
    calls = iter(range(100))
    trainer.model.lm_head.register_forward_hook(
        lambda module, inputs, logits: logits * float("nan") if next(calls) == 2 and rank() == 3 else None
    )
    return trainer.train().metrics["dropped_gradients"], weights(trainer.model)


def test_a_nan_loss_on_one_rank_is_counted_by_all_and_poisons_nothing():
    dropped, everyone = zip(*run(train_through_nan, nodes=2, per_node=2), strict=True)
    assert dropped == (1, 1, 1, 1)
    assert_trained(weights(language_model()), everyone)


def start_with(mistake):
    changes = {
        "resume argument": {"resume_from_checkpoint": "nowhere"},
        "seeds differ": {"seed": rank()},
        "batch search": {"auto_find_batch_size": True, "use_cpu": True},
        "steps differ": {"max_steps": 3 + rank()},
    }
    model, kwargs = language_model(hidden_act="gelu" if mistake == "configs differ" and rank() else "silu"), {}
    if mistake == "versions differ" and rank():
        accelerate.__version__ = "9.0"
    if mistake == "a row more":
        kwargs = {"train_dataset": rows(39 + rank())}
    if mistake == "adamw":
        kwargs = {"optimizers": (torch.optim.AdamW(model.parameters()), None)}
    if mistake == "settings twice":
        kwargs = {"optimizers": (FlexDeMo(model, lr=1e-3), None), "detonation": DetonationConfig(topk=8)}
    if mistake == "data differs":
        kwargs = {"train_dataset": rows(40 + 8 * rank())}
    if mistake == "no divisor":
        kwargs = {"detonation": DetonationConfig(shard_size=3)}
    trainer = new_trainer(arguments(**changes.get(mistake, {})), model, **kwargs)
    trainer.train(resume_from_checkpoint=bool(rank()) if mistake == "resume differs" else None)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        ("resume argument", "ValueError", ["No node has a finished checkpoint at nowhere"]),
        ("resume differs", "ValueError", ["differ in resume_from_checkpoint: rank 0 has False, rank 1 has True"]),
        ("seeds differ", "ValueError", ["differ in seed: rank 0 has 0, rank 1 has 1"]),
        ("a row more", "ValueError", ["differ in training rows: rank 0 has 39, rank 1 has 40"]),
        ("configs differ", "ValueError", ["differ in the model's config.hidden_act: rank 0 has silu, rank 1 has gelu"]),
        ("versions differ", "ValueError", ["differ in the version of accelerate", "rank 1 has 9.0"]),
        ("batch search", "ValueError", ["auto_find_batch_size", "set the batch size"]),
        ("adamw", "ValueError", ["AdamW", "independent models"]),
        ("settings twice", "ValueError", ["keep one of them"]),
        ("steps differ", "ValueError", ["differ in max_steps: rank 0 has 3, rank 1 has 4"]),
        ("data differs", "ValueError", ["differ in batches per epoch: rank 0 has 10, rank 1 has 12"]),
        ("no divisor", "ValueError", ["shard_size=3 does not divide the 2 processes"]),
    ],
)
def test_every_rank_refuses_with_the_fix(mistake, kind, words):
    assert_all_refuse(run(start_with, mistake, nodes=2, may_fail=True), *words, kind=kind)


def stock_after_ours():
    new_trainer(arguments(max_steps=1)).train()
    assert os.environ["ACCELERATE_USE_FSDP"] == "true"
    return train_stock()


def test_a_stock_trainer_still_works_afterwards():
    assert_identical(run(stock_after_ours) + run(train_stock))
