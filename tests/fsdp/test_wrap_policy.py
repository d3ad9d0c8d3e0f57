"""Parts of a model that only some processes run."""

import pytest
import torch
import transformers
from accelerate import Accelerator
from processes import rank, run
from torch import nn
from training import assert_identical, batch, language_model, weights

from hf_detonation import DetonationPlugin, FlexDeMo

IMAGE_TOKEN = 130


def seeing_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 53}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=language_model().config, image_token_index=IMAGE_TOKEN, image_seq_length=4
    )
    return transformers.LlavaForConditionalGeneration(config)


def inputs_of(process):
    inputs = batch(1, process)
    if process == 1:
        inputs["input_ids"][:, :4] = IMAGE_TOKEN
        inputs["pixel_values"] = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return inputs


def train_with_one_image():
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=60))
    model = seeing_model()
    model, optimizer = accelerator.prepare(
        model, FlexDeMo(model, lr=0.1, method="demo", replicator="full", update="sgd")
    )
    for _ in range(2):
        accelerator.backward(model(**inputs_of(rank())).loss)
        optimizer.step(), optimizer.zero_grad()
    return weights(model)


def test_an_image_on_one_rank_alone_trains_the_vision_tower():
    everyone = run(train_with_one_image, nodes=2, per_node=2)
    model = seeing_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        (sum(model(**inputs_of(process)).loss for process in range(4)) / 4).backward()
        optimizer.step(), optimizer.zero_grad()
    assert_identical(everyone)
    torch.testing.assert_close(everyone[0], weights(model))
    name = "model.vision_tower.encoder.layers.0.mlp.fc1.weight"
    assert not torch.equal(everyone[0][name], weights(seeing_model())[name])


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, chosen):
        x = torch.ones(4)
        for number in chosen:
            x = self.layers[number](x)
        return x.sum()


def run_blocks(choices):
    plugin = DetonationPlugin(transformer_cls_names_to_wrap=["Linear"], timeout_seconds=60)
    accelerator, results = Accelerator(fsdp_plugin=plugin), []
    for chosen in choices:
        torch.manual_seed(0)
        model = Choosing()
        expected = model(chosen[rank()]).item()
        results.append((accelerator.prepare(model)(chosen[rank()]).item(), expected))
    return results


@pytest.mark.quick
def test_processes_that_run_different_blocks_get_their_own_weights():
    for results in run(run_blocks, [([0, 1], [0, 2]), ([0], [0, 1])], per_node=2):
        assert all(got == expected for got, expected in results)
