"""Losses that read weights outside their block's forward pass."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from families import with_lora
from gradients import assert_one_process_gradient
from processes import rank, run
from torch.distributed.tensor import DTensor
from training import arguments, assert_trained, batch, language_model, rows, weights, whole

from hf_detonation import DetonationPlugin, DetonationTrainer


def from_embeddings(model, process):
    inputs = batch(1, process)
    return model(inputs_embeds=model.get_input_embeddings()(inputs["input_ids"]), labels=inputs["labels"]).loss


def embeddings_between_passes(model, process):
    model(**batch(1, 7))
    return from_embeddings(model, process)


def cross_entropy(logits, process):
    return F.cross_entropy(logits[0].float(), batch(1, process + 1)["labels"][0])


def head_after_the_model(model, process):
    hidden = model(**batch(1, process), output_hidden_states=True).hidden_states[-2]
    return cross_entropy(torch.cat([model.lm_head(chunk) for chunk in hidden.chunk(3, 1)], 1), process)


def body_and_transposed_head(model, process):
    return cross_entropy(model.model(batch(1, process)["input_ids"])[0] @ model.lm_head.weight.T, process)


def with_penalty(model, process):
    loss = model(**batch(1, process)).loss
    loss += 0.1 * sum(parameter.square().sum() for parameter in model.parameters())
    loss += model.model.layers[0].mlp.up_proj.weight.view(-1)[5::7].sum()  # uneven shards cannot be flattened
    return loss + model.model.layers[0].mlp.up_proj.weight.norm() + model.lm_head.weight.sum() / 100


def with_distance_to_an_anchor(model, process):
    weight = model.model.layers[0].mlp.down_proj.weight
    return model(**batch(1, process)).loss + (weight - torch.full(weight.shape, process / 10)).square().mean()


def part_of_a_block_on_one_rank(model, process):
    output = model(**batch(1, process), output_hidden_states=True)
    return output.loss + (model.model.layers[0].mlp(output.hidden_states[1]).sum() if process else 0)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, weight):
        context.save_for_backward(hidden, weight)
        return hidden @ weight.T

    @staticmethod
    def backward(context, gradient):
        hidden, weight = context.saved_tensors
        return gradient @ weight, gradient[0].T @ hidden[0]


def with_a_custom_function(model, process):
    hidden = model(**batch(1, process), output_hidden_states=True).hidden_states[-1]
    return cross_entropy(Product.apply(hidden, model.lm_head.weight), process)


def with_weights_kept_from_before_sharding(model, process):
    head, norm = vars(model)["kept"]
    hidden = model(**batch(1, process), output_hidden_states=True).hidden_states[-1]
    return cross_entropy(Product.apply(hidden * norm, head), process) + norm.square().sum()


def against_the_disabled_adapter(model, process):
    logits = model(**batch(1, process)).logits
    with torch.no_grad(), model.disable_adapter():
        reference = model(**batch(1, process)).logits
    return from_embeddings(model.get_base_model(), process) + (logits - reference + 1).square().mean()


def compare_gradients(precision):
    plugin = DetonationPlugin(timeout_seconds=60)
    accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision=precision)
    losses = [from_embeddings, head_after_the_model, body_and_transposed_head]
    if precision == "no":
        losses += [embeddings_between_passes, with_penalty, with_distance_to_an_anchor]
        losses += [part_of_a_block_on_one_rank, with_a_custom_function, with_weights_kept_from_before_sharding]
    tolerance = 1e-5 if precision == "no" else 0.03  # bf16 has 8 bits
    for number, loss_of in enumerate(losses):
        alone = language_model(tie_word_embeddings=number % 2 == 0, num_hidden_layers=1)
        vars(alone)["kept"] = alone.lm_head.weight, alone.model.norm.weight
        model = assert_one_process_gradient(
            accelerator, copy.deepcopy(alone), loss_of, loss_of.__name__, 1 + number % 2, tolerance
        )
        with torch.inference_mode() if number % 2 == 0 else torch.no_grad():
            loss = loss_of(model, rank())
        accelerator.wait_for_everyone()
        with torch.no_grad():
            torch.testing.assert_close(loss, loss_of(alone, rank()), rtol=tolerance, atol=0)
    if precision == "no":
        assert_one_process_gradient(accelerator, with_lora(torch.float32), against_the_disabled_adapter, "LoRA")


def test_the_gradient_and_the_loss_are_one_processs():
    for precision in ("no", "bf16"):
        run(compare_gradients, precision, per_node=2)


class EmbeddingTrainer(DetonationTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        return super().compute_loss(model, {"inputs_embeds": embedded, "labels": inputs["labels"]}, *args, **kwargs)


def train_from_embeddings():
    model = language_model()
    trainer = EmbeddingTrainer(model, arguments(max_steps=3), train_dataset=rows(24), eval_dataset=rows(8))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    trained, weight = weights(model), model.lm_head.weight
    # Alone, weights stay the `DTensor`s that a script knows, and can be written to.
    torch.testing.assert_close(weight.norm().full_tensor(), trained["lm_head.weight"].norm())
    torch.save(model.state_dict(), saved := io.BytesIO())
    assert b"hf_detonation" not in saved.getvalue() and isinstance(copy.deepcopy(weight), DTensor)
    weight.data = torch.ones(weight.shape)
    weight.data += torch.arange(68.0)
    assert torch.equal(whole(weight), (1 + torch.arange(68.0)).expand(131, -1))
    with pytest.raises(ValueError, match="before the model is prepared"):
        model.resize_token_embeddings(140)
    return trained


def test_a_trainer_trains_from_embeddings():
    assert_trained(weights(language_model()), run(train_from_embeddings, per_node=2))
