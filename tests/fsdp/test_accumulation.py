"""Amid an accumulation a process holds its shard of the gradient alone, unless the script chooses otherwise."""

from functools import partial

import pytest
import torch
from accelerate import Accelerator
from processes import rank, run
from resuming import OnEvents
from torch.distributed.fsdp import FSDPModule
from training import arguments, batch, language_model, rows, whole

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer


def whole_gradient_entries(model):
    groups = [
        module._get_fsdp_state()._fsdp_param_group for module in model.modules() if isinstance(module, FSDPModule)
    ]
    params = [param for group in groups for param in group.fsdp_params]
    held = [param._unsharded_param.grad for param in params]
    held += [getattr(param, "unsharded_accumulated_grad", None) for param in params]
    return sum(each.numel() for each in set(held) - {None})


def flat_gradient(model):
    return torch.cat([whole(parameter.grad).flatten() for parameter in model.parameters()])


def accumulate_in_a_loop(**choice):
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(**choice), gradient_accumulation_steps=3)
    model, held = accelerator.prepare(language_model()), []
    for part in range(3):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch(1, 2 * part + rank())).loss)
        held.append(whole_gradient_entries(model))
    return max(held), flat_gradient(model)


def accumulate_in_a_trainer(changes, **choice):
    model, held, gradients = language_model(), [], []
    args = arguments(max_steps=1, accelerator_config={"gradient_accumulation_kwargs": choice}, **changes)
    callback = OnEvents(pre_optimizer_step=lambda *_, **__: gradients.append(flat_gradient(model)))

    class Looking(DetonationTrainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            held.append(whole_gradient_entries(model))
            return loss

    size = {"global_batch_size": 10} if not changes else {}
    Looking(model, args, train_dataset=rows(12), callbacks=[callback], detonation=DetonationConfig(**size)).train()
    return max(held), gradients[0]


def accumulate_each_way():
    ways = (
        accumulate_in_a_loop,
        partial(accumulate_in_a_trainer, {"gradient_accumulation_steps": 3}),
        partial(accumulate_in_a_trainer, {}),  # in micro-batches of our own, as in an open run
    )
    return [(way(), way(sync_each_batch=False)) for way in ways]


def test_whole_gradients_are_kept_only_by_choice_and_the_sum_is_the_same():
    for own in run(accumulate_each_way, per_node=2):
        for (held, gradient), (held_by_choice, expected) in own:
            assert (held, held_by_choice) == (0, language_model().num_parameters())
            assert (gradient - expected).norm() <= 1e-6 * expected.norm()  # another order of summation


def accumulate_around_a_failed_pass(sync_each_batch, fails):
    plugin = DetonationPlugin(sync_each_batch=sync_each_batch)
    accelerator = Accelerator(fsdp_plugin=plugin, gradient_accumulation_steps=2, mixed_precision="bf16")
    model = accelerator.prepare(language_model())
    for part in range(2):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch(1, 2 * part + rank())).loss)
        if fails and not part:
            with pytest.raises(IndexError):
                model(input_ids=torch.tensor([[10**6]]))
    return flat_gradient(model)


def accumulate_with_and_without_a_failure():
    return [[accumulate_around_a_failed_pass(each, fails) for fails in (False, True)] for each in (True, False)]


def test_a_pass_that_fails_keeps_what_has_accumulated():
    for own in run(accumulate_with_and_without_a_failure, per_node=2):
        assert all(plain.any() and torch.equal(plain, failed) for plain, failed in own)
