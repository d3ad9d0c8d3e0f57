"""A run that changes what it trains resumes exactly, from any checkpoint."""

import warnings
from functools import partial

import peft
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from open_runs import node, run_open
from processes import assert_all_refuse, attempt, rank, run
from resuming import OnEvents, disk, model_with_dropout, new_trainer
from training import assert_identical, assert_trained, batch, wholes
from transformers import get_linear_schedule_with_warmup

from hf_detonation import DetonationPlugin, FlexDeMo

STEPS = 5


def tiny(layers=3):
    return model_with_dropout(hidden_size=4, num_hidden_layers=layers)


def everything(model):
    named = dict(model.named_parameters())
    return dict(zip(named, wholes(named.values()), strict=True))


def choose_layer(state, model, **_):
    """As LISA does, in every other step."""
    if state.global_step % 2 == 0:
        model.transformer.h.requires_grad_(False)
        model.transformer.h[(2, 0, 2)[state.global_step // 2]].requires_grad_(True)


def freeze_layers(state, model, **_):
    model.transformer.h.requires_grad_(False)


def add_group(optimizer, scheduler, parameters, **settings):
    optimizer.add_param_group({"params": list(parameters), "lr": 0.01, **settings})
    scheduler.base_lrs.append(0.01)
    scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])


def unfreeze_gradually(state, model, optimizer, lr_scheduler, **_):
    if 1 <= state.global_step <= 3:
        layer = model.transformer.h[3 - state.global_step].requires_grad_(True)
        add_group(optimizer, lr_scheduler, layer.parameters(), topk=64 * state.global_step)
        optimizer.param_groups[0]["weight_decay"] *= 2


def lora():
    return peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)


def change_adapters(state, model, optimizer, lr_scheduler, **_):
    if state.global_step == 1:
        with torch.no_grad():
            model.transformer.wpe.weight.mul_(1.0001)
    if state.global_step == 2:
        torch.rand(rank())  # the replicas draw other weights
        model.add_adapter("second", lora())
        model.set_adapter("second")
        add_group(optimizer, lr_scheduler, (p for name, p in model.named_parameters() if "second" in name))
    if state.global_step == 4:
        model.set_adapter("default")


def add_first_layer(state, model, optimizer, lr_scheduler, **_):
    add_group(optimizer, lr_scheduler, model.transformer.h[0].requires_grad_(True).parameters())


def frozen(dtype=torch.float32):
    model = tiny().to(dtype)
    freeze_layers(None, model)
    return model


# The model, the one that resumes, the settings and the callback's events.
CASES = {
    "at a step's begin": (tiny, frozen, {"delay": 1}, {"train_begin": freeze_layers, "step_begin": choose_layer}),
    "at a step's end": (
        tiny,
        tiny,
        {"method": "diloco", "sync_every": 3},
        {"epoch_begin": choose_layer, "step_end": choose_layer},
    ),
    "16 bits, in new groups": (*[partial(frozen, torch.bfloat16)] * 2, {}, {"step_end": unfreeze_gradually}),
    "a group from the start": (frozen, frozen, {"method": "dense"}, {"train_begin": add_first_layer}),
    "a group from the epoch's start": (frozen, tiny, {}, {"epoch_begin": add_first_layer}),
    "adapters": (*[lambda: peft.get_peft_model(tiny(1), lora())] * 2, {}, {"step_end": change_adapters}),
}


def train(case, folder, step=None, save_steps=99, **settings):
    first, fresh, own, events = CASES[case]
    options = {"max_steps": STEPS, "save_steps": save_steps, "gradient_accumulation_steps": 1}
    trainer = new_trainer(folder, own | settings, (fresh if step else first)(), [OnEvents(**events)], **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(step and f"{folder}/checkpoint-{step}")
    return everything(trainer.model), [str(each.message) for each in caught if "differs from" in str(each.message)]


def loop(folder, resume):
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), frozen(torch.bfloat16)
    optimizer = FlexDeMo([each for each in model.parameters() if each.requires_grad], lr=0.01, delay=1)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(scheduler)
    if resume:
        accelerator.load_state(folder)
    for step in range(optimizer.steps() + 1, STEPS + 1):
        accelerator.backward(model(**batch(2, 8 * step + 2 * rank())).loss)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        unfreeze_gradually(type("State", (), {"global_step": step}), model, optimizer, scheduler)
        if step == 2:
            accelerator.save_state(folder)
    optimizer.finish()
    return everything(model), []


def train_and_resume(root, steps):
    """`steps` gives the checkpoint to resume from, for each case."""
    return {
        case: [train(case, disk(root / case), save_steps=step), train(case, disk(root / case), step)]
        for case, step in steps.items()
    }


def assert_exact(everyone):
    for case in everyone[0]:
        weights, said = zip(*(each for own in everyone for each in own[case]), strict=True)
        assert not any(said), said
        torch.testing.assert_close(weights, weights[:1] * len(weights), atol=0, rtol=0, msg=case)


def in_a_launchers_run(root, steps):
    found = {"a plain loop": [loop(disk(root / "loop"), resume) for resume in (False, True)]}
    return found | train_and_resume(root, steps)


def test_replicas_resume_exactly_and_train_only_the_chosen_layers(tmp_path):
    steps = dict(zip(CASES, (3, 2, 4, 3, 3, 4), strict=True))
    assert_exact(everyone := run(in_a_launchers_run, tmp_path, steps, nodes=2))
    before, after = everything(tiny()), everyone[0]["at a step's begin"][0][0]
    for layer, trained in enumerate((True, False, True)):
        name = f"transformer.h.{layer}.mlp.c_fc.weight"
        assert torch.equal(before[name], after[name]) != trained


def in_a_sharded_run(root):
    found = train_and_resume(root, {"16 bits, in new groups": 2, "adapters": 2})
    folder = disk(root / "adapters")
    unsharded = train("adapters", folder, STEPS, shard_size=1)[0]
    other = attempt(new_trainer(folder, model=peft.get_peft_model(tiny(1), lora(), "other")).train, True)
    return found, unsharded, other


def test_shards_resume_exactly_and_in_another_layout_but_not_with_another_adapter(tmp_path):
    found, unsharded, refusals = zip(*run(in_a_sharded_run, tmp_path, per_node=2), strict=True)
    assert_exact(found)
    assert_identical([found[0]["adapters"][0][0], *unsharded])
    assert_all_refuse(refusals, "lora_A.default.weight is of shape [2, 4]; here it is absent")


def train_openly(root, crashes):
    """A loss of one's own with whole batches keeps the nodes' speeds from choosing their rows."""
    first, _, settings, events = CASES["16 bits, in new groups"]
    steps = []
    last = OnEvents(step_end=lambda state, **_: steps.append(state.global_step) or 1 / (STEPS * crashes - steps[-1]))
    options = {"max_steps": STEPS, "save_steps": 3, "gradient_accumulation_steps": 1, "dataloader_drop_last": True}
    trainer = new_trainer(root / str(node()), settings, first(), [OnEvents(**events), last], **options)
    trainer.compute_loss_func = lambda outputs, labels, **_: F.cross_entropy(outputs.logits.mT, labels)
    attempt(trainer.train)
    return everything(trainer.model), steps


def test_an_open_run_goes_on_exactly_with_the_layers_that_it_trained(tmp_path):
    runs = [run_open(train_openly, tmp_path, crashes, sizes=[1, 1]) for crashes in (True, False)]
    weights, steps = zip(*runs[0], *runs[1], strict=True)
    assert steps == ([1, 2, 3, 4, 5],) * 2 + ([4, 5],) * 2
    assert_trained(everything(tiny().bfloat16()), weights)
