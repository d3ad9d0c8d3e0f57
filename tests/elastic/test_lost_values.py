"""What a node that dies takes with it: no other node's values stand in for its own, and its rows are counted."""

import os
import re
import signal

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from cluster import Cluster
from cluster_scripts import assert_one_model, play, small_model
from open_runs import node
from torch.utils.data import DataLoader
from training import rows, weights

from hf_detonation import DetonationPlugin, FlexDeMo


def die():
    os.killpg(0, signal.SIGKILL)


def prepared(**settings):
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), small_model()
    return accelerator, *accelerator.prepare(model, FlexDeMo(model, lr=3e-3, **settings), DataLoader(rows(120), 2))


def gather_as_a_node_dies():
    accelerator, model, optimizer, loader = prepared()
    held_out, own, evaluated = accelerator.prepare(DataLoader(range(11), 2)), accelerator.process_index + 1, []
    for _, batch in zip(range(2), loader, strict=False):
        accelerator.backward(model(**batch).loss)
        optimizer.step(), optimizer.zero_grad()
    for number, batch in enumerate(held_out):
        if number and node() == 0:
            die()
        evaluated += accelerator.gather_for_metrics(batch).tolist()
    seen = {how: accelerator.reduce(torch.tensor(float(own)), how).item() for how in ("sum", "mean")}
    seen |= {"gathered": accelerator.gather(torch.tensor(own)).tolist(), "objects": gather_object([own])}
    seen |= {"padded": len(accelerator.pad_across_processes(torch.ones(9 - own))), "evaluated": evaluated}
    optimizer.finish()
    return {"weights": weights(model), "seen": seen, "processes": accelerator.num_processes}


def survive(script, *args):
    with Cluster(script, *args, places=3) as cluster:
        _, *others = cluster.found(1, 1, 1)
        results = [each for own in others for each in own.results()]
        return results, [int(each) for each in re.findall(r"was lost .* and (\d+) rows", others[0].log)]


def test_gathers_give_the_survivors_values_alone():
    results, _ = play(survive, gather_as_a_node_dies)
    assert_one_model(results)
    evaluated = [0, 1, 2, 3, 4, 5, 8, 9, 10]  # the dead node had 6 and 7, and a 0 filled the last batch up
    seen = {"sum": 5, "mean": 2.5, "gathered": [2, 3], "objects": [2, 3], "padded": 7, "evaluated": evaluated}
    assert [(own["seen"], own["processes"]) for own in results] == [(seen, 2)] * 2


def die_in_step(step, settings):
    accelerator, model, optimizer, loader = prepared(**settings)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        if optimizer.steps() + 1 == step and node() == 0:
            accelerator.wait_for_everyone()  # all that it has sent has arrived by now
            die()
        if optimizer.steps() + 1 == step:
            accelerator.wait_for_everyone()
        optimizer.step(), optimizer.zero_grad()
    optimizer.finish()
    return {"weights": weights(model)}


@pytest.mark.parametrize(("step", "lost_steps"), [(10, 5), (7, 2)])
def test_a_node_that_is_lost_amid_local_steps_costs_its_rows_since_the_last_exchange(step, lost_steps):
    results, lost = play(survive, die_in_step, step, {"method": "diloco", "sync_every": 5})
    assert_one_model(results)
    assert lost == [2 * lost_steps]
