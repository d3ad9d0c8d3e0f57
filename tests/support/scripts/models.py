"""Tiny models with no dropout, in sizes that shard unevenly, and rows for each."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf

VOCABULARY, LENGTH, TAGS = 29, 7, 5
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LAYERS = {"hidden_size": 14, "num_hidden_layers": 2, "num_attention_heads": 1}
ENCODER = LAYERS | {"intermediate_size": 11, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# With the usual 0.02, the inner layers of so narrow a model would hardly get a gradient.
SPREAD = {"initializer_range": 0.2}


class Model(NamedTuple):
    build: Callable[[], torch.nn.Module]
    row: Callable[[torch.Generator], dict]
    head: str
    """The last linear layer."""
    inner: str
    """A linear layer inside a block that FSDP gathers by itself."""
    labels: str = "labels"
    counts_labels: bool = False
    """Whether its loss uses `num_items_in_batch`."""


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=11, use_cache=False, **LAYERS, **TOKENS, **SPREAD))


def gpt2():
    """Its head is tied to its embedding."""
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = hf.GPT2Config(n_positions=11, n_inner=11, use_cache=False, **LAYERS, **TOKENS, **SPREAD, **dropouts)
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # its default, which it would warn of
    return model


def t5():
    sizes = {"d_model": 14, "d_kv": 5, "d_ff": 11, "num_layers": 1, "num_heads": 1}
    options = {"dropout_rate": 0.0, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0, "use_cache": False}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **options, **TOKENS))


def bert(kind, labels):
    return lambda: kind(hf.BertConfig(num_labels=labels, max_position_embeddings=11, **ENCODER, **TOKENS, **SPREAD))


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(num_labels=TAGS, image_size=4, patch_size=2, **ENCODER, **SPREAD))
    model._weight_conversions = []  # or the stock Trainer saves its blocks under old names, and resumes without them
    return model


def patchtst():
    sizes = {"context_length": 8, "prediction_length": 5, "patch_length": 2, "patch_stride": 2, "ffn_dim": 11}
    return hf.PatchTSTForPrediction(hf.PatchTSTConfig(norm_type="layernorm", init_std=0.2, **sizes, **LAYERS))


def _tokens(chance):
    return torch.randint(3, VOCABULARY, (LENGTH,), generator=chance)


def _text(label):
    return lambda chance: {"input_ids": (tokens := _tokens(chance)), "labels": label(tokens)}


def _picture(chance):
    pixels = torch.randn(3, 4, 4, generator=chance)
    return {"pixel_values": pixels, "labels": pixels.flatten()[:TAGS].argmax()}


def _series(chance):
    """bf16 would round all of these values to 1000."""
    values = 999.5 + torch.rand(13, 1, generator=chance)
    return {"past_values": values[:8], "future_values": values[8:]}


_BERT_INNER = "bert.encoder.layer.1.intermediate.dense"
MODELS = {
    "llama": Model(llama, _text(torch.clone), "lm_head", "model.layers.0.mlp.up_proj", counts_labels=True),
    "gpt2": Model(gpt2, _text(torch.clone), "lm_head", "transformer.h.1.mlp.c_proj", counts_labels=True),
    "t5": Model(t5, _text(lambda ids: ids.flip(0)), "lm_head", "encoder.block.0.layer.1.DenseReluDense.wi_0"),
    "tagger": Model(
        bert(hf.BertForTokenClassification, TAGS), _text(lambda ids: ids % TAGS), "classifier", _BERT_INNER
    ),
    # Its head has one row, so some shards are empty.
    "regression": Model(
        bert(hf.BertForSequenceClassification, 1), _text(lambda ids: ids[0] / VOCABULARY), "classifier", _BERT_INNER
    ),
    "vit": Model(vit, _picture, "classifier", "vit.layers.0.mlp.fc1", counts_labels=True),
    "patchtst": Model(patchtst, _series, "head.projection", "model.encoder.layers.0.ff.0", "future_values"),
}


def rows(model, count, seed):
    chance = torch.Generator().manual_seed(seed)
    return [MODELS[model].row(chance) for _ in range(count)]
