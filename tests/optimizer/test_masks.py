"""Columns and single entries without a gradient stay put, and what stops getting one comes to rest."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from processes import rank, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from training import use_kernel, wholes

from hf_detonation import FlexDeMo
from hf_detonation.optimizer import drift, marks

LOCAL = {"sync_every": 2}
METHODS = {
    "adaptive_demo": {},
    "delayed, in stages": {"delay": 1, "merge_in_stages": True},
    "demo": {"method": "demo"},
    "full at 1 bit": {"replicator": "full", "value_bits": 1},
    "full with muon": {"method": "dense", "update": "muon"},
    "muon_demo": {"method": "muon_demo", "delay": 1, **LOCAL},
    "diloco": {"method": "diloco", **LOCAL},
    "sparseloco": {"method": "sparseloco", "topk": 2048, "fragments": 2, **LOCAL},
}
SHAPES = {
    "columns": (70, 21),
    "entries": (70, 21),
    "one entry": (5, 70),
    "convolution": (6, 3, 3, 3),
    "experts": (3, 16, 17),
    "rare rows": (40, 20),
    "chance": (40, 20),
    "rows stop": (70, 9),
    "entries stop": (20, 20),
    "lifted": (20, 20),
    "bias": (70,),
}
# Windows are cut to 4 steps. So what changes in step 9 has come to rest by step 20, also with a delay.
WINDOW, CHANGE, RESTED, STEPS = 4, 9, 20, 26


def drawn(name, *seed):
    generator = torch.Generator().manual_seed(hash((list(SHAPES).index(name), *seed)) % 2**31)
    return torch.rand(SHAPES[name], generator=generator)


def mask(name, step):
    """Which entries get a gradient."""
    live, later = drawn(name) > 0.4, step >= CHANGE
    if name == "columns":
        return live[:1].expand_as(live)
    if name == "one entry":
        return drawn(name) > drawn(name).min()
    if name in ("rows stop", "bias"):
        return (live[:, :1] if name != "bias" else live).expand_as(live) | (not later)
    return {"entries stop": drawn(name) > 0.2 + 0.4 * later, "lifted": drawn(name) > 0.6 - 0.4 * later}.get(name, live)


def gradient(name, step, replica):
    """Some have zeros of the replica's own: dead units, rare tokens, or sums that cancel."""
    own, luck = (drawn(name, step, replica) - 0.3) * mask(name, step), drawn(name, step, replica, 0)
    if name == "columns":
        own[:, replica::3] = 0
    elif name == "rare rows":
        own[(luck[:, 0] < 0.5) | (torch.arange(len(own)) == replica)] = 0
    elif name == "chance":
        own[luck < 0.01] = 0
    return own


def build(settings, mesh):
    marks.WINDOW_STEPS, drift.STEPS_PER_CHECK = WINDOW, 1
    model = nn.Sequential(nn.ParameterDict({name: drawn(name, -1) for name in SHAPES}))
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return model, FlexDeMo(model, lr=0.01, **settings)


def take_step(model, optimizer, step, replica, dropped=False):
    for name, parameter in model[0].items():
        own = gradient(name, step, replica) * (torch.nan if dropped else 1)
        if isinstance(parameter, DTensor):
            own = distribute_tensor(own, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.grad = own
    optimizer.param_groups[0]["lr"] = 0.01 * 0.97**step  # so that steps of `sign` do not cancel
    optimizer.step()


def shared(model, optimizer):
    with optimizer.shared_weights():
        return dict(zip(model[0], wholes(model[0].values()), strict=True))


def train(settings, mesh, replica, dropped_at=None, resumes=False):
    (model, optimizer), history = build(settings, mesh), {}
    for step in range(STEPS):
        if step in (CHANGE, RESTED):
            history[step] = shared(model, optimizer)
        if resumes:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), FlexDeMo(model, lr=0.01, **settings)
            optimizer.load_state_dict(state)
        take_step(model, optimizer, step, replica, (step, replica) == (dropped_at, 1))
    optimizer.finish()
    return history | {STEPS: shared(model, optimizer), "metrics": optimizer.metrics()}


def train_all(kernel, shard_size, cases):
    dist.init_process_group("gloo")
    use_kernel(kernel)
    warnings.filterwarnings("error", "The replicas")
    mesh = init_device_mesh("cpu", (2, shard_size), mesh_dim_names=("r", "s"))["s"]
    return {case: train(METHODS[case[0]], mesh, rank() // shard_size, *case[1:]) for case in cases}


PLAIN = [(method,) for method in METHODS]
DROPPED = [("adaptive_demo", 0), ("adaptive_demo", 16)]
RESUMED = [("delayed, in stages", None, True), ("muon_demo", None, True)]


@pytest.fixture(scope="module")
def trained():
    return run(train_all, "cpu", 1, PLAIN + DROPPED + RESUMED, nodes=2)


def assert_masks_hold(results, names=SHAPES):
    history = results[0]
    for other in results:
        assert other["metrics"]["drift_repairs"] == 0
        assert all(torch.equal(other[STEPS][name], history[STEPS][name]) for name in SHAPES)
    for name in names:
        before, after = mask(name, 0), mask(name, STEPS)
        moved, moves = history[STEPS][name] != drawn(name, -1), history[STEPS][name] != history[RESTED][name]
        assert not (moved & ~before & ~after).any(), name
        assert not (moves & ~after).any(), name
        # Two rare rows, and so two of the columns' dead thirds, are never seen by both replicas.
        assert moves[after].float().mean() > 0.85, name


@pytest.mark.parametrize("case", PLAIN + DROPPED, ids=str)
def test_masked_weights_stay_put_or_come_to_rest_and_the_others_train(trained, case):
    assert_masks_hold([own[case] for own in trained])


@pytest.mark.parametrize("case", RESUMED, ids=str)
def test_a_resume_before_every_step_changes_nothing(trained, case):
    torch.testing.assert_close(trained[0][case][STEPS], trained[0][case[:1]][STEPS], atol=0, rtol=0)


def test_three_shards_mask_as_one_does(trained):
    results = run(train_all, "cpu", 3, PLAIN[1:2], nodes=2, per_node=3)
    assert_masks_hold([own[PLAIN[1]] for own in results])
    torch.testing.assert_close(results[0][PLAIN[1]][STEPS], trained[0][PLAIN[1]][STEPS], atol=0, rtol=0)
