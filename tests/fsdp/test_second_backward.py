"""Losses that hold a gradient, such as a gradient penalty."""

import pytest
import torch
from accelerate import Accelerator
from gradients import assert_one_process_gradient
from processes import rank, run
from torch import nn
from training import batch, language_model, whole

from hf_detonation import DetonationPlugin

pytestmark = pytest.mark.usefixtures("reused_workers")


def on_embeddings(model, process):
    inputs = batch(1, process)
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    loss = model(inputs_embeds=embedded, labels=inputs["labels"]).loss
    (gradient,) = torch.autograd.grad(loss, embedded, create_graph=True)
    return loss + gradient.square().sum()


def with_a_later_pass(model, process):
    penalty = on_embeddings(model, process)
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()  # as of another model
    return penalty + model(**batch(1, process + 2)).loss


def on_weights(model, process):
    loss = model(**batch(1, process)).loss
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + sum(each.square().sum() for each in gradients) / 10


def on_a_weight_that_is_read_outside(model, process):
    weight = model.lm_head.weight
    loss = model(**batch(1, 0)).loss + weight[5:].pow(4).sum()
    return torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum()


def after_an_inner_step(model, process):
    """As in MAML."""
    named = dict(model.named_parameters())
    gradients = torch.autograd.grad(model(**batch(1, process)).loss, list(named.values()), create_graph=True)
    stepped = {name: weight - 0.1 * each for (name, weight), each in zip(named.items(), gradients, strict=True)}
    return torch.func.functional_call(model, stepped, (), batch(1, process + 2)).loss


def adversarial(model, process):
    inputs = batch(1, process)
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    (gradient,) = torch.autograd.grad(model(inputs_embeds=embedded, labels=inputs["labels"]).loss, embedded)
    return model(inputs_embeds=embedded + gradient, labels=inputs["labels"]).loss


def only_the_penalty(model, process):
    """Of a linear model, so that the second pass meets nothing of the forward pass."""
    inputs = torch.full((2, 3), process + 1.0, requires_grad=True)
    return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().sum()


def compare_gradients(precision):
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=30), mixed_precision=precision)
    losses = [on_embeddings, on_weights]
    losses += [with_a_later_pass, after_an_inner_step, on_a_weight_that_is_read_outside, adversarial] * (
        precision == "no"
    )
    tolerance = 1e-5 if precision == "no" else 0.03  # bf16 has 8 bits
    for number, loss_of in enumerate(losses):
        model = language_model(num_hidden_layers=1)
        model.set_attn_implementation("eager")  # torch's fused attention has no second derivative
        if loss_of is adversarial:
            model.gradient_checkpointing_enable()
        assert_one_process_gradient(accelerator, model, loss_of, loss_of.__name__, 1 + number % 2, tolerance)
    torch.manual_seed(0)
    linear = nn.Sequential(nn.Linear(3, 5, bias=False), nn.Linear(5, 2, bias=False))
    copies = []
    linear[0].register_forward_pre_hook(lambda layer, _: copies.append(layer.weight))
    model = assert_one_process_gradient(accelerator, linear, only_the_penalty, "linear", 1, tolerance)
    assert copies[-1].untyped_storage().nbytes()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not copies[-1].untyped_storage().nbytes()  # the gathered weights last until the step, and no longer


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_the_gradient_is_one_processs(precision):
    run(compare_gradients, precision, per_node=2)


def through_the_gradients_of_weights(sharded):
    """`backward` with a graph, a penalty on `grad`, and then `backward` for one weight alone."""
    model, inputs = language_model(num_hidden_layers=1), batch(1, rank()) if sharded else batch(2)
    model.set_attn_implementation("eager")
    if sharded:
        model = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=30)).prepare(model)
    model(**inputs).loss.backward(create_graph=True)
    sum(p.grad.square().sum() for p in model.parameters()).backward()
    model(**inputs).loss.backward(inputs=[model.model.layers[0].mlp.up_proj.weight])
    return [whole(p.grad) for p in model.parameters()]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_backward_may_keep_a_graph_or_name_its_weights():
    for found in run(through_the_gradients_of_weights, True, per_node=2):
        torch.testing.assert_close(found, through_the_gradients_of_weights(False), rtol=1e-4, atol=1e-5)
