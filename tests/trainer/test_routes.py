"""Every way in gives the same run: our Trainers, a stock one, a subclass, and a plain loop."""

import os
from functools import partial

import pytest
import torch
import transformers
from accelerate import Accelerator
from processes import assert_all_refuse, attempt, free_port, launch, rank, run, succeed
from resuming import disk, mask_at_random, model_with_dropout
from torch.utils.data import DataLoader
from training import arguments, assert_trained, batch, language_model, rows, weights
from transformers import AutoModelForCausalLM, Trainer

import hf_detonation
from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer, DetonationTrainerMixin, FlexDeMo

STEPS, ACCUMULATION, LR, CLIP = 4, 2, 3e-3, 0.5
RUN = {"max_steps": STEPS, "gradient_accumulation_steps": ACCUMULATION, "max_grad_norm": CLIP, "warmup_steps": 1}
# Rows in order, and each batch's own mean loss, as the plain loop has them.
RUN |= {"train_sampling_strategy": "sequential", "logging_steps": 2}
LAUNCHED_FOR_FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}


class Counting(Trainer):
    """A user's own subclass, which overrides what we do too."""

    calls = 0

    def create_optimizer(self, *args, **kwargs):
        self.calls += 1
        return super().create_optimizer(*args, **kwargs)

    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(self.train_dataset, batch_size=2))


class Mixed(DetonationTrainerMixin, Counting):
    pass


def build_trainer(route, model):
    callback = hf_detonation.DetonationCallback
    kind, extra = {
        "ours": lambda: (DetonationTrainer, {}),
        "ours with an optimizer": lambda: (DetonationTrainer, {"optimizers": (FlexDeMo(model, lr=LR), None)}),
        "mixin": lambda: (Mixed, {"detonation": DetonationConfig(topk=120)}),
        "stock": lambda: (Trainer, {"optimizers": (FlexDeMo(model, lr=LR), None)}),
        "stock with parameters": lambda: (Trainer, {"optimizers": (FlexDeMo(model.parameters(), lr=LR), None)}),
        "stock with a class": lambda: (Trainer, {"optimizer_cls_and_kwargs": (FlexDeMo, {"lr": LR})}),
        "stock with a callback": lambda: (Trainer, {"callbacks": [callback(DetonationConfig(topk=120))]}),
        "subclass": lambda: (Counting, {"optimizers": (FlexDeMo(model, lr=LR), None), "callbacks": [callback]}),
    }[route]()
    args = arguments(learning_rate=LR, use_cpu=route == "stock", **RUN)
    return kind(model, args, train_dataset=rows(200), **extra)


def train_in_a_loop(order, model):
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(), gradient_accumulation_steps=ACCUMULATION)
    optimizer = None if order == "optimizer built last" else FlexDeMo(model.parameters(), lr=LR)
    if order == "together":
        optimizer, model = accelerator.prepare(optimizer, model)
    elif order == "optimizer first":
        optimizer, model = accelerator.prepare(optimizer), accelerator.prepare(model)
    else:
        model = accelerator.prepare(model)
        optimizer = accelerator.prepare(optimizer or FlexDeMo(model, lr=LR))
    size = accelerator.num_processes  # Accelerate steps a scheduler once for each process
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, size, STEPS * size)
    loader, scheduler = accelerator.prepare(DataLoader(rows(STEPS * ACCUMULATION * 2 * size), batch_size=2), scheduler)
    for inputs in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**inputs).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    accelerator.save_state("state")
    accelerator.load_state("state")
    return optimizer.metrics()


TRAINERS = ["ours", "ours with an optimizer", "mixin", "stock", "stock with parameters", "stock with a class"]
TRAINERS += ["stock with a callback", "subclass"]
LOOPS = ["together", "optimizer first", "model first", "optimizer built last"]


def train_by_every_route():
    results = {}
    for route in LOOPS + TRAINERS:
        model = language_model(seed=rank())
        if route in LOOPS:
            metrics = train_in_a_loop(route, model)
        else:
            os.environ.update(LAUNCHED_FOR_FSDP | {"ACCELERATE_USE_FSDP": str(route != "stock")})
            trainer = build_trainer(route, model)
            trainer.train()
            metrics = trainer.state.log_history[1]
            assert getattr(trainer, "calls", 1) == 1
        results[route] = weights(model), metrics["bytes_sent"], model.lm_head.weight.device_mesh.mesh.tolist()
    return results


@pytest.fixture(scope="module")
def by_route():
    return run(train_by_every_route, nodes=2, per_node=2)


@pytest.mark.parametrize("route", TRAINERS + LOOPS)
def test_every_route_gives_the_same_weights_for_the_same_bytes(by_route, route):
    everyone, sent, replicas = zip(*(own[route] for own in by_route), strict=True)
    expected, expected_bytes, _ = by_route[0]["ours"]
    assert_trained(weights(language_model()), [expected, *everyone])
    assert set(sent) == {expected_bytes} and expected_bytes > 0
    assert replicas == ([0, 1], [0, 1], [2, 3], [2, 3])  # so FSDP's own collectives stay inside a node


def train_stock(root, with_callback, resume):
    model = model_with_dropout(rank() + 10 * resume)
    schedule = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}
    trainer = Trainer(
        model,
        arguments(output_dir=str(disk(root)), save_on_each_node=True, **schedule),
        train_dataset=rows(53),
        data_collator=mask_at_random,
        optimizers=(FlexDeMo(model, lr=LR, delay=1), None),
        callbacks=[hf_detonation.DetonationCallback()] * with_callback,
    )
    metrics = trainer.train(str(disk(root) / "checkpoint-3") if resume else None).metrics
    trainer.save_model()
    return weights(model), metrics["bytes_sent"]


def test_a_stock_trainer_resumes_exactly_from_a_disk_per_node(tmp_path):
    whole, sent = zip(*run(train_stock, tmp_path, True, False, nodes=2, per_node=2), strict=True)
    resumed, sent_in_all = zip(*run(train_stock, tmp_path, False, True, nodes=2, per_node=2), strict=True)
    saved = weights(AutoModelForCausalLM.from_pretrained(disk(tmp_path, 1)))
    assert_trained(weights(model_with_dropout()), [*whole, *resumed, saved])
    assert sent == sent_in_all


SCRIPT = """
import sys, torch
from transformers import Trainer
from hf_detonation import FlexDeMo
from training import arguments, language_model, rows, weights

model, args = language_model(), arguments(output_dir=sys.argv[1], max_steps=2)
trainer = Trainer(model=model, args=args, train_dataset=rows(48), optimizers=(FlexDeMo(model, lr=3e-3), None))
torch.save((trainer.train().metrics, weights(model)), f"{sys.argv[1]}/{torch.distributed.get_rank()}.pt")
"""


def test_a_stock_trainer_needs_no_import_but_the_optimizer(tmp_path):
    """In fresh interpreters: the other tests' workers have imported all of the package."""
    (tmp_path / "script.py").write_text(SCRIPT)
    flags = ["--num_processes", 2, "--parallelism_config_dp_shard_size", 1, "--main_process_port", free_port()]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    succeed([*launch("emulated_nodes.yaml", *flags), tmp_path / "script.py", tmp_path], env=environment)
    metrics, everyone = zip(*(torch.load(tmp_path / f"{number}.pt") for number in range(2)), strict=True)
    assert_trained(weights(language_model()), everyone)
    assert metrics[0]["bytes_sent"] > 0 and metrics[0]["saving_over_dense"] > 20


def save_from_a_loop(folder):
    saved = {}
    for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin(state_dict_type=kind)), language_model("gpt2")
        model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=LR))
        accelerator.backward(model(**batch(2, 2 * rank())).loss)
        optimizer.step()
        accelerator.save_model(model, folder / kind)
        if accelerator.is_main_process:
            model.config.save_pretrained(folder / kind)
        saved[kind] = weights(model)
    return saved


def test_accelerate_saves_a_whole_model_under_either_state_dict_type(tmp_path):
    everyone = run(save_from_a_loop, tmp_path, nodes=2, per_node=2)
    for kind in everyone[0]:
        loaded = weights(AutoModelForCausalLM.from_pretrained(tmp_path / kind))
        assert_trained(weights(language_model("gpt2")), [loaded, *(own[kind] for own in everyone)])


class Relabelling(DetonationTrainer):
    def get_batch_samples(self, batches, *args):
        return super().get_batch_samples((each | {"labels": each["input_ids"] // 2} for each in batches), *args)


def relabel_and_resume(folder):
    results = []
    for resume in (None, f"{folder}/checkpoint-2"):
        args = arguments(output_dir=str(folder), max_steps=4, save_strategy="steps", save_steps=2)
        trainer = Relabelling(language_model(), args, train_dataset=rows(40))
        trainer.train(resume)
        results.append(weights(trainer.model))
    return results


def test_a_subclass_that_wraps_the_batches_still_gets_them_after_a_resume(tmp_path):
    assert_trained(
        weights(language_model()), [own for both in run(relabel_and_resume, tmp_path, nodes=2) for own in both]
    )


def train_with_adamw(folder):
    args = arguments(output_dir=str(folder), max_steps=1, save_strategy="steps", save_steps=1, use_cpu=True)
    trainer = Trainer(language_model(), args, train_dataset=rows(8))
    trainer.train()
    return type(trainer) is Trainer, type(trainer.model.lm_head.weight) is torch.nn.Parameter


def resume_stock(folder):
    model = language_model()
    args = arguments(output_dir=str(folder))
    Trainer(model, args, train_dataset=rows(8), optimizers=(FlexDeMo(model, lr=LR), None)).train(True)


def test_other_trainers_are_left_alone_and_their_checkpoints_are_refused(tmp_path):
    assert run(train_with_adamw, tmp_path, nodes=2) == [(True, True)] * 2
    assert_all_refuse(run(resume_stock, tmp_path, nodes=2, may_fail=True), "no replica's momentum", "from_pretrained")


class WithOwnAdamW(Trainer):
    def create_optimizer(self):
        self.optimizer = torch.optim.AdamW(self.model.parameters())


def go_wrong(mistake):
    callback, config = hf_detonation.DetonationCallback, DetonationConfig(topk=8)
    build = partial(DetonationTrainer if "twice" in mistake else Trainer, language_model(), train_dataset=rows(8))
    if mistake == "late callback":
        trainer = build(arguments(use_cpu=True))
        trainer.add_callback(callback())
    elif mistake == "late settings":
        trainer = build(arguments(), callbacks=[callback()])
        trainer.add_callback(callback(config))
    elif mistake == "settings twice":
        trainer = build(arguments(), callbacks=[callback(config)], detonation=DetonationConfig())
    elif mistake == "own optimizer":
        trainer = WithOwnAdamW(language_model(), arguments(), train_dataset=rows(8), callbacks=[callback()])
    elif mistake == "second model":
        trainer = build(arguments(), callbacks=[callback()])
        trainer.ref_model = torch.distributed.fsdp.fully_shard(language_model())
    trainer.train()


MISTAKES = {
    "late callback": ["optimizer is AdamW, not FlexDeMo", "to its constructor"],
    "late settings": ["too late", "Pass it to the constructor"],
    "settings twice": ["given twice", "keep one"],
    "own optimizer": ["AdamW exchanges nothing between nodes"],
    "second model": ["ref_model is sharded over other ranks", "trainer.accelerator.prepare"],
}


def make_every_mistake():
    return {mistake: attempt(go_wrong, mistake) for mistake in MISTAKES}


def test_a_route_that_would_go_wrong_is_refused():
    everyone = run(make_every_mistake, nodes=2)
    for mistake, words in MISTAKES.items():
        assert_all_refuse([own[mistake] for own in everyone], *words)


def test_the_mixin_must_come_first_and_beside_a_trainer():
    with pytest.raises(TypeError, match="Name the mixin first"):
        type("Late", (Counting, DetonationTrainerMixin), {})
    with pytest.raises(TypeError, match="needs a subclass of Trainer"):
        type("Alone", (DetonationTrainerMixin,), {})()
