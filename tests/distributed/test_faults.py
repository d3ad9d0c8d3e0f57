"""Drift between replicas, damaged payloads, and peers that do not come."""

import os
import signal
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from processes import assert_all_refuse, attempt, rank, run
from resuming import OnEvents, model_with_dropout, new_trainer, train
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from training import arguments, assert_identical, assert_trained, batch, weights
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_detonation import DetonationConfig, FlexDeMo
from hf_detonation.compression import wire
from hf_detonation.data import parse_arguments
from hf_detonation.distributed import checksums, pairwise
from hf_detonation.distributed.parameters import local
from hf_detonation.fsdp import full_state_dict
from hf_detonation.optimizer.exchange import drift

# The settings, and the state that goes wrong; `None` is the weight.
DRIFTS = {
    "gathered": ({}, None),
    "summed": ({"method": "demo", "replicator": "random"}, None),
    "delayed": ({"method": "demo", "delay": 2}, None),
    "looking ahead": ({"delay": 2}, "anchor"),
    "a shared moment": ({"method": "dense"}, "exp_avg_sq"),
    "an anchor": ({"method": "diloco", "sync_every": 4}, "anchor"),
    "streaming": ({"method": "streaming_diloco", "sync_every": 4}, "outer_velocity"),
}


def train_with_drift(settings, kind, spoil, victim):
    """The repairs and the weights before `finish`, which would repair what is left."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(70, 33)
    before, optimizer = weights(model), FlexDeMo(model, lr=1e-2, **settings)
    torch.manual_seed(rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(2 * drift.STEPS_PER_CHECK):
            model.weight.grad, model.bias.grad = torch.randn(33, 70), torch.randn(33)
            optimizer.step()
            if (step, rank()) == (9, victim):
                spoil((optimizer.state[model.weight][kind] if kind else model.weight.data).view(-1))
    with optimizer.shared_weights():
        result = before, weights(model), optimizer.metrics()["drift_repairs"], [str(each.message) for each in caught]
    optimizer.finish()
    return result


def nudge(tensor):
    tensor.view(torch.int32)[1234] ^= 1 << 20


def drift_cases():
    return {name: [train_with_drift(*case, nudge, victim) for victim in (None, 0)] for name, case in DRIFTS.items()}


@pytest.fixture(scope="module")
def drifted():
    return run(drift_cases, nodes=3)


@pytest.mark.parametrize("case", DRIFTS)
def test_one_wrong_bit_is_reported_and_the_majority_repairs_it(drifted, case):
    calm, spoilt = zip(*(each[case] for each in drifted), strict=True)
    assert all(repairs == 0 and not said for *_, repairs, said in calm)
    assert all(repairs == 1 and "overwritten on replica 0." in said[0] for *_, repairs, said in spoilt)
    assert_trained(calm[0][0], [after for _, after, *_ in spoilt])
    if "sync_every" not in DRIFTS[case][0]:  # a local step starts from what went wrong
        assert_identical([calm[0][1], spoilt[0][1]])


def poison(tensor):
    tensor[7] = torch.nan


@pytest.mark.quick
def test_of_two_replicas_the_finite_one_is_right():
    results = run(train_with_drift, {}, None, poison, 0, nodes=2)
    assert [repairs for _, _, repairs, _ in results] == [1, 1]
    assert_trained(results[0][0], [after for _, after, *_ in results])


def drift_late():
    def fault(state, model, **_):
        if (state.global_step, rank()) == (3, 3):
            nudge(local(model.transformer.wte.weight).view(-1))

    return train("out", callbacks=[OnEvents(step_end=fault)], save_strategy="no")


def test_drift_after_the_last_check_is_repaired_at_the_end_and_logged():
    results = run(drift_late, nodes=2, per_node=2)
    assert [each.metrics["drift_repairs"] for each in results] == [1] * 4
    assert_trained(weights(model_with_dropout()), [each.weights for each in results])


def test_any_damage_to_a_gathered_payload_is_an_error_that_names_its_sender():
    random = np.random.default_rng(0)
    for _ in range(500):
        size, sender = wire.payload_bytes(int(random.integers(1, 3000))), random.integers(3)
        payloads = torch.from_numpy(random.integers(0, 256, (3, size), dtype=np.uint8))
        for payload in payloads:
            wire.close(payload, 1, 77, summed=False)
        checksums.check_seals(enumerate(payloads.numpy()))
        assert wire.read_trailers(payloads) == (3, False)
        for place in random.choice(size, random.integers(1, 9), replace=False):
            payloads[sender, place] ^= random.integers(1, 256)
        with pytest.raises(RuntimeError, match=f"replica {sender} does not match its checksum"):
            checksums.check_seals(enumerate(payloads.numpy()))


def send_a_damaged_payload():
    dist.init_process_group("gloo")
    weight = torch.nn.Parameter(torch.ones(64, 64))
    optimizer, close = FlexDeMo([weight], lr=1e-2), wire.close

    def close_and_damage(payload, *args):
        close(payload, *args)
        payload[140] ^= 255 * rank()

    wire.close, weight.grad = close_and_damage, torch.randn(64, 64)
    return attempt(optimizer.step), weight.detach()


@pytest.mark.quick
def test_a_damaged_payload_stops_all_before_it_moves_a_weight():
    refusals, everyone = zip(*run(send_a_damaged_payload, nodes=2), strict=True)
    assert_all_refuse(refusals, "replica 1", "resume from the last checkpoint", kind="RuntimeError")
    assert all((weight == 1).all() for weight in everyone)


def step_after_reading(reads):
    model = model_with_dropout()
    optimizer = FlexDeMo(model, lr=1e-2, weight_decay=0.1, method="demo", update="adamw")
    if reads:
        optimizer.state_dict(), optimizer.metrics(), get_optimizer_state_dict(model, optimizer)
    model(**batch(2)).loss.backward()
    optimizer.step()
    return weights(model)


def test_reading_the_state_before_the_first_step_changes_nothing():
    assert_trained(weights(model_with_dropout()), [step_after_reading(reads) for reads in (False, True)])


def lose_a_peer(how):
    """The lost peer stays until the other has given up."""

    def stay():
        while not os.path.exists("0"):
            time.sleep(0.1)
        os._exit(0)

    def fault(state, **_):
        if (state.global_step, rank()) == (2, 1):
            stay() if how == "stalls" else os.kill(os.getpid(), signal.SIGKILL)

    if how == "never starts":
        stay() if rank() == 1 else parse_arguments(DetonationConfig, TrainingArguments, argv=["--timeout_seconds=2"])
    if how == "never reaches the trainer" and rank() == 1:
        arguments(), stay()
    trainer = new_trainer("out", {"timeout_seconds": 2 if how == "never reaches the trainer" else 120})
    trainer.add_callback(OnEvents(step_begin=fault, step_end=lambda *_, **__: shorten_timeouts()))
    trainer.train()


def shorten_timeouts():
    """Only now, as a loaded machine may take longer to start."""
    for group in dist.distributed_c10d._world.pg_map:
        pairwise.set_timeout(group, 4)


@pytest.mark.parametrize("how", ["never starts", "never reaches the trainer", "stalls", "dies"])
def test_a_trainer_that_loses_its_peer_says_what_to_check(how):
    survivor, lost = run(lose_a_peer, how, nodes=2, may_fail=True)
    assert lost.kind == "Died"
    assert_all_refuse([survivor], "No answer from", "hf-detonation doctor", "timeout_seconds", kind="RuntimeError")


def save_on_rank_0(folder, others_seconds=0):
    full_state_dict.MEETING_SECONDS = 2
    trainer = new_trainer(folder, max_steps=1, save_strategy="no")
    trainer.train()
    result = attempt(trainer.save_model) if rank() == 0 else time.sleep(others_seconds)
    dist.barrier()
    return result or weights(trainer.model)


def test_save_model_on_rank_0_alone_works_or_gives_the_reason(tmp_path):
    for name, layout in {"replicas": {"nodes": 2}, "shards": {"per_node": 2}}.items():
        trained = run(save_on_rank_0, tmp_path / name, **layout)
        assert_identical([*trained, weights(AutoModelForCausalLM.from_pretrained(tmp_path / name))])
    sharded = run(save_on_rank_0, tmp_path, 4, per_node=2, may_fail=True)
    assert_all_refuse(sharded[:1], "save on every process", kind="RuntimeError")
