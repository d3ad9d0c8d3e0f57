"""Blocks tile whole tensors, so the shard size changes neither what a replica sends nor its weights."""

import copy

import numpy as np
import pytest
import reference
import torch
import torch.distributed as dist
from processes import rank, run
from resuming import whole_tensors
from scipy.fft import dctn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from training import assert_trained, weights

from hf_detonation import FlexDeMo
from hf_detonation.compression import wire
from hf_detonation.compression.tiling import Ownership

# Bands that lie in one shard, in two and in all; a stack; a convolution; vectors; empty shards.
SHAPES = [(384, 70), (200, 130), (8, 300), (300, 8), (5, 70, 20), (70, 3, 5, 5), (1, 1, 70), (200,), (3,)]
CASES = {
    "adaptive_demo": {},
    "looking ahead": {"delay": 2, "chunk": 16, "topk": 9},
    "demo with adamw": {"method": "demo", "update": "adamw"},
    "sparseloco": {"method": "sparseloco", "sync_every": 2, "delay": 1},
}


def build(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.ParameterList(torch.randn(shape) for shape in SHAPES))
    return fully_shard(model, mesh=mesh)


def take_steps(model, optimizer, mesh, steps):
    for step in steps:
        torch.manual_seed(10 * step + rank() // mesh.size())
        for parameter in model.parameters():
            gradient = torch.randn(parameter.shape) * (torch.arange(len(parameter)) % 7 != step % 2 + 1).view(
                -1, *[1] * (parameter.ndim - 1)
            )
            parameter.grad = distribute_tensor(gradient, mesh, parameter.placements, src_data_rank=None)
        optimizer.step()


def train(shard_size):
    """With every record that this process has sent, and a twin that has gone on from its state."""
    dist.init_process_group("gloo")
    mesh, results = init_device_mesh("cpu", (2, shard_size), mesh_dim_names=("r", "s"))["s"], {}
    close, payloads = wire.close, []
    wire.close = lambda payload, *rest: (payloads.append(payload), close(payload, *rest))
    for name, settings in CASES.items():
        model, twin = build(mesh), build(mesh)
        optimizer, twins = (FlexDeMo(each, lr=0.1, weight_decay=0.1, **settings) for each in (model, twin))
        payloads.clear()
        take_steps(model, optimizer, mesh, range(4))
        ((_, bucket),), records = optimizer.controls.schedule.exchanges[0].buckets, []
        for payload in payloads:
            for piece, at in bucket.placed:
                records += map(bytes, payload[at : at + piece.nbytes].view(piece.blocks, -1).numpy())
        twin.load_state_dict(model.state_dict())
        twins.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for pair in ((model, optimizer), (twin, twins)):
            take_steps(*pair, mesh, range(4, 6))
            pair[1].finish()
        results[name] = weights(model), weights(twin), records
    return results, weights(build(mesh))


@pytest.fixture(scope="module")
def trained():
    return {size: run(train, size, nodes=2, per_node=size) for size in (1, 2, 3)}


@pytest.mark.parametrize("case", CASES)
def test_any_shard_size_sends_the_same_records_and_ends_with_the_same_bits(trained, case):
    everyone = [each for results in trained.values() for own, _ in results for each in own[case][:2]]
    assert_trained(trained[1][0][1], everyone)
    alone, *sharded = (
        sorted(r for own, _ in results[:size] for r in own[case][2]) for size, results in trained.items()
    )
    assert sharded == [alone, alone] and len(set(alone)) > 50


def load_first_format():
    """A `state_dict()` of the first release: each shard has its own blocks, and no later setting is named."""
    dist.init_process_group("gloo")
    mesh, found = init_device_mesh("cpu", (3,)), []
    model = build(mesh)
    saved = FlexDeMo(model, lr=0.1, method="demo", topk=7).state_dict()
    del saved["tiles_shards"], saved["owner"]["merge_rule"], saved["owner"]["grad_scaling"]
    for number, parameter in enumerate(model.parameters()):
        rows = parameter.to_local().detach().flatten(min(1, parameter.ndim - 1)).numpy()
        blocks = [
            dctn(reference.as_matrix(rows)[index], norm="ortho").ravel()
            for index, _ in reference.blocks(rows.shape, 64, 1)
        ]
        saved["state"][number] = {"step": 3, "momentum": torch.tensor(np.concatenate([[], *blocks])).float()}
    optimizer, before = FlexDeMo(model, lr=0.1), weights(model)
    optimizer.load_state_dict(saved)
    optimizer._engine.plan()
    for parameter in model.parameters():
        (state,) = whole_tensors([parameter], [optimizer.state[parameter]], 64)
        assert state["marks"].all()
        found.append(state["momentum"].float())
    torch.testing.assert_close(found, list(before.values()), rtol=0, atol=2e-6)  # entries below 5, in fp32
    return optimizer.controls.settings["method"], optimizer.controls.settings["topk"]


def test_a_state_dict_of_the_first_release_keeps_its_momentum_and_its_settings():
    assert run(load_first_format, per_node=3) == [("demo", 7)] * 3


@pytest.mark.quick
def test_every_row_has_one_owner_and_every_band_is_whole():
    for rows, chunk, shards in torch.cartesian_prod(
        *map(torch.tensor, ([0, 1, 7, 64, 65, 131], [1, 5, 64], [1, 2, 3, 8]))
    ).tolist():
        everyone = [Ownership.of((rows, 3), chunk, shard, shards) for shard in range(shards)]
        assert [row for own in everyone for row in (*own.inside, *own.straddling)] == list(range(rows))
        for own in everyone:
            assert [*own.lent, *own.inside, *own.kept] == list(own.held) and len(own.straddling) <= chunk
            assert all(run.start % chunk == 0 for run in (own.inside, own.straddling) if run)
