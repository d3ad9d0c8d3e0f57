"""All processes take the main one's buffers, at no cost for those that they hold alike."""

import os
import time

import cluster
import pytest
import torch
from accelerate import Accelerator
from cluster_scripts import play
from open_runs import run_open
from processes import rank, run
from stateful import CONSTANT_BYTES, Stateful, samples, state_of
from torch.utils.data import default_collate
from training import assert_identical, assert_trained, weights

from hf_detonation import DetonationPlugin, FlexDeMo
from hf_detonation.optimizer.model.model_buffers import ModelBuffers
from hf_detonation.optimizer.share import Share

pytestmark = pytest.mark.usefixtures("reused_workers")

STEPS = 12
ALIKE = ("passes", "norm.num_batches_tracked")
"""These change, but never differ, and so never travel."""
# With the steps after which all hold what the main process had, and how many steps before that was.
SCHEDULES = {
    "at once": ({}, range(STEPS), 0),
    "summed": ({"method": "dense"}, range(STEPS), 0),
    "in stages": ({"merge_in_stages": True}, range(STEPS), 0),
    "delayed": ({"delay": 2}, range(9, STEPS), 2),
    "local steps": ({"method": "diloco", "sync_every": 4}, (3, 7, 11), 0),
    "streaming": ({"method": "streaming_diloco", "sync_every": 2, "fragments": 2, "delay": 1}, (9, 11), 1),
}


def connect(prepared=False):
    if not (prepared or torch.distributed.is_initialized()):
        torch.distributed.init_process_group("gloo")


def loop(settings, prepared, main_rests=False, **options):
    connect(prepared)
    model, number = Stateful(**options), rank()
    optimizer = flexdemo = FlexDeMo(model, lr=3e-2, **settings)
    if prepared:
        accelerator = Accelerator(fsdp_plugin=DetonationPlugin(), cpu=True)
        (model, optimizer), number = accelerator.prepare(model, optimizer), accelerator.process_index
    found = {key: [] for key in ("own", "shown", "losses", "bytes", "true bytes", "compared")}
    for step in range(STEPS):
        loss = model(**default_collate(samples(16, 100 * number + step % 4)))["loss"]
        loss.backward()
        with torch.no_grad():
            model.frozen.mul_(0.5).add_(number + step if model.changing else 0)
        found["own"].append(state_of(model))
        before = flexdemo._engine.topology.link.bytes_sent if step else 0
        if main_rests and step:  # as a Trainer that divides the rows tells it
            link = flexdemo._engine.topology.link
            flexdemo.controls.set_share(Share(link.index, None, dict(zip(link.identities(), (0, 1), strict=True))))
        optimizer.step(), optimizer.zero_grad()
        with optimizer.shared_weights():
            found["shown"].append(state_of(model))
        found["losses"].append(loss.item())
        found["bytes"].append(optimizer.metrics()["bytes_sent"])
        found["true bytes"].append(flexdemo._engine.topology.link.bytes_sent - before)
    found["saving"] = optimizer.metrics()["saving_over_dense"]
    model.rare += number == 1
    optimizer.finish()
    return found | {"last": state_of(model), "weights": weights(model)}


def loops(names, prepared):
    return {name: loop(SCHEDULES[name][0], prepared) for name in names}


def check(results):
    for name in results[0]:
        (_, steps, lag), (main, *_) = SCHEDULES[name], (everyone := [each[name] for each in results])
        for step in steps:
            expected = main["own"][step - lag] | {name: main["own"][step][name] for name in ALIKE}
            assert_identical([expected, *(each["shown"][step] for each in everyone)])
        assert_identical([main["own"][-1], *(each["last"] for each in everyone)])
        assert all(each.any() for each in main["last"].values()) and main["last"]["passes"] == STEPS
        assert_trained(weights(Stateful()), [each["weights"] for each in everyone])
        assert sum(main["losses"][-3:]) < sum(main["losses"][:3]), name


def test_an_optimizer_that_is_given_a_model_shares_its_buffers():
    check(run(loops, list(SCHEDULES), False, nodes=3))


def test_the_processes_of_sharded_nodes_share_them():
    check(run(loops, ["delayed", "local steps"], True, nodes=2, per_node=2))


def loops_of_open_run():
    return loops(["at once", "delayed"], True), loop({}, True, main_rests=True)


def test_unequal_nodes_of_an_open_run_share_them_also_while_the_main_node_has_no_rows():
    results, resting = zip(*run_open(loops_of_open_run, sizes=[2, 1]), strict=True)
    check(results)
    for step in range(1, STEPS):
        assert_identical([resting[2]["own"][step], *(each["shown"][step] for each in resting)])


def loop_in_cluster(settings):
    """Its journal has the buffers in place of the weights."""
    model = Stateful(mask=False)
    model.late = torch.zeros(7)
    optimizer = FlexDeMo(model, lr=1e-2, **settings)
    while optimizer.steps() < cluster.last_step():
        model(**default_collate(samples(16, os.getpid() + optimizer.steps())))["loss"].backward()
        optimizer.step(), optimizer.zero_grad()
        with optimizer.shared_weights():
            cluster.note(optimizer.steps(), [each.float() for each in state_of(model).values()])
        time.sleep(0.02)
    optimizer.finish()
    return weights(model) | state_of(model), optimizer.steps()


def change_the_main_node(settings):
    with cluster.Cluster(loop_in_cluster, settings, places=3) as nodes:
        a, b = nodes.found(1, 1)
        nodes.go_on(a, b, steps=6)
        c = nodes.start("c")
        nodes.go_on(a, b, c)
        a.kill()
        nodes.go_on(b, c, steps=4)
        return nodes.finish(b, c), [{own["step"]: own["weights"] for own in each.journal} for each in (a, b, c)]


def test_a_node_that_joins_gets_them_and_the_next_main_node_sends_them():
    results, (a, b, c) = play(change_the_main_node, {})
    assert_identical([state for state, _ in results])
    assert all(a[step] == b[step] == c.get(step, a[step]) for step in a)
    # Nothing comes in the step in which the main node dies, nor in the next, after which the others let it go.
    assert sum(b[step] != c[step] for step in c) <= 2 and len(set(c.values())) == len(c)


def costs():
    return [loop({}, False, **each) for each in ({"mask": False, "changing": False}, {"changing": False}, {})]


def test_only_buffers_that_differ_cost_bytes():
    (none, constant, changing), (_, _, others), _ = run(costs, nodes=3)
    payload = none["bytes"][0]
    assert none["bytes"] == constant["bytes"] == [payload * step for step in range(1, STEPS + 1)]
    # Each has a byte that says that it is there.
    sent = 2 * sum(each.nbytes + 1 for name, each in changing["last"].items() if name not in ALIKE)
    for own, extra in ((changing, sent), (others, 0)):
        steps = [after - before for before, after in zip(own["bytes"], own["bytes"][1:], strict=False)]
        assert steps == own["true bytes"][1:] and own["bytes"][-1] < CONSTANT_BYTES
        # A comparison would add bytes, so in these steps there was no further round trip.
        assert steps[-4:] == [payload + extra] * 4
    assert changing["saving"] < others["saving"]


def change_once():
    connect()
    model = torch.nn.Linear(3, 3)
    model.register_buffer("table", torch.zeros(100_000))
    optimizer, sent = FlexDeMo(model, lr=1e-2), []
    for step in range(7):
        model(torch.randn(2, 3)).sum().backward()
        if step == 2:
            model.table.data[rank()] = 1
        optimizer.step()
        sent.append(optimizer.metrics()["bytes_sent"] - sum(sent))
    return model.table.nonzero().tolist(), sent


def test_a_large_buffer_that_stops_changing_stops_travelling():
    results = run(change_once, nodes=3)
    assert [changed for changed, _ in results] == [[[0]]] * 3
    sent = results[0][1]
    assert sent[2] > 400_000 and sent[4:] == sent[:1] * 3


def test_what_a_pass_does_to_buffers_can_be_undone():
    model = Stateful(always=True).eval()
    model.passes += 2
    before = state_of(model)
    with ModelBuffers([model]).kept():
        model(**default_collate(samples(4)))
        model.register_buffer("new", torch.ones(1))
        assert model.late is not None and model.cache.length == len(model.cache.table) > 0
    assert_identical([before, state_of(model)])
    assert model.late is None and not hasattr(model, "new") and model.cache.length == len(model.cache.table) == 0


def loop_with_two_models():
    accelerator, models = Accelerator(fsdp_plugin=DetonationPlugin(), cpu=True), [torch.nn.BatchNorm1d(3) for _ in "ab"]
    optimizer = FlexDeMo([each for model in models for each in model.parameters()], lr=1e-2)
    optimizer, *models = accelerator.prepare(optimizer, *models)
    accelerator.backward(sum(model(torch.randn(4, 3) + rank()).square().sum() for model in models))
    before = [model.running_mean.tolist() for model in models]
    optimizer.step()
    return before, [model.running_mean.tolist() for model in models]


def test_all_prepared_models_of_an_optimizer_share_them():
    results = run(loop_with_two_models, nodes=2, per_node=2)
    assert results[0][0] != results[2][0] and all(after == results[0][0] for _, after in results)
