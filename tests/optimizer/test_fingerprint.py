"""The fingerprints that guard against drift, against another base model, and against a script's edits of a guess."""

import itertools
import random
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from open_runs import node, run_open
from processes import run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from hf_detonation import FlexDeMo
from hf_detonation.distributed.channel import Channel
from hf_detonation.distributed.parameters import local
from hf_detonation.optimizer.exchange import drift
from hf_detonation.optimizer.state import frozen

# One is longer than the part that is summed at once, and one has fewer rows than a node has processes.
SHAPES = [(), (1,), (7,), (2, 1021), (64, 64), (5, 3, 8), (260, 256)]


def build(method="demo"):
    """Gives a model whose scalar stays whole in every process, and its optimizer."""
    torch.manual_seed(0)
    model = nn.Sequential()
    for number, shape in enumerate(SHAPES):
        model.register_parameter(f"p{number}", nn.Parameter(torch.randn(shape)))
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), ignored_params={model.p0})
    return model, FlexDeMo(model, lr=0.0, method=method)


def take_step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()


def fingerprint(optimizer):
    schedule = optimizer.controls.schedule
    return drift.fingerprint_of(schedule.params, schedule.link.member)


@contextmanager
def flipped(*places):
    """Each place is a tensor, an index in it, and a bit."""

    def flip():
        for tensor, index, bit in places:
            tensor.detach().view(-1).numpy().view("uint32")[index] ^= 1 << bit

    flip()
    yield
    flip()


@pytest.fixture
def alone():
    """Gives the tensors that replicas share, and a function for their fingerprint."""
    model, optimizer = build("dense")
    take_step(model, optimizer)
    params = optimizer.controls.schedule.params
    tensors = [tensor for param in params for tensor in param.shared_tensors()]
    assert len(tensors) == 3 * len(SHAPES)  # with AdamW's moments
    return tensors, lambda: drift.fingerprint_of(params, Channel(None, ""))


@pytest.mark.quick
def test_a_flip_of_any_bit_at_any_place_gives_another_fingerprint(alone):
    (tensors, measure), chance = alone, random.Random(0)
    right = measure()
    for tensor, bit in itertools.product(tensors, range(32)):
        index = [0, tensor.numel() - 1, chance.randrange(tensor.numel())][chance.randrange(3)]
        with flipped((tensor, index, bit)):
            assert measure() != right, (tensor.shape, index, bit)
    assert measure() == right


@pytest.mark.quick
def test_flips_do_not_cancel_and_moved_entries_show(alone):
    tensors, measure = alone
    right, (square, its_moment), large = measure(), tensors[12:14], tensors[18]
    for bit in range(32):
        # Neighbours, one column, the corners of a rectangle, and the same place of two parts.
        for indices in ((0, 1), (3, 259), (0, 2, 512, 514), (9, 9 + (1 << 16))):
            with flipped(*((large, index, bit) for index in indices)):
                assert measure() != right, (indices, bit)
        with flipped((square, 5, bit), (its_moment, 5, bit)):
            assert measure() != right, bit
    for tensor in (each for each in tensors if each.numel() > 1):
        kept = tensor.clone()
        swapped = kept.flatten().index_copy(0, torch.tensor([0, 1]), kept.flatten()[[1, 0]]).view_as(kept)
        for changed in (swapped, -kept, 2 * kept, kept.flip(0), kept.roll(1, -1)):
            tensor.copy_(changed)
            assert measure() != right, tensor.shape
        tensor.copy_(kept)
    kept = square.clone()
    square.copy_(its_moment), its_moment.copy_(kept)
    assert measure() != right


def flip_in_an_open_run():
    """Node 0 has three processes, whose last gets each flip."""
    drift.STEPS_PER_CHECK = 1
    if node() == 0:
        dist.init_process_group("gloo")
    model, optimizer = build()
    take_step(model, optimizer)
    is_victim, found = node() == 0 and dist.get_rank() == 2, [fingerprint(optimizer)]
    for parameter, bit in itertools.product((model.p0, model.p4), range(32)):
        with flipped(*[(local(parameter), -1, bit)] * is_victim):
            found.append(fingerprint(optimizer))
    for parameter in (model.p0, model.p6):
        if is_victim:
            local(parameter).view(-1)[-1].neg_()
        take_step(model, optimizer)
    repairs = optimizer.metrics()["drift_repairs"]
    optimizer.finish()
    return found, repairs, [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]


@pytest.mark.filterwarnings("ignore:The replicas had drifted")
def test_unequal_nodes_have_a_launchers_fingerprint_and_repair_a_flipped_sign():
    model, optimizer = build()
    take_step(model, optimizer)
    right, results = fingerprint(optimizer), run_open(flip_in_an_open_run, sizes=[3, 1, 1])
    for process, ((first, *later), repairs, weights) in enumerate(results):
        assert first == right and [each != right for each in later] == [process < 3] * 64
        assert repairs >= 1 and all(map(torch.equal, weights, model.parameters()))


def fingerprint_a_base():
    dist.init_process_group("gloo")
    model, _ = build()
    return frozen.fingerprint_frozen(list(model.parameters()), Channel(dist.group.WORLD, ""))


def test_a_base_with_reordered_rows_is_another_and_a_saved_plain_sum_still_matches():
    base, replica = [each.detach() for each in build()[0].parameters()], Channel(None, "")
    found = frozen.fingerprint_frozen(base, replica)
    assert found == frozen.fingerprint_frozen([each.bfloat16() for each in base], replica)
    assert run(fingerprint_a_base, per_node=3) == [found] * 3
    reordered = frozen.fingerprint_frozen([each.flip(0) for each in base[2:]], replica)
    assert not any(map(frozen.frozen_matches, found[2:], reordered))
    released = [int(each.bfloat16().view(torch.int16).sum()) for each in base]
    assert min(released) < 0 < max(released) and all(map(frozen.frozen_matches, released, found))
    assert not any(frozen.frozen_matches(old + 1, new) for old, new in zip(released, found, strict=True))


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(4, 128), (64, 64), (512, 1021)])
@pytest.mark.parametrize("edit", [torch.neg, lambda own: own / 2, lambda own: own.flip(0), lambda own: own.roll(1)])
def test_an_edit_that_keeps_the_sum_of_a_guesss_bits_is_not_lost(shape, edit):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(shape))
    optimizer = FlexDeMo([weight], lr=0.01, delay=1)
    take_step(nn.ParameterList([weight]), optimizer)
    edited = edit(weight.detach())
    weight.data.copy_(edited)
    with pytest.warns(UserWarning, match="changed while this replica looked ahead"):
        optimizer.finish()
    torch.testing.assert_close(weight.detach(), edited, atol=0.1, rtol=0)  # one step of about 0.01 was in flight
