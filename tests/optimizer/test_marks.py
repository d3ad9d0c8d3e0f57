"""Weights without a gradient do what they do under AdamW, whatever the method."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from processes import rank, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from training import assert_identical, assert_trained, batch, language_model, use_kernel, weights, wholes

from hf_detonation import DetonationPlugin, FlexDeMo, Replicator


class StatusFiles(Replicator):
    """It cannot send a zero."""

    def payload_bytes(self, shape):
        return shape.numel()

    def encode(self, momentum, exchange_index):
        return momentum < 0

    def merge(self, payloads, shape, exchange_index):
        return (0.25 - torch.stack(payloads).float().mean(0)).view(shape)


LOCAL = {"sync_every": 3}
METHODS = {
    "adaptive_demo": {},
    "adaptive_demo, delayed": {"delay": 2},
    "demo": {"method": "demo"},
    "demo with adamw, delayed": {"method": "demo", "update": "adamw", "delay": 1},
    "demo with muon": {"method": "demo", "update": "muon"},
    "random at 1 bit": {"method": "demo", "replicator": "random", "rate": 0.5, "value_bits": 1},
    "full at 2 bits": {"method": "demo", "replicator": "full", "value_bits": 2},
    "a replicator of the user's": {"method": "demo", "replicator": StatusFiles()},
    "dense": {"method": "dense"},
    "diloco": {"method": "diloco", **LOCAL},
    "streaming_diloco": {"method": "streaming_diloco", **LOCAL},
    "sparseloco": {"method": "sparseloco", "topk": 4096, **LOCAL},
    "sparseloco with muon": {"method": "sparseloco", "update": "muon", "topk": 4096, **LOCAL},
}
SHAPES = {
    "table": (150, 70),
    "experts": (4, 20, 33),
    "bias": (100,),
    "never": (70, 9),
    "stops": (70, 9),
    "one": (9, 70),
}
# No sum of these with any signs is zero, so a weight that `sign` moves never returns to its start.
LRS, STOP = [0.02 * 0.83**step for step in range(13)], 6


def live(name, replica, step):
    """Along the first axis. Row 130 of the table gets its first gradient late, and on one replica."""
    rows = {"table": [3, 64, 149, *[130] * (replica == 1 and step == 4)], "experts": [1, 2], "bias": [0, 50, 99]}
    return rows.get(name, list(range(SHAPES[name][0])))


def train(settings, mesh, weight_decay):
    torch.manual_seed(0)
    model, replica = (
        nn.ParameterDict({name: torch.randn(shape) for name, shape in SHAPES.items()}),
        rank() // mesh.size(),
    )
    model = nn.Sequential(model)
    fully_shard(model, mesh=mesh)
    optimizer, history = FlexDeMo(model, lr=0, weight_decay=weight_decay, **settings), []
    torch.manual_seed(1 + replica)
    for step, lr in enumerate(LRS):
        optimizer.param_groups[0]["lr"] = lr
        for name, parameter in model[0].items():
            gradient, rows = torch.zeros(parameter.shape), live(name, replica, step)
            gradient[rows] = torch.randn(parameter.shape)[rows]
            missing = {"never": True, "stops": step >= STOP, "one": replica == 0}.get(name)
            parameter.grad = (
                None
                if missing
                else distribute_tensor(gradient, mesh, src_data_rank=None, placements=parameter.placements)
            )
        if step in (0, STOP):
            optimizer.finish()
            history.append(dict(zip(model[0], wholes(model[0].values()), strict=True)))
        optimizer.step()
    optimizer.finish()
    return [*history, dict(zip(model[0], wholes(model[0].values()), strict=True))]


def train_all(kernel, shard_size):
    dist.init_process_group("gloo")
    use_kernel(kernel)
    mesh = init_device_mesh("cpu", (2, shard_size), mesh_dim_names=("r", "s"))["s"]
    return {name: [train(settings, mesh, decay) for decay in (0, 0.5)] for name, settings in METHODS.items()}


@pytest.fixture(scope="module", params=[("cpu", 2), ("torch", 1)], ids=str)
def trained(request):
    return run(train_all, *request.param, nodes=2, per_node=request.param[1])


@pytest.mark.parametrize("method", METHODS)
def test_what_has_no_gradient_only_decays_and_the_rest_trains(trained, method):
    # A late step has the rate of the step that applies it, or of the last before `finish`.
    delay = METHODS[method].get("delay", 0)
    lrs = [LRS[min(step + delay, (STOP if step < STOP else len(LRS)) - 1)] for step in range(len(LRS))]
    for number, decay in enumerate((0, 0.5)):
        start, halfway, end = trained[0][method][number]
        assert all(torch.equal(own[method][number][2][name], end[name]) for own in trained for name in SHAPES)
        assert torch.equal(end["never"], start["never"])
        assert torch.equal(end["stops"], halfway["stops"]) and not torch.equal(end["stops"], start["stops"])
        for name in ("table", "experts", "bias", "one"):
            moved = (
                (end[name] - start[name] * math.prod(1 - lr * decay for lr in lrs))
                .abs()
                .view(len(end[name]), -1)
                .amax(1)
            )
            # A decay rounds a weight below 4 by up to 1.2e-7, a dozen times.
            assert (moved > 3e-6 * bool(decay)).nonzero().flatten().tolist() == sorted(live(name, 1, 4)), (name, decay)


def train_two_new_tokens():
    dist.init_process_group("gloo")
    model = language_model("gpt2")
    table, new = model.get_input_embeddings().weight, torch.tensor([ord("e"), ord("t")])
    table.register_hook(lambda gradient: gradient * torch.isin(torch.arange(len(table)), new)[:, None])
    optimizer, steps = FlexDeMo(model, lr=1e-3), []
    for step in range(20):
        before = table.detach().clone()
        model(**batch(2, 4 * step + 2 * rank())).loss.backward()
        optimizer.step(), optimizer.zero_grad()
        steps.append((table - before)[new].square().mean().sqrt().item())
    return weights(model), steps


@pytest.mark.quick
def test_a_hook_that_freezes_all_but_two_rows_is_honoured_and_they_take_no_larger_steps_for_it():
    everyone, (steps, _) = zip(*run(train_two_new_tokens, nodes=2), strict=True)
    before = weights(language_model("gpt2"))
    assert_trained(before, everyone)
    moved = (everyone[0]["transformer.wte.weight"] != before["transformer.wte.weight"]).any(1)
    assert moved.nonzero().flatten().tolist() == [ord("e"), ord("t")]
    assert max(steps) < 1.5e-3


def train_with_unused_layers():
    """One layer is never run, and another by one process in one micro-batch."""
    accelerator, results = Accelerator(fsdp_plugin=DetonationPlugin(), mixed_precision="bf16"), []
    for method in ("dense", "adaptive_demo"):
        model = language_model()
        model.never, model.seldom, model.model.layers[0].never = (nn.Linear(68, 68) for _ in range(3))
        model.model.norm.register_forward_hook(lambda _, __, x, model=model: model.seldom(x) if model.uses else x)
        before = weights(model)
        model, optimizer = accelerator.prepare(model, FlexDeMo(model, 1e-2, weight_decay=0.1, method=method))
        for step in range(2):
            for part in range(2):
                model.uses = (rank(), part) == (3, 0)
                with nullcontext() if part else accelerator.no_sync(model):
                    accelerator.backward(model(**batch(2, 16 * step + 8 * part + 2 * rank())).loss)
            optimizer.step(), optimizer.zero_grad()
        results.append((before, weights(model)))
    return results


def test_a_layer_that_no_process_of_a_sharded_model_runs_takes_no_weight_decay():
    for results in zip(*run(train_with_unused_layers, nodes=2, per_node=2), strict=True):
        before = results[0][0]
        assert_identical([after for _, after in results])
        still = {name for name, weight in results[0][1].items() if torch.equal(weight, before[name])}
        assert len(still) == 4 and all("never" in name for name in still)


@pytest.mark.quick
def test_dense_is_torchs_adamw_when_gradients_come_and_go():
    ours, torchs = ([nn.Parameter(torch.ones(5, 7)) for _ in range(2)] for _ in range(2))
    optimizers = FlexDeMo(ours, 0.1, 0.3, method="dense"), torch.optim.AdamW(torchs, 0.1, weight_decay=0.3)
    for step in range(9):
        for number, pair in enumerate(zip(ours, torchs, strict=True)):
            pair[0].grad = pair[1].grad = None if number and step % 3 != 1 else torch.randn(5, 7)
        for each in optimizers:
            each.step()
    torch.testing.assert_close(ours, torchs, atol=1e-6, rtol=0)


@pytest.mark.quick
def test_a_tensor_that_is_seldom_used_loses_nothing_in_between():
    seldom, always = (nn.Parameter(torch.zeros(70, 70)) for _ in range(2))
    optimizers = FlexDeMo([seldom], lr=0.1), FlexDeMo([always], lr=0.1)
    for _ in range(4):
        seldom.grad = always.grad = torch.randn(70, 70)
        for each in optimizers:
            each.step()
        seldom.grad = None
        optimizers[0].step(), optimizers[0].step()
    assert torch.equal(seldom, always) and always.any()
