"""Merging in stages on real processes. `test_methods.py` holds it to the equations."""

import time
from itertools import count

import pytest
import torch
import torch.distributed as dist
from open_runs import node, run_open
from processes import assert_all_refuse, rank, run
from torch import nn
from training import assert_identical, assert_trained, weights

from hf_detonation import FlexDeMo


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 256))


def take_steps(model, optimizer, steps):
    losses = []
    for step in steps:
        inputs = torch.randn(32, 256, generator=torch.Generator().manual_seed(100 * step + node()))
        losses.append((model(inputs) - inputs).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def train(is_open, settings):
    if not is_open:
        dist.init_process_group("gloo")
    model = new_model()
    optimizer = FlexDeMo(model, 3e-3, **settings)
    losses = take_steps(model, optimizer, range(8))
    optimizer.finish()
    predicted = optimizer._engine.meter.predicted_bytes_per_step
    return {"weights": weights(model), "losses": losses, "predicted": predicted, **optimizer.metrics()}


def test_eight_replicas_choose_stages_and_send_under_three_payloads_in_either_kind_of_run():
    payload = run(train, False, {"delay": 1}, nodes=2)[0]["bytes_per_step"]
    launched, opened = run(train, False, {"delay": 1}, nodes=8), run_open(train, True, {"delay": 1}, sizes=[1] * 8)
    assert_trained(weights(new_model()), [each["weights"] for each in (*launched, *opened)])
    for each in (*launched, *opened):
        assert each["losses"][-1] < 0.9 * each["losses"][0] and not each["drift_repairs"]
        assert each["bytes_per_step"] == pytest.approx(each["predicted"], rel=0.01)  # a fingerprint ends the run
        assert payload < each["bytes_per_step"] < 3 * payload


def test_large_payloads_travel_pair_by_pair_to_the_same_end():
    settings = {"topk": 512, "value_bits": 32, "delay": 1, "merge_in_stages": False}
    launched, opened = run(train, False, settings, nodes=3), run_open(train, True, settings, sizes=[1] * 3)
    assert launched[0]["bytes_per_step"] == launched[0]["predicted"] > 2 << 16
    assert_trained(weights(new_model()), [each["weights"] for each in (*launched, *opened)])


def stop_and_go_on():
    dist.init_process_group("gloo")
    results = []
    for kept in (None, True, False):
        model = new_model()
        optimizer = FlexDeMo(model, 3e-3, merge_in_stages=True)
        take_steps(model, optimizer, range(3))
        if kept is not None:
            state = optimizer.state_dict()
            optimizer = FlexDeMo(model, 3e-3, merge_in_stages=True)
            optimizer.load_state_dict(state if kept else state | {"errors": {}})
            assert optimizer.state_dict()["errors"].keys() == (state["errors"].keys() if kept else set())
        take_steps(model, optimizer, range(3, 5))
        results.append(torch.cat([each.flatten() for each in weights(model).values()]))
    return results


def test_the_error_memory_is_part_of_the_state():
    for straight, resumed, without in run(stop_and_go_on, nodes=3):
        assert torch.equal(straight, resumed) and not torch.equal(straight, without)


def sleep_after_a_step():
    dist.init_process_group("gloo")
    model = new_model()
    optimizer = FlexDeMo(model, 3e-3, merge_in_stages=True, delay=1)
    take_steps(model, optimizer, range(2))
    while not optimizer.controls.schedule.arrived_pending():
        time.sleep(0.01)
    optimizer.finish()


def test_both_stages_of_a_delayed_exchange_pass_while_the_script_does_other_work():
    run(sleep_after_a_step, nodes=3, timeout=60)


def lose_a_replica():
    dist.init_process_group("gloo")
    model = new_model()
    optimizer = FlexDeMo(model, 3e-3, merge_in_stages=True, timeout_seconds=3)
    take_steps(model, optimizer, range(2))
    if rank() == 2:
        optimizer.controls.schedule.exchanges[0].mergers[0].merge = lambda *_: time.sleep(5) or 1 / 0
    take_steps(model, optimizer, [2])


def test_an_owner_that_fails_between_the_stages_is_not_waited_for_forever():
    *others, owner = run(lose_a_replica, nodes=3, may_fail=True)
    assert_all_refuse(others, "No answer from the other nodes", kind="RuntimeError")
    assert owner.kind == "ZeroDivisionError"


def damage_a_part():
    dist.init_process_group("gloo")
    model = new_model()
    optimizer = FlexDeMo(model, 3e-3, merge_in_stages=True, delay=2)
    take_steps(model, optimizer, range(2))
    optimizer.finish()
    merger, before = optimizer.controls.schedule.exchanges[0].mergers[0], weights(model)
    merge, calls = merger.merge, count()
    merger.merge = lambda *args: merge(*args) if next(calls) or rank() else 1 / 0
    with pytest.raises(RuntimeError if rank() else ZeroDivisionError, match=r"replica 0|zero"):
        take_steps(model, optimizer, range(2, 5))
    dist.barrier()
    with optimizer.shared_weights():
        assert_identical([before, weights(model)])


def test_a_result_that_an_owner_fails_to_make_is_not_replaced_by_its_next():
    run(damage_a_part, nodes=2)


def train_another_layer():
    dist.init_process_group("gloo")
    results = []
    for forget in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256).requires_grad_(False))
        optimizer = FlexDeMo(model, 3e-3, merge_in_stages=True)
        take_steps(model, optimizer, range(3))
        model[0].requires_grad_(False), model[1].requires_grad_(True)
        if forget:
            optimizer._engine.errors.clear()
        take_steps(model, optimizer, [3])
        results.append(weights(model))
    assert_identical(results)


def test_one_layers_error_memory_never_reaches_another():
    run(train_another_layer, nodes=2)


def choose_differently():
    dist.init_process_group("gloo")
    model = new_model()
    take_steps(model, FlexDeMo(model, 3e-3, merge_in_stages=bool(rank())), [0])


def test_replicas_that_choose_differently_are_told():
    assert_all_refuse(run(choose_differently, nodes=2, may_fail=True), "merge_in_stages")
