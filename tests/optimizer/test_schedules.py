"""The methods on real models and real text, through the Trainer and in a plain loop."""

import gc
import warnings

import pytest
import torch
from accelerate import Accelerator
from processes import assert_all_refuse, rank, run
from torch import nn
from training import arguments, assert_identical, assert_trained, batch, language_model, rows, weights
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer, FlexDeMo
from hf_detonation.cli import main
from hf_detonation.optimizer.schedules.schedule import split_evenly

pytestmark = pytest.mark.usefixtures("reused_workers")

LOCAL = {"sync_every": 5}
METHODS = {
    **{name: {"method": "demo", "replicator": name, "rate": 1 / 4} for name in ("random", "striding", "slicing")},
    "topk": {"method": "demo", "replicator": "topk", "topk": 512},
    "adaptive_demo, delayed": {"delay": 1},
    "demo, delayed": {"method": "demo", "delay": 1},
    "muon_demo": {"method": "muon_demo", **LOCAL},
    "demo with muon": {"method": "demo", "update": "muon"},
    "demo with sign_adamw": {"method": "demo", "update": "sign_adamw"},
    "demo with local steps": {"method": "demo", "topk": 512, **LOCAL},
    **{name: {"method": name, **LOCAL} for name in ("diloco", "streaming_diloco", "sparseloco")},
    **{
        f"{name} with muon": {"method": name, "update": "muon", **LOCAL}
        for name in ("diloco", "streaming_diloco", "sparseloco")
    },
}


def new_trainer(settings, callbacks=None, **changes):
    data = {"train_dataset": rows(400), "eval_dataset": rows(32, 2000), "callbacks": callbacks}
    args = arguments(per_device_eval_batch_size=8, **changes)
    return DetonationTrainer(language_model(), args, detonation=DetonationConfig(**settings), **data)


def train_each_method():
    results = {}
    for name, settings in METHODS.items():
        trainer = new_trainer(settings, max_steps=17, learning_rate=5e-3, lr_scheduler_type="constant")
        before = trainer.evaluate()["eval_loss"]
        metrics = trainer.train().metrics
        results[name] = weights(trainer.model), before - trainer.evaluate()["eval_loss"], metrics["saving_over_dense"]
    return results


@pytest.fixture(scope="module")
def trained():
    return run(train_each_method, nodes=2, per_node=2, timeout=280)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_lowers_held_out_loss(trained, method):
    everyone, gains, savings = zip(*(result[method] for result in trained), strict=True)
    assert_trained(weights(language_model()), everyone)
    assert gains[0] > 0.3 and savings[0] > 3


class Watch(TrainerCallback):
    def __init__(self, stop_at=None):
        self.stop_at, self.own, self.evaluated = stop_at, {}, {}

    def on_step_end(self, args, state, control, model, **kwargs):
        self.own[state.global_step] = weights(model)
        control.should_training_stop |= state.global_step == self.stop_at

    def on_prediction_step(self, args, state, control, model, **kwargs):
        self.evaluated[state.global_step] = weights(model)


def train_watched(settings, folder):
    busy = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_strategy": "steps",
        "save_steps": 3,
        "output_dir": str(folder),
    }
    calm_watch, watch = Watch(), Watch()
    new_trainer(settings, [calm_watch], max_steps=7).train()
    new_trainer(settings, [watch], max_steps=7, **busy).train()
    stopped = new_trainer(settings, [Watch(stop_at=2)], max_steps=7)
    stopped.train()
    return calm_watch.own, watch.own, watch.evaluated, weights(stopped.model)


@pytest.mark.parametrize(
    "settings",
    [{"method": "diloco", "sync_every": 4}, {"method": "streaming_diloco", "sync_every": 4}, {"delay": 1}],
    ids=str,
)
def test_evaluating_and_saving_use_shared_weights_and_change_nothing(tmp_path, settings):
    results = run(train_watched, settings, tmp_path, nodes=2, per_node=2)
    calm, own, evaluated, stopped = zip(*results, strict=True)
    for step in range(1, 8):
        assert_identical([each[step] for each in evaluated])
        for process in range(4):
            assert_identical([calm[process][step], own[process][step]])
    assert not torch.equal(own[0][6]["lm_head.weight"], own[2][6]["lm_head.weight"])
    for step in (3, 6, 7):
        main(["export", str(tmp_path / f"checkpoint-{step}"), str(tmp_path / f"model-{step}")])
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / f"model-{step}")
        assert_identical([evaluated[0][step], weights(saved)])
    # The last, partial round counts, and so does one that a callback cuts short.
    assert_trained(evaluated[0][6], [evaluated[0][7], *(each[7] for each in own)])
    assert_trained(weights(language_model()), stopped)


def loop(looks):
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin())
    model = language_model()
    flexdemo = FlexDeMo(model.parameters(), lr=3e-3, method="diloco", sync_every=3, update="muon")
    model, flexdemo = accelerator.prepare(model, flexdemo)
    seen = None
    for step in range(5):
        accelerator.backward(model.train()(**batch(2, 20 * step + 2 * rank())).loss)
        flexdemo.step()
        flexdemo.zero_grad()
        if looks:
            with torch.no_grad():
                logits = model.eval()(**batch(2, 2000)).logits
            lengths = {"max_new_tokens": 2, "min_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
            generated = torch.stack(model.generate(batch(1)["input_ids"], **lengths).logits)
            seen = {"logits": logits, "generated": generated}, accelerator.get_state_dict(model)
    hidden = sum(param.matrix is not None for param in flexdemo.optimizer.controls.schedule.params)
    flexdemo.finish()
    return weights(model), seen, hidden


def test_a_plain_loop_evaluates_and_saves_shared_weights_by_itself():
    everyone, seen, hidden = zip(*run(loop, True, nodes=2, per_node=2), strict=True)
    assert_trained(weights(language_model()), [*everyone, run(loop, False, nodes=2, per_node=2)[0][0]])
    assert_identical([outputs for outputs, _ in seen])
    assert_identical([seen[0][1], seen[2][1]])
    saved = language_model()
    saved.load_state_dict(seen[2][1])
    torch.testing.assert_close(saved(**batch(2, 2000)).logits, seen[0][0]["logits"])
    assert hidden == (14,) * 4


@pytest.mark.parametrize(
    ("settings", "needed"),
    [
        ({}, False),
        ({"method": "demo", "sync_every": 2}, False),
        ({"method": "demo", "sync_every": 3}, True),
        ({"delay": 1}, True),
    ],
)
@pytest.mark.parametrize("finishes", [False, True])
def test_a_loop_that_needed_finish_and_left_it_out_is_warned(settings, needed, finishes):
    gc.collect()
    flexdemo = FlexDeMo(nn.Linear(3, 3), lr=0.1, **settings)
    flexdemo.step()
    flexdemo.step()
    if finishes:
        flexdemo.finish()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del flexdemo
        gc.collect()
    assert sum("finish() was not called" in str(each.message) for each in caught) == (needed and not finishes)


def test_unfreezing_amid_a_round_loses_no_step():
    first, second = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4), requires_grad=False)
    flexdemo = FlexDeMo([first, second], lr=1.0, method="demo", replicator="full", update="sgd", sync_every=4)
    for step in range(5):
        second.requires_grad = step >= 2
        first.grad = second.grad = torch.ones(4)
        flexdemo.step()
    with flexdemo.shared_weights(), pytest.raises(ValueError, match="outside shared_weights"):
        flexdemo.step()
    flexdemo.finish()
    assert (first == -5).all() and (second == -3).all()


def step_ahead_of_a_peer(settings, folder):
    """Rank 1 takes its second step only once rank 0 has finished that step, which a blocking exchange could not."""
    torch.distributed.init_process_group("gloo")
    store = torch.distributed.FileStore(str(folder / "store"))
    flexdemo = FlexDeMo(nn.Linear(70, 70), lr=0.1, timeout_seconds=30, **settings)
    flexdemo.step()
    if rank() == 1:
        store.wait(["stepped"])
    flexdemo.step()
    store.set("stepped", "")
    flexdemo.finish()
    return flexdemo.metrics()["bytes_sent"]


@pytest.mark.parametrize("settings", [{"delay": 1}, {"method": "diloco", "sync_every": 2, "delay": 1}])
def test_a_delayed_exchange_does_not_hold_up_the_step(tmp_path, settings):
    assert min(run(step_ahead_of_a_peer, settings, tmp_path, nodes=2)) > 0


def test_fragments_are_even_runs_and_never_empty():
    assert split_evenly([5] * 8, 4) == [range(0, 2), range(2, 4), range(4, 6), range(6, 8)]
    assert split_evenly([100, 1, 1, 1, 1], 3) == [range(0, 1), range(1, 3), range(3, 5)]
    assert split_evenly([1, 1, 100], 4) == [range(0, 1), range(1, 2), range(2, 3)]
    assert split_evenly([0, 0], 1) == [range(0, 2)]


def train_with_overrides(overrides):
    settings = {"method": "demo", "topk": 8, "overrides": overrides}
    trainer = new_trainer(settings, max_steps=3, weight_decay=0.1, adam_beta2=0.95, seed=7)
    trainer.train()
    names = {id(parameter): name for name, parameter in trainer.model.named_parameters()}
    params = trainer.optimizer.optimizer.controls.schedule.params
    chosen = {names[id(param.tensor)]: param.settings | {"decay": param.group["weight_decay"]} for param in params}
    return weights(trainer.model), chosen


def test_overrides_give_a_head_and_the_norms_their_own_settings():
    overrides = """{"norm": {"replicator": "full", "update": "adamw"}, "head": {"topk": 64},
        "embed|head": {"replicator": "random"}}"""
    everyone, (chosen, *_) = zip(*run(train_with_overrides, overrides, nodes=3, per_node=2), strict=True)
    assert_trained(weights(language_model()), everyone)
    assert {"replicator": "full", "betas": (0.9, 0.95), "decay": 0}.items() <= chosen["model.norm.weight"].items()
    assert {"replicator": "demo", "topk": 64, "decay": 0.1}.items() <= chosen["lm_head.weight"].items()
    assert {"replicator": "random", "seed": 7}.items() <= chosen["model.embed_tokens.weight"].items()
    assert chosen["model.layers.0.mlp.up_proj.weight"]["topk"] == 8
    results = run(train_with_overrides, {"classifier": {"topk": 64}}, may_fail=True)
    assert_all_refuse(results, "'classifier'", "no trainable parameter")


def test_groups_train_as_they_would_alone():
    own_settings = [{"topk": 4}, {"replicator": "slicing", "update": "adamw"}, {"update": "muon", "value_bits": 2}]
    together, alone = ([nn.Parameter(torch.ones(70, 30)) for _ in own_settings] for _ in range(2))
    groups = [[{"params": [p], **own} for p, own in zip(each, own_settings, strict=True)] for each in (together, alone)]
    optimizers = [
        FlexDeMo(groups[0], lr=0.1, method="demo", topk=16),
        *(FlexDeMo([group], lr=0.1, method="demo", topk=16) for group in groups[1]),
    ]
    for _ in range(3):
        for pair in zip(together, alone, strict=True):
            pair[0].grad = pair[1].grad = torch.randn(70, 30)
        for each in optimizers:
            each.step()
    assert all(torch.equal(a, b) and (a != 1).any() for a, b in zip(together, alone, strict=True))
    optimizers[0].param_groups[0]["topk"] = 8
    with pytest.raises(ValueError, match="topk cannot change"):
        optimizers[0].step()
