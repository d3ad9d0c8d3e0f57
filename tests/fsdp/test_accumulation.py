"""Amid an accumulation a process holds its shard of the gradient alone, unless the script chooses otherwise."""

from functools import partial

import torch
from accelerate import Accelerator
from processes import assert_all_refuse, attempt, rank, run
from resuming import OnEvents
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from training import arguments, batch, language_model, rows, whole

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer


def whole_gradient_entries(model):
    groups = [
        module._get_fsdp_state()._fsdp_param_group for module in model.modules() if isinstance(module, FSDPModule)
    ]
    params = [param for group in groups for param in group.fsdp_params]
    held = [each for param in params for each in (param._unsharded_param.grad, param.unsharded_accumulated_grad)]
    return sum(each.numel() for each in held if each is not None)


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


def shard_with_a_later_torch():
    FSDPParam.unsharded_grad_dtype = None
    return attempt(Accelerator(fsdp_plugin=DetonationPlugin()).prepare, language_model())


def test_a_torch_with_other_types_of_gradients_is_refused():
    assert_all_refuse(run(shard_with_a_later_torch, per_node=2, may_fail=True), "types of gradients", "pip install")
