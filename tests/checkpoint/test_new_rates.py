"""A run that changes its method takes the script's learning rate, at the saved place in the schedule."""

import warnings

import pytest
import transformers
from accelerate import Accelerator
from processes import attempt, run
from resuming import OnEvents, model_with_dropout, train
from torch.optim import lr_scheduler
from training import assert_identical, assert_trained, batch

from hf_detonation import DetonationPlugin, FlexDeMo

MUON = {"method": "muon_demo", "sync_every": 2}


def train_and_watch(output, resume, settings, lr):
    rates = []
    watcher = OnEvents(pre_optimizer_step=lambda state, optimizer, **_: rates.append(optimizer.param_groups[0]["lr"]))
    result = train(output, resume, settings, [watcher], learning_rate=lr, max_steps=6, save_steps=2)
    result.rates = rates
    return result


def change_in_the_trainer():
    first = train_and_watch("first", None, {}, 1e-3)
    changed = train_and_watch("changed", "first/checkpoint-2", MUON, 8e-3)
    again = train_and_watch("again", "changed/checkpoint-4", MUON, 8e-3)
    kept = train_and_watch("kept", "first/checkpoint-2", {"method": "adaptive_demo"}, 8e-3)
    return first, changed, again, kept, attempt(train_and_watch, "delayed", "first/checkpoint-2", {"delay": 1}, 1e-3)


def test_the_trainer_takes_a_new_rate_with_a_new_method_only():
    (first, changed, again, kept, delayed), (_, other, *_) = run(change_in_the_trainer, nodes=2)
    assert changed.rates == pytest.approx([8 * rate for rate in first.rates[2:]]) and min(changed.rates) > 0
    assert "takes this script's learning rate" in changed.said and "saved value holds" not in changed.said
    assert_trained(first.weights, [changed.weights, other.weights, again.weights])
    assert not again.said
    assert kept.rates == first.rates[2:] and "saved value holds" in kept.said
    assert_identical([first.weights, kept.weights])
    assert "delay is 0; here it is 1" in delayed.message


SCHEDULERS = {
    "none": lambda optimizer, lr: None,
    "linear": lambda optimizer, lr: transformers.get_linear_schedule_with_warmup(optimizer, 1, 6),
    "cosine": lambda optimizer, lr: lr_scheduler.CosineAnnealingLR(optimizer, 6),
    "one cycle": lambda optimizer, lr: lr_scheduler.OneCycleLR(optimizer, 3 * lr, 6, cycle_momentum=False),
    "in sequence": lambda optimizer, lr: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.ConstantLR(optimizer, 0.5), lr_scheduler.CosineAnnealingLR(optimizer, 3)], [3]
    ),
}


def loop(name, method, lr, head_lr, resume=False):
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), model_with_dropout(hidden_size=4)
    head, *body = model.parameters()
    optimizer = FlexDeMo([{"params": body}, {"params": [head], "lr": head_lr}], lr=lr, method=method)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, SCHEDULERS[name](optimizer, lr))
    if resume:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            accelerator.load_state(f"{name}-demo")
        assert not any("saved value holds" in str(each.message) for each in caught)
    rates = []
    for step in range(2 * resume, 5):
        accelerator.backward(model(**batch(2)).loss)
        rates += [group["lr"] for group in optimizer.param_groups]
        optimizer.step(), optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        if step == 1:
            accelerator.save_state(f"{name}-{method}")
    return rates


def change_in_a_loop(name):
    loop(name, "demo", 4e-3, 8e-3)
    return loop(name, "adaptive_demo", 1e-3, 5e-4), loop(name, "adaptive_demo", 1e-3, 5e-4, resume=True)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_loop_goes_on_at_the_rates_that_the_new_script_would_have_reached(name):
    ((from_the_start, resumed),) = run(change_in_a_loop, name)
    assert resumed == pytest.approx(from_the_start[4:]) and min(resumed) > 0
