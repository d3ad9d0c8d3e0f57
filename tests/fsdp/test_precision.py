"""Whatever autocast leaves in fp32 on one process stays so in a sharded model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from processes import run
from torch import nn
from training import arguments, batch, language_model, whole
from transformers import PatchTSTConfig, PatchTSTForPrediction, Trainer

from hf_detonation import DetonationPlugin, DetonationTrainer

pytestmark = pytest.mark.usefixtures("reused_workers")


class Layer(nn.Module):
    """It uses weights in each way that autocast treats differently."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(1000 + torch.rand(7))
        self.table, self.norm, self.batch_norm = nn.Embedding(3, 7), nn.LayerNorm(7), nn.BatchNorm1d(7)
        self.rounded, self.router, self.read = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, values):
        self.gathered = self.rounded.weight.untyped_storage().nbytes(), self.rounded.weight.dtype
        hidden = self.batch_norm(self.norm(values - self.offset + self.table.weight[1]))
        with torch.autocast("cpu", enabled=False):
            hidden = hidden * self.router(hidden).sigmoid()
        hidden = hidden + F.normalize(self.read.weight.float())[:3].sum(0) * hidden.to(self.read.weight.dtype)
        return 1000 + hidden + self.rounded(hidden)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, values, targets):
        for layer in self.layers:
            values = layer(values)
        return F.mse_loss(values, targets)


def inner_model(model):
    """Accelerate's autocast is around the outer model alone."""
    return model.model(batch(1)["input_ids"])[0][..., 0].square().mean()


def compare_with_autocast():
    torch.manual_seed(0)
    values, targets = 1000 + torch.rand(2, 6, 7)
    plugin = DetonationPlugin(transformer_cls_names_to_wrap=["Layer"], timeout_seconds=30)
    accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision="bf16")
    alone = Layers()
    model = accelerator.prepare(copy.deepcopy(alone))
    for _ in range(2):
        with torch.autocast("cpu"):
            expected = alone(values, targets)
        loss = model(values, targets)
        assert torch.equal(loss, expected)
        loss.backward(), expected.backward()
    with torch.inference_mode():
        assert torch.equal(model(values, targets), expected)
    assert model.layers[0].gathered == (8 * 7 * 2, torch.float32)  # 16 bits, with a row of padding
    assert_same_gradients(model, alone)
    plugin.transformer_cls_names_to_wrap = None
    alone = language_model(num_hidden_layers=1)
    model = accelerator.prepare(copy.deepcopy(alone))
    for each in (alone, model):
        each.gradient_checkpointing_enable()
        inner_model(each).backward()
    assert_same_gradients(model.model, alone.model)


def assert_same_gradients(model, alone):
    """Both processes have the same rows, and the mean of two equal numbers is exact."""
    for (name, own), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
        found = whole(own.grad)
        torch.testing.assert_close(found, torch.zeros_like(found) if expected.grad is None else expected.grad, msg=name)


def test_the_loss_and_the_gradient_are_those_of_autocast():
    run(compare_with_autocast, per_node=2)


def logits_of_loaded_in_bf16():
    model, types = language_model("mixtral", num_hidden_layers=1, hidden_size=32, intermediate_size=24).bfloat16(), []
    layer = model.model.layers[0]
    layer.register_forward_pre_hook(lambda _, args: types.append(args[0].dtype))
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(), mixed_precision="bf16")
    layer.mlp.experts.act_fn.register_forward_pre_hook(lambda _, args: types.append(args[0].dtype))
    output = accelerator.prepare(model)(**batch(1))
    output.loss.backward()
    assert set(types) == {torch.bfloat16} and all(p.dtype == torch.float32 for p in model.parameters())
    return output.logits.detach(), [whole(p.grad) for p in model.parameters()]


def test_embeddings_and_experts_that_are_loaded_in_16_bits_compute_in_those_on_every_layout():
    (expected,) = run(logits_of_loaded_in_bf16)
    torch.testing.assert_close(run(logits_of_loaded_in_bf16, per_node=2), [expected] * 2)


def forecast_loss(kind):
    torch.manual_seed(0)
    sizes = {"context_length": 16, "patch_length": 4, "patch_stride": 4, "prediction_length": 4, "d_model": 8}
    model = PatchTSTForPrediction(PatchTSTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, ffn_dim=8))
    series = [{"past_values": each[:16], "future_values": each[16:]} for each in 999.5 + torch.rand(8, 20, 1)]
    args = arguments(bf16=True, use_cpu=True, label_names=["future_values"], per_device_eval_batch_size=2)
    return kind(model, args, eval_dataset=series).evaluate()["eval_loss"]


def test_targets_far_from_zero_are_not_rounded():
    (expected,) = run(forecast_loss, Trainer)
    assert expected > 0.05 and run(forecast_loss, DetonationTrainer, per_node=2) == [pytest.approx(expected)] * 2
