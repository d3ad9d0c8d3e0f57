"""What a step waits for. One node is held back until the other has got somewhere, so nothing here is timed."""

import time
from pathlib import Path

import datasets
import pytest
import torch
import torch.distributed as dist
from processes import rank, run
from resuming import OnEvents
from torch import nn
from training import arguments, assert_identical, assert_trained, language_model, rows, weights, whole
from transformers import Trainer

from hf_detonation import DetonationConfig, DetonationTrainer, FlexDeMo
from hf_detonation.compression.kernels.cpu import CpuKernel
from hf_detonation.distributed import channel
from hf_detonation.distributed.channel import Transfer


def meet(name):
    """Rank 0 only passes by. Rank 1 stays until it has, which it cannot if it needs rank 1 to get there."""
    if rank() == 0:
        Path(name).touch()
    deadline = time.monotonic() + 30
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"rank 0 waits for the link before it reaches {name}"
        time.sleep(0.01)


def ragged_rows():
    data = rows(96)
    for index, row in enumerate(data):
        row["labels"][: 7 * index % 31] = -100
    return data


# Settings, and the event of step 3 that rank 0 must reach while rank 1 stands at the end of step 2.
AHEAD = {
    "blocking": ({}, "backward"),
    "stream": ({}, "backward"),
    "delayed": ({"delay": 1, "average_tokens_across_devices": False}, "optimizer_step"),
    "local steps": ({"method": "sparseloco"}, "optimizer_step"),
}


def run_ahead(name):
    (settings, goal), model, data = AHEAD[name], language_model(), ragged_rows()
    changes = {"average_tokens_across_devices": settings.get("average_tokens_across_devices", True)}
    changes |= {"include_num_input_tokens_seen": "all" if goal == "backward" else "no"}
    config = DetonationConfig(**{key: value for key, value in settings.items() if key not in changes})
    if name == "stream":
        data = datasets.Dataset.from_list(data).to_iterable_dataset(num_shards=2).with_format("torch")

    def arrive(own_rank, event):
        if (rank(), event, trainer.state.global_step) == (own_rank, goal if own_rank == 0 else "step_end", 2):
            meet(name)

    events = OnEvents(
        optimizer_step=lambda _, **__: arrive(0, "optimizer_step"), step_end=lambda _, **__: arrive(1, "step_end")
    )
    args = arguments(max_steps=5, logging_steps=100, **changes)
    trainer = DetonationTrainer(model, args, train_dataset=data, callbacks=[events], detonation=config)
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda *args, **kwargs: (backward(*args, **kwargs), arrive(0, "backward"))
    trainer.train()
    assert Path(name).exists()
    return weights(model)


def run_each_ahead():
    return [run_ahead(name) for name in AHEAD]


def test_a_node_computes_without_waiting_for_the_link():
    for everyone in zip(*run(run_each_ahead, nodes=2), strict=True):
        assert_trained(weights(language_model()), everyone)


def record_a_step():
    dist.init_process_group("gloo")
    weight, events = nn.Parameter(torch.zeros(4096, 2048)), []
    weight.grad = torch.randn(4096, 2048, generator=torch.Generator().manual_seed(rank()))
    optimizer = FlexDeMo([weight], lr=1e-3)
    optimizer.step()
    for owner, name in ((CpuKernel, "encode_blocks"), (channel, "Pairwise"), (Transfer, "wait")):
        stock = getattr(owner, name)
        setattr(owner, name, lambda *a, stock=stock, name=name, **k: events.append(name) or stock(*a, **k))
    optimizer.step()
    return events[events.index("encode_blocks") :][:5], {"weight": weight.detach()}


def test_a_bucket_travels_while_the_next_is_compressed():
    events, everyone = zip(*run(record_a_step, nodes=2), strict=True)
    assert events[0] == ["encode_blocks", "Pairwise", "encode_blocks", "Pairwise", "wait"]
    assert_trained({"weight": torch.zeros(4096, 2048)}, everyone)


class WithOwnLoss(DetonationTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


def count_with(kind):
    """On 48 rows a step. The first node's rows of the first step have no label at all."""
    model, data, gradients = language_model(), ragged_rows(), []
    for row in (row for index, row in enumerate(data[:48]) if index % 24 < 8):
        row["labels"][:] = -100

    def keep(state, **_):
        gradients.append(torch.cat([whole(parameter.grad).flatten() for parameter in model.parameters()]))

    alone = kind is Trainer
    sizes = {"per_device_train_batch_size": 48 if alone else 4, "gradient_accumulation_steps": 1 if alone else 2}
    options = {"train_sampling_strategy": "sequential", "include_num_input_tokens_seen": "all", "max_grad_norm": 0}
    args = arguments(max_steps=2, logging_steps=1, learning_rate=0.0, use_cpu=True, **sizes, **options)
    trainer = kind(model, args, train_dataset=data, callbacks=[OnEvents(pre_optimizer_step=keep)])
    trainer.train()
    mean = torch.stack(gradients)
    if not alone:
        dist.all_reduce(mean, dist.ReduceOp.AVG)
    logs = [log[key] for log in trainer.state.log_history[:2] for key in ("loss", "num_input_tokens_seen")]
    return mean, [*logs, trainer.state.total_flos]


def count_with_ours():
    return [count_with(kind) for kind in (DetonationTrainer, WithOwnLoss)]


def test_counts_that_arrive_late_give_the_gradient_and_the_logs_of_one_process():
    ((expected, expected_logs),) = run(count_with, Trainer)
    for results in zip(*run(count_with_ours, nodes=3, per_node=2), strict=True):
        assert_identical([{"logs": torch.tensor(logs, dtype=torch.float64)} for _, logs in results])
        gradients, logs = results[0]
        assert (gradients - expected).norm() <= 1e-6 * expected.norm()  # fp32, summed in another order
        assert logs == pytest.approx(expected_logs, rel=1e-6)
