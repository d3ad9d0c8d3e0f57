"""Whole runs of every replicator, update and schedule against float64, and the identities between them."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from method_cases import CASES, HIDDEN, LRS, NAN_STEP, SHAPES, WEIGHT_DECAY, gradient, initial
from processes import rank, run
from simulation import Simulation
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from training import use_kernel, wholes

from hf_detonation import FlexDeMo
from hf_detonation.compression import buckets
from hf_detonation.config.settings import resolve
from hf_detonation.optimizer.updates import muon


def connect(kernel, shard_size, device="cpu"):
    if device == "cuda":
        torch.cuda.set_device(rank() % torch.cuda.device_count())
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    use_kernel(kernel)
    buckets.BUCKET_ENTRIES, muon._ROUND_ENTRIES = 5000, 1  # several buckets, and several rounds
    muon.fastest_dtype = lambda _: torch.float32  # test_muon.py compares bf16 with this
    return init_device_mesh(device, (dist.get_world_size() // shard_size, shard_size), mesh_dim_names=("r", "s"))["s"]


def record_run(settings, mesh, faults=True):
    """The whole weights after each step, and after `finish`."""
    model, replica = nn.Sequential(), rank() // mesh.size()
    for number in range(len(SHAPES)):
        model.register_parameter(f"p{number}", nn.Parameter(initial(number).to(mesh.device_type)))
    fully_shard(model, mesh=mesh)
    optimizer, history = FlexDeMo(model, lr=0.0, weight_decay=WEIGHT_DECAY, **settings), []
    for step, lr in enumerate(LRS):
        for number, parameter in enumerate(model.parameters()):
            own = gradient(number, step, replica)
            if faults and (step, replica, number) == (NAN_STEP, 1, 0):
                own[0, 0] = float("nan")
            parameter.grad = distribute_tensor(own.to(mesh.device_type), mesh, parameter.placements, src_data_rank=None)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        history.append([each.numpy() for each in wholes(model.parameters())])
    optimizer.param_groups[0]["lr"] = 0.0  # where a scheduler ends
    optimizer.finish()
    if faults and settings.get("replicator") != "none":
        assert optimizer.metrics()["dropped_gradients"] == 1
    return [*history, [each.numpy() for each in wholes(model.parameters())]]


def record_cases(kernel, shard_size, device):
    mesh = connect(kernel, shard_size, device)
    return {name: record_run(settings, mesh) for name, settings in CASES.items()}


ON_CUDA = [pytest.param((kernel, 2, 2, "cuda"), marks=pytest.mark.gpu) for kernel in ("torch", "triton")]


@pytest.fixture(
    scope="module",
    params=[("cpu", 2, 3, "cpu"), ("torch", 3, 1, "cpu"), *ON_CUDA],
    ids=str,
)
def recorded(request):
    kernel, replicas, shard_size, device = request.param
    results = run(record_cases, kernel, shard_size, device, nodes=replicas, per_node=shard_size, cuda=device == "cuda")
    return results[::shard_size], shard_size


@pytest.mark.parametrize("case", CASES)
def test_a_run_follows_the_equations(recorded, case):
    (results, shard_size), settings = recorded, resolve(CASES[case])
    replicas, compared, total = range(len(results)), 0, 0
    for number, hidden in enumerate(HIDDEN):
        first_fragment = settings.get("fragments") == 2 and number < 3
        layout = {
            "replicas": len(results),
            "shard_size": shard_size,
            "phase": settings["sync_every"] // (1 + first_fragment),
        }
        simulation = Simulation(
            settings, initial(number).numpy(), number=number, hidden=hidden, weight_decay=WEIGHT_DECAY, **layout
        )
        for step, lr in enumerate([*LRS, None]):
            if lr is None:
                simulation.finish()
            else:
                simulation.step(
                    [
                        None if (step, r) == (NAN_STEP, 1) else gradient(number, step, r).double().numpy()
                        for r in replicas
                    ],
                    lr,
                )
            expectations = simulation.visible()
            sure = ~(simulation.unsure | simulation.unsure_signs)
            for result, expected in zip(results, expectations, strict=True):
                # Weights move by 1e-2 per step, and are good to 1e-8; Muon magnifies that by up to 3.4 ** 5.
                np.testing.assert_allclose(result[case][step][number][sure], expected[sure], atol=2e-6, rtol=0)
        compared, total = compared + sure.sum(), total + sure.size
        assert all(result[case][-1][number].tobytes() == results[0][case][-1][number].tobytes() for result in results)
    assert compared > 0.5 * total


def record_runs(cases, shard_size):
    mesh = connect("cpu", shard_size)
    return [record_run(settings, mesh, faults=False) for settings in cases]


@pytest.mark.parametrize("others", [{"update": "adamw"}, {"update": "muon", "value_bits": 4}])
def test_rate_1_is_full(others):
    cases = [
        {"method": "demo", "replicator": name, "rate": 1, "subtract": 1, **others}
        for name in ("random", "striding", "slicing")
    ]
    *sampled, full = run(record_runs, [*cases, {"method": "demo", "replicator": "full", **others}], 1, nodes=3)[0]
    for history in sampled:
        np.testing.assert_equal(history, full)
    assert not np.array_equal(full[-1][0], initial(0))


@pytest.mark.quick
def test_diloco_without_an_outer_optimizer_is_parameter_averaging():
    settings = {"method": "diloco", "sync_every": 3, "outer_lr": 1, "outer_momentum": 0}
    (history,) = run(record_runs, [settings], 2, nodes=3, per_node=2)[0]
    copies = [[nn.Parameter(initial(number)) for number in range(len(SHAPES))] for _ in range(3)]
    optimizers = [torch.optim.AdamW(own, weight_decay=WEIGHT_DECAY) for own in copies]
    for step, lr in enumerate(LRS):
        for replica, optimizer in enumerate(optimizers):
            for number, parameter in enumerate(copies[replica]):
                parameter.grad = gradient(number, step, replica)
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
        for same in zip(*copies, strict=True) if step in (2, 5, 6) else ():
            mean = torch.stack(same).detach().mean(0)
            for parameter in same:
                parameter.data = mean.clone()
    for ours, expected in zip(history[-1], copies[0], strict=True):
        np.testing.assert_allclose(ours, expected.detach(), atol=2e-7, rtol=0)  # a few roundings of weights below 0.3


@pytest.mark.quick
def test_sharded_muon_equals_unsharded_muon():
    cases = [
        {"method": "demo", "replicator": "full", "update": "muon"},
        {"method": "diloco", "sync_every": 3, "update": "muon"},
    ]
    sharded, unsharded = (run(record_runs, cases, size, nodes=2, per_node=size)[0] for size in (3, 1))
    np.testing.assert_equal(sharded, unsharded)
    assert not np.array_equal(sharded[0][-1][0], initial(0))
