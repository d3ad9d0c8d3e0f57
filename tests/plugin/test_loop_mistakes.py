"""Mistakes in a plain loop that Accelerate lets pass: a skipped step, and a schedule that ends early."""

import contextlib
import io
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from processes import Failure, attempt, rank, run
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from training import assert_identical, assert_trained, language_model, rows, weights

from hf_detonation import DetonationPlugin, FlexDeMo


def small_model():
    return language_model(hidden_size=4, intermediate_size=4, num_hidden_layers=1)


def loop(skips, prepared_loader=False, end="finish", **settings):
    """The last rank leaves out `skips` of its third of six batches."""
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=60)), small_model()
    model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=0.01, **settings))
    size = accelerator.num_processes
    loader = accelerator.prepare(DataLoader(rows(6 * size))) if prepared_loader else DataLoader(rows(6, 6 * rank()))
    for number, inputs in enumerate(loader):
        skipping = skips if (number, rank()) == (2, size - 1) else None
        if skipping == "all":
            continue
        loss = model(**inputs).loss
        if skipping == "the backward pass":
            continue
        accelerator.backward(loss)
        if skipping == "nothing, but adds a pass":
            accelerator.backward(model(**inputs).loss)
        if skipping == "the gradient":
            optimizer.zero_grad()
        if skipping != "the step":
            optimizer.step()
        optimizer.zero_grad()
    {"finish": optimizer.finish, "wait": accelerator.wait_for_everyone}[end]()
    return weights(model)


def loop_without_accelerate():
    dist.init_process_group("gloo")
    optimizer = FlexDeMo(torch.nn.Linear(2, 2), lr=0.1, method="diloco", timeout_seconds=60)
    for _ in range(6 - rank()):
        optimizer.step()
    optimizer.finish()


# The loop, the processes of a node, and what the error says.
SKIPS = {
    "a batch": ((loop, "all", True), 1, "rank 1 starts a step after 2 steps and 4 batches, while rank 0 starts a step"),
    "a step": ((loop, "the step"), 1, "rank 1 starts a step after 2 steps, and has thrown away 1 gradients"),
    "no sign before the end": ((loop, "all", False, "wait"), 1, "wait_for_everyone after 5 steps, while rank 0 starts"),
    "no accelerator": ((loop_without_accelerate,), 1, "rank 1 calls finish() after 5 steps, while rank 0 starts a"),
    "a shard": (
        (loop, "the backward pass"),
        2,
        "rank 3 starts a forward pass after 2 steps, while rank 2 starts a back",
    ),
}


@pytest.mark.parametrize("case", SKIPS)
def test_a_skipped_step_stops_all_with_the_rank_and_the_counts(case):
    work, per_node, words = SKIPS[case]
    results = run(*work, nodes=2, per_node=per_node, may_fail=True, timeout=50)
    for result in results:
        assert isinstance(result, Failure) and words in result.message, result
        assert f"as if rank {len(results) - 1} had skipped" in result.message


def accumulate_unequally():
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), small_model()
    model, optimizer, loader = accelerator.prepare(model, FlexDeMo(model, lr=0.01), DataLoader(rows(16)))
    batches = iter(loader)
    for _ in range(3):
        for _ in range(1 + rank()):
            accelerator.backward(model(**next(batches)).loss)
        optimizer.step(), optimizer.zero_grad()
    optimizer.finish()
    return weights(model)


def test_replicas_may_accumulate_over_unequal_numbers_of_batches():
    assert_trained(weights(small_model()), run(accumulate_unequally, nodes=2))


SCHEDULES = {
    "linear": lambda optimizer, steps: transformers.get_linear_schedule_with_warmup(optimizer, 1, steps),
    "cosine": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=1e-3),
    "own": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps)),
    "endless": lambda optimizer, steps: lr_scheduler.StepLR(optimizer, steps // 2),
}


def take_eight_steps(name, steps, **options):
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin(), **options), torch.nn.Linear(2, 2)
    optimizer, rates = FlexDeMo(model, lr=0.1), []
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, SCHEDULES[name](optimizer, steps))
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("always")
        for _ in range(8):
            optimizer.step(), scheduler.step()
            rates += scheduler.get_last_lr()
    return [str(each.message) for each in caught], rates, printed.getvalue()


def run_sound_and_hurried_loops():
    results = {name: [take_eight_steps(name, steps) for steps in (8, 16)] for name in SCHEDULES}
    results["by itself"] = take_eight_steps("linear", 8, step_scheduler_with_optimizer=False)
    results["sound"] = [attempt(loop, skips) for skips in ("the gradient", "nothing, but adds a pass")]
    for nodes in (2, 8):
        os.environ["SLURM_JOB_NUM_NODES"] = str(nodes)
        results[nodes] = take_eight_steps("linear", 16)[0]
    return results


@pytest.fixture(scope="module")
def loops():
    return run(run_sound_and_hurried_loops, nodes=2)


def test_a_replica_may_empty_its_gradient_or_accumulate_longer(loops):
    for everyone in zip(*(own["sound"] for own in loops), strict=True):
        assert_identical(everyone)


@pytest.mark.parametrize("name", ["linear", "cosine", "own"])
def test_a_schedule_that_ends_early_gets_one_warning_and_a_multiplied_one_none(loops, name):
    for ((warning,), *_), (said, rates, _) in (own[name] for own in loops):
        assert "of 8 steps has ended after 4 optimizer steps" in warning and "scheduler's steps by 2" in warning
        assert not said and rates == sorted(set(rates), reverse=True)
    assert not loops[0]["by itself"][0]


def test_a_schedule_without_an_end_gets_a_note(loops):
    assert loops[0]["endless"][0][2].count("multiply the scheduler's steps by 2") == 1


def test_nodes_that_slurm_gave_and_the_launcher_lacks_get_a_warning(loops):
    for own in loops:
        assert not own[2] and "8 nodes" in own[8][0] and "told of 2" in own[8][0]
