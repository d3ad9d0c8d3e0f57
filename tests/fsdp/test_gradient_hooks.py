"""A script's hooks on a weight's gradient work as they do without us."""

import pytest
import torch
from accelerate import Accelerator
from processes import rank, run
from resuming import OnEvents
from training import arguments, assert_trained, batch, language_model, rows, weights, whole

from hf_detonation import DetonationPlugin, DetonationTrainer, FlexDeMo

TABLE, KEPT = "model.embed_tokens.weight", [ord("e"), ord("t")]
MASK = torch.isin(torch.arange(131), torch.tensor(KEPT)).float()[:, None]
CASES = {
    "before": {},
    "in a callback": {"gradient_accumulation_steps": 2, "gradient_checkpointing": True},
    "in bf16": {"bf16": True},
}


def small_model():
    return language_model(num_hidden_layers=1, tie_word_embeddings=True)


def mask(*_, model, **__):
    model.get_input_embeddings().weight.register_hook(lambda gradient: gradient * MASK)


def train_masked():
    results = []
    for name, changes in CASES.items():
        model, callbacks = small_model(), [OnEvents(train_begin=mask)] * (name == "in a callback")
        if not callbacks:
            mask(model=model)
        args = arguments(max_steps=3, use_cpu=True, **changes)
        DetonationTrainer(model, args, train_dataset=rows(48), callbacks=callbacks).train()
        results.append(weights(model))
    return results


@pytest.mark.parametrize(("nodes", "per_node"), [(2, 1), (2, 2)])
def test_rows_that_a_hook_masks_stay_put_under_the_trainer(nodes, per_node):
    before = weights(small_model())
    for everyone in zip(*run(train_masked, nodes=nodes, per_node=per_node), strict=True):
        assert_trained(before, everyone)
        assert (everyone[0][TABLE] != before[TABLE]).any(1).nonzero().flatten().tolist() == KEPT


def gradients_with_and_without(model, backward, inputs):
    """The loss also reads the weight outside the model."""
    table, found = model.get_input_embeddings().weight, []
    handle = table.register_hook(lambda gradient: 3 * gradient * MASK)
    for _ in range(2):
        model.zero_grad()
        backward(model(**inputs).loss + table.square().mean())
        found.append(whole(table.grad))
        handle.remove()
    return found


def halving(model):
    def halve(weight):
        weight.grad[1::2] *= 0.5

    model.get_input_embeddings().weight.register_post_accumulate_grad_hook(halve)
    return model


def sharded_gradients():
    accelerator, model = Accelerator(fsdp_plugin=DetonationPlugin()), small_model()
    model, _ = accelerator.prepare(halving(model), FlexDeMo(model, lr=1e-3))
    return gradients_with_and_without(model, accelerator.backward, batch(2, 2 * rank()))


def test_a_hook_acts_once_on_every_part_of_a_sharded_gradient_until_it_is_removed():
    expected = gradients_with_and_without(halving(small_model()), torch.Tensor.backward, batch(4))
    for found in run(sharded_gradients, per_node=2):
        torch.testing.assert_close(found, expected)
