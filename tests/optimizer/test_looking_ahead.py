"""While a replica looks ahead, what a script does to its model and its optimizer is not lost."""

import copy
import warnings
from dataclasses import asdict

import pytest
import resuming
import torch
import torch.distributed as dist
from processes import run
from torch import nn
from training import assert_identical

from hf_detonation import DetonationConfig, FlexDeMo
from hf_detonation.optimizer.share import Share

pytestmark = pytest.mark.quick


def build(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 3))
    return model, FlexDeMo(model, lr=0.01, **{"delay": 2} | settings)


def train(model, optimizer, steps):
    for step in steps:
        model.train()(torch.randn(8, 70, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()


def resumed(model, optimizer, **settings):
    twin, twins = build(**settings)
    twin.load_state_dict(model.state_dict())
    twins.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return twin, twins


def test_an_edit_between_steps_reaches_the_shared_weights_and_no_other_entry():
    (model, optimizer), (twin, twins) = build(), build()
    train(model, optimizer, range(5)), train(twin, twins, range(5))
    model[0].weight.data[:9] = 0
    with twins.shared_weights():
        twin[0].weight.data[:9] = 0
    with pytest.warns(UserWarning, match="changed while this replica looked ahead"):
        optimizer.finish()
    twins.finish()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert model[0].weight[:9].abs().mean() < 0.3 * model[0].weight[9:].abs().mean()


def test_weights_that_are_swapped_in_are_evaluated_and_leave_no_trace():
    (model, optimizer), (twin, twins), (average, _) = build(), build(), build()
    train(model, optimizer, range(5)), train(twin, twins, range(5))
    kept = copy.deepcopy(model.state_dict())
    model.load_state_dict(average.state_dict())
    with torch.no_grad():
        assert torch.equal(model.eval()(torch.ones(70)), average(torch.ones(70)))
    model.load_state_dict(kept)
    optimizer.finish(), twins.finish()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("when", ["before the save", "after loading"])
def test_an_edit_next_to_a_resume_is_kept(when):
    first = build()
    train(*first, range(5))
    if when == "before the save":
        nn.init.constant_(first[0][1].weight, 5)
    model, optimizer = resumed(*first)
    if when == "after loading":
        nn.init.constant_(model[1].weight, 5)
    with pytest.warns(UserWarning, match="changed while this replica looked ahead"):
        optimizer.finish()
    assert (model[1].weight - 5).abs().max() < 0.5


def prune_and_resume():
    def prune(state, model, **_):
        model.transformer.h[0].mlp.c_fc.weight.data.mul_(0.5)

    starts = None, "out/checkpoint-5"
    return [resuming.train("out", start, {"delay": 1}, [resuming.OnEvents(step_end=prune)]) for start in starts]


def test_a_callback_that_edits_weights_resumes_exactly():
    for whole, again in run(prune_and_resume, per_node=2):
        assert again.steps == whole.steps[5:] and "changed while this replica looked ahead" in whole.said
        assert_identical([whole.weights, again.weights])


@pytest.mark.parametrize("settings", [{}, {"method": "demo"}, {"method": "sparseloco", "sync_every": 4}], ids=str)
def test_evaluating_and_freezing_right_after_a_resume_do_what_they_did_in_the_run(settings):
    first = build(**settings)
    train(*first, range(5))
    results = []
    for model, optimizer in (first, resumed(*first, **settings)):
        with torch.no_grad():
            output = model.eval()(torch.ones(70))
        model[0].weight.requires_grad = False
        train(model, optimizer, range(5, 7))
        optimizer.finish()
        results.append((output, model.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_state_of_another_method_gives_only_its_rates():
    model, optimizer = build(method="demo", delay=0)
    train(model, optimizer, range(2))
    optimizer.param_groups[0]["lr"] = 0.003
    with pytest.warns(UserWarning, match="has method='demo'"):
        twin, twins = resumed(model, optimizer, method="adaptive_demo", delay=0)
    train(twin, twins, range(1))
    assert twins.param_groups[0]["lr"] == 0.003 and twins.state[twin[0].weight]["step"] == 1


def test_a_state_of_demo_from_before_its_first_step_loads_into_the_default():
    model, optimizer = resumed(*build(method="demo", delay=0), delay=0)
    train(model, optimizer, range(1))
    assert optimizer.state[model[0].weight]["scales"].any()


def test_the_fields_of_an_empty_config_do_not_ask_for_another_method():
    first = build(method="demo", delay=0)
    train(*first, range(2))
    model, optimizer = resumed(*first, **{k: v for k, v in asdict(DetonationConfig(delay=0)).items() if v is not None})
    assert optimizer.state_dict()["owner"]["method"] == "demo" and optimizer.state[model[0].weight]["step"] == 2


def descend_a_bowl(**settings):
    """Every replica's gradient is the weight plus much noise of its own. Gives its size, and the run's warnings."""
    torch.manual_seed(dist.get_rank())
    weight = nn.Parameter(torch.ones(32, 32))
    optimizer = FlexDeMo([weight], lr=0.05, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(40):
            weight.grad = weight.detach() + torch.randn(32, 32)
            optimizer.step()
    optimizer.finish()
    return weight.square().mean().sqrt().item(), [str(each.message) for each in caught]


def descend_each_way():
    dist.init_process_group("gloo")
    local = {"method": "muon_demo", "update": "sgd", "sync_every": 2, "topk": 4096, "value_bits": 32}
    ways = {"delay": 1}, local, local | {"delay": 1}, local | {"delay": 1, "look_ahead": False}
    return [descend_a_bowl(merge_in_stages=False, **each) for each in ways]


def test_among_many_replicas_a_delay_needs_local_steps_that_look_ahead():
    (_, (said,)), (undelayed, _), (ahead, silence), (halfway, _) = run(descend_each_way, nodes=9)[0]
    assert "hf-detonation plan" in said and not silence
    assert undelayed < 0.3 and ahead < 1.2 * undelayed and halfway > 1.2 * ahead


def change_shares_amid_an_exchange():
    """The last step has no gradient of its own, so it must end at the anchor."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    weight, distances = nn.Parameter(torch.ones(32, 32)), []
    optimizer = FlexDeMo([weight], lr=0.01, method="muon_demo", update="sgd", sync_every=2, delay=1)
    for step, share in enumerate([0.5, 0.5, 0.7, 0.7, 0.1]):
        weight.grad = torch.randn(32, 32) * (step < 4)
        optimizer.controls.set_share(Share(1 - share if dist.get_rank() else share))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.step()
        distances.append((weight - optimizer.state[weight]["anchor"]).norm().item())
    optimizer.finish()
    return distances


def test_local_steps_take_back_the_guess_that_they_made():
    for *_, guess, left in run(change_shares_amid_an_exchange, nodes=2):
        assert guess > 0.1 and left < 1e-4 * guess
