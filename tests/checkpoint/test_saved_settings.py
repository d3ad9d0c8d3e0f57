"""Earlier releases chose `demo` for some settings. Their scripts name no method, and still resume with that one."""

from copy import deepcopy

import pytest
import torch
from accelerate import Accelerator
from processes import run
from resuming import model_with_dropout, train
from training import assert_identical, batch, weights

from hf_detonation import DetonationPlugin, FlexDeMo

SETTINGS = [{"replicator": "random"}, {"update": "sgd"}, {"momentum_decay": 0.99}, {"subtract": 0.5}]
SETTINGS += [{"sync_every": 1}, {"sync_every": 2, "delay": 1}]


@pytest.mark.quick
@pytest.mark.parametrize(("given", "own"), [*((each, {}) for each in SETTINGS), ({}, {"replicator": "full"})], ids=str)
def test_a_state_dict_of_demo_goes_on_exactly_where_no_method_is_named(given, own):
    def build(start, **method):
        first, second = (torch.nn.Parameter(each.clone()) for each in start)
        return [first, second], FlexDeMo([{"params": [first]}, {"params": [second], **own}], 0.1, **given, **method)

    def step(parameters, optimizer, seeds):
        for seed in seeds:
            for each in parameters:
                each.grad = torch.randn(each.shape, generator=torch.Generator().manual_seed(seed))
            optimizer.step()
        optimizer.finish()
        return [each.detach().clone() for each in parameters]

    saved = build([torch.zeros(70, 70)] * 2, method="demo")
    resumed = build(step(*saved, range(3)))
    resumed[1].load_state_dict(deepcopy(saved[1].state_dict()))
    assert all(map(torch.equal, step(*saved, range(3, 6)), step(*resumed, range(3, 6))))


def loop(steps, **given):
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), model_with_dropout(hidden_size=4)
    model, optimizer = accelerator.prepare(model, FlexDeMo(model, lr=0.01, momentum_decay=0.99, **given))
    if steps.start:
        accelerator.load_state("loop")
    for step in steps:
        accelerator.backward(model(**batch(2, 2 * step)).loss)
        optimizer.step(), optimizer.zero_grad()
        if step == 1:
            accelerator.save_state("loop")
    return weights(model)


def resume_without_the_method():
    pairs = [(loop(range(4), method="demo"), loop(range(2, 4)))]
    for given in ({"momentum_decay": 0.99}, {"overrides": {"ln_": {"replicator": "full"}}}):
        folder, short = next(iter(given)), {"max_steps": 4, "save_steps": 2}
        whole = train(folder, None, given | {"method": "demo"}, **short)
        resumed = train(folder, f"{folder}/checkpoint-2", given, **short)
        assert resumed.steps == [3, 4] and not resumed.said
        pairs.append((whole.weights, resumed.weights))
    return pairs


def test_a_loop_and_a_trainer_go_on_exactly_where_no_method_is_named():
    for pair in run(resume_without_the_method)[0]:
        assert_identical(pair)
