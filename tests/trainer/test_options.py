"""Options of Trainer and Accelerate: each is honoured, or refused."""

import os
import warnings
from datetime import timedelta

import pytest
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import AutocastKwargs, DDPCommunicationHookType
from processes import Failure, assert_all_refuse, attempt, rank, run
from resuming import OnEvents
from training import arguments, assert_identical, assert_trained, batch, language_model, rows, weights, whole
from transformers import AutoModelForCausalLM

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer, FlexDeMo

LAUNCHED = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
# A name, Trainer's arguments, and what a launch config would set.
SAME_GRADIENTS = {
    "plain": ({}, {}),
    "Trainer's checkpointing": ({"gradient_checkpointing": True}, {}),
    "reentrant checkpointing": (
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {},
    ),
    "launched checkpointing": ({}, {"FSDP_ACTIVATION_CHECKPOINTING": "true"}),
    "both": ({"gradient_checkpointing": True}, {"FSDP_ACTIVATION_CHECKPOINTING": "true"}),
    "offload": ({}, {"FSDP_OFFLOAD_PARAMS": "true", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}),
}
CLOSE_GRADIENTS = {
    "accumulation": ({"gradient_accumulation_steps": 4, "per_device_train_batch_size": 1}, {}),
    "compiled": ({"torch_compile": True, "torch_compile_backend": "aot_eager"}, {}),
    "bf16": ({"bf16": True}, {}),
    "fp16": ({"fp16": True}, {}),
}


def ragged_rows():
    data = rows(32)
    for index, row in enumerate(data):
        row["labels"][: 5 * index % 29] = -100
    return data


def train_with(changes, environment, folder):
    """The first step's gradient, averaged over the replicas, as accumulation deals other rows to each."""
    os.environ.update(LAUNCHED | environment)
    model, gradients = language_model(), []

    def keep(state, **_):
        gradients.append(torch.cat([whole(parameter.grad).flatten() for parameter in model.parameters()]))

    defaults = {"max_steps": 2, "per_device_train_batch_size": 4, "max_grad_norm": 1e6, "use_cpu": True}
    args = arguments(output_dir=str(folder), save_strategy="steps", save_steps=2, **defaults | changes)
    callbacks = [OnEvents(pre_optimizer_step=keep)]
    trainer = DetonationTrainer(model, args, train_dataset=ragged_rows(), eval_dataset=rows(8), callbacks=callbacks)
    before = trainer.evaluate()["eval_loss"]
    sent = trainer.train().metrics["bytes_sent"]
    gain = before - trainer.evaluate()["eval_loss"]
    trainer.save_model()
    for name in environment:
        del os.environ[name]
    torch.distributed.all_reduce(gradients[0])
    return gradients[0] / 4, weights(model), sent, gain


def train_with_each(folder):
    return {name: train_with(*case, folder / name) for name, case in (SAME_GRADIENTS | CLOSE_GRADIENTS).items()}


@pytest.fixture(scope="module")
def by_option(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    return folder, run(train_with_each, folder, nodes=2, per_node=2, timeout=280)


@pytest.mark.parametrize("name", [*SAME_GRADIENTS, *CLOSE_GRADIENTS])
def test_an_option_leaves_the_gradient_and_the_traffic_as_they_were(by_option, name):
    folder, results = by_option
    gradients, everyone, sent, gains = zip(*(own[name] for own in results), strict=True)
    expected, expected_weights, expected_bytes, _ = results[0]["plain"]
    loaded = AutoModelForCausalLM.from_pretrained(folder / name)
    assert_trained(weights(language_model()), [*everyone, weights(loaded)])
    assert loaded.config.architectures == ["LlamaForCausalLM"] and sent[0] == expected_bytes and gains[0] > 0.1
    # A few units of each type's last place.
    tolerance = {"bf16": 2e-2, "fp16": 3e-3}.get(name, 1e-6)
    assert (gradients[0] - expected).norm() <= tolerance * expected.norm()
    if name in SAME_GRADIENTS:
        assert_identical([expected_weights, everyone[0]])


class Tempered(torch.nn.Module):
    """Its scalar sends Trainer's clipping down another path."""

    def __init__(self):
        super().__init__()
        self.model, self.temperature = language_model(), torch.nn.Parameter(torch.tensor(1.0))
        self.calls = 0

    def forward(self, input_ids, labels):
        self.calls += 1
        overflow = float("inf") if self.calls == 2 and rank() == 3 else 1
        return {"loss": self.model(input_ids, labels=labels).loss * self.temperature * overflow}


def train_in_fp16():
    trainer = DetonationTrainer(
        Tempered(), arguments(fp16=True, use_cpu=True, max_steps=4, logging_steps=1), train_dataset=rows(40)
    )
    trainer.train()
    norm, scaler = trainer.state.log_history[0]["grad_norm"], trainer.accelerator.scaler
    return weights(trainer.model), norm, (scaler.get_scale(), trainer.lr_scheduler.last_epoch)


def test_fp16_clips_true_gradients_and_all_skip_an_overflow():
    everyone, norms, states = zip(*run(train_in_fp16, nodes=2, per_node=2), strict=True)
    assert_trained(weights(Tempered()), everyone)
    assert set(states) == {(2**15, 3)} and 1 < norms[0] < 20


def train_compiled_loop(how):
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(), dynamo_backend="inductor" if how == "asked" else "no")
    model = language_model(num_hidden_layers=1)
    wrapped = torch.compile(model, backend="aot_eager") if how == "before" else model
    wrapped, optimizer = accelerator.prepare(
        wrapped, FlexDeMo(wrapped, lr=0.1, method="demo", replicator="full", update="sgd")
    )
    for step in range(2):
        accelerator.backward(wrapped(**batch(2, 8 * step + 2 * rank())).loss)
        optimizer.step(), optimizer.zero_grad()
    accelerator.save_state(how)
    accelerator.load_state(how)
    return weights(model)


def train_compiled_loops():
    torch._inductor.config.cpp.simdlen = 1  # the same graphs, without the vector headers that the compiler is slow on
    return [train_compiled_loop(how) for how in ("not", "before", "asked")]


def test_a_compiled_model_trains_in_a_loop():
    first, second = run(train_compiled_loops, per_node=2, timeout=280)
    for compiled, other in zip(first[1:], second[1:], strict=True):
        assert_trained(weights(language_model(num_hidden_layers=1)), [compiled, other])
        torch.testing.assert_close(compiled, first[0])


REFUSED_BY_TRAINER = {
    "optim='adafactor'": {"optim": "adafactor"},
    "optim='adamw_8bit'": {"optim": "adamw_8bit"},
    "optim_args": {"optim_args": "amsgrad=True"},
    "optim_target_modules": {"optim_target_modules": ["attn"]},
    "ddp_static_graph": {"ddp_static_graph": True},
    "ddp_bucket_cap_mb": {"ddp_bucket_cap_mb": 10},
    "ddp_broadcast_buffers": {"ddp_broadcast_buffers": True},
    "bf16_full_eval": {"bf16_full_eval": True},
    "fsdp_config without fsdp": {"fsdp_config": {"cpu_offload": True}},
    "FSDP on XLA": {"fsdp": True, "fsdp_config": {"xla": True}},
    "fsdp_version=1": {"fsdp": True, "fsdp_config": {"version": 1}},
}
REFUSED_BY_ACCELERATOR = {
    "comm_hook": DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16),
    "InitProcessGroupKwargs": InitProcessGroupKwargs(timeout=timedelta(hours=3)),
    "AutocastKwargs(enabled=False)": AutocastKwargs(enabled=False),
}
REFUSED_BY_PLUGIN = {"ignored_modules": "lm_head", "param_init_fn": print, "sharding_strategy": "NO_SHARD"}


def ask_for_everything():
    results = {name: attempt(DetonationPlugin, **{name: value}) for name, value in REFUSED_BY_PLUGIN.items()}
    for name, handler in REFUSED_BY_ACCELERATOR.items():
        results[name] = attempt(Accelerator, fsdp_plugin=DetonationPlugin(), kwargs_handlers=[handler])
    harmless = [DistributedDataParallelKwargs(find_unused_parameters=True), InitProcessGroupKwargs()]
    Accelerator(fsdp_plugin=DetonationPlugin(), kwargs_handlers=harmless)
    for name, changes in REFUSED_BY_TRAINER.items():
        results[name] = attempt(DetonationTrainer, language_model(), arguments(use_cpu=True, **changes))
    trainer = DetonationTrainer(language_model(), arguments(adam_beta1=0.8, adam_beta2=0.95))
    results["hyperparameter_search"] = attempt(trainer.hyperparameter_search)
    with warnings.catch_warnings(record=True) as caught:
        trainer.create_optimizer()
        DetonationTrainer(language_model(), trainer.args, detonation=DetonationConfig(method="demo")).create_optimizer()
    unused = ("adam_beta1", "adam_beta1 or adam_beta2")
    assert [str(each.message) for each in caught] == [
        f"This method has no AdamW, so it does not use {x}." for x in unused
    ]
    return {name: result if isinstance(result, Failure) else repr(result) for name, result in results.items()}


def test_what_cannot_be_honoured_is_refused_by_name():
    everyone = run(ask_for_everything, nodes=2)
    for name in everyone[0]:
        assert_all_refuse([own[name] for own in everyone], name, "not support")
