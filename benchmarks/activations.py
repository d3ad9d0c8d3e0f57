"""Compares the activations that a node foresees with the allocator's true peak, for small models of many families."""

import argparse
import itertools
import warnings

import peft
import torch
import transformers
from accelerate import Accelerator
from torch.profiler import profile

from hf_detonation import DetonationPlugin
from hf_detonation.config.memory_choices import MEMORY_CHOICES
from hf_detonation.fitting import checkpointing
from hf_detonation.fitting.activations import Call, measured
from hf_detonation.fitting.needs import Job, Passes, least_of, peak_of
from hf_detonation.fitting.shapes import shapes_of
from hf_detonation.fitting.state_sizes import NO_SIZES

ROWS, TOKENS, WORDS, IMAGE = 2, 96, 1000, 999
LAYERS = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
TEXT = LAYERS | {"vocab_size": WORDS, "num_key_value_heads": 2, "head_dim": 32, "use_cache": False}
VISION = LAYERS | {"image_size": 64, "patch_size": 8}
SOUND = {"d_model": 128, "max_source_positions": 150, "vocab_size": WORDS, "pad_token_id": 0, "use_cache": False}
SOUND |= {f"{side}_{name}": own for side in ("encoder", "decoder") for name, own in (("layers", 3), ("ffn_dim", 512))}
SOUND |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_start_token_id": 1}


def text():
    """The first row is padded."""
    ids, mask = torch.randint(IMAGE, (ROWS, TOKENS)), torch.ones(ROWS, TOKENS, dtype=torch.int64)
    mask[0, -9:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def images():
    return {"pixel_values": torch.rand(2 * ROWS, 3, 64, 64), "labels": torch.zeros(2 * ROWS, dtype=torch.int64)}


def text_with_images():
    batch = text()
    batch["input_ids"][:, :64] = IMAGE
    return batch | {"pixel_values": torch.rand(ROWS, 3, 64, 64)}


def short_labels():
    return {"labels": torch.randint(WORDS, (ROWS, 48))}


FAMILIES = {
    "Llama": ("LlamaForCausalLM", TEXT, text),
    "Qwen3": (
        "Qwen3ForCausalLM",
        TEXT | {"tie_word_embeddings": True, "vocab_size": 8 * WORDS, "hidden_size": 512},
        text,
    ),
    "Gemma 2": ("Gemma2ForCausalLM", TEXT | {"sliding_window": 64}, text),
    "Gemma 3": ("Gemma3ForCausalLM", TEXT | {"sliding_window": 64}, text),
    "GPT-2": ("GPT2LMHeadModel", LAYERS | {"vocab_size": WORDS, "use_cache": False}, text),
    "GPT-NeoX": ("GPTNeoXForCausalLM", LAYERS | {"vocab_size": WORDS, "use_cache": False}, text),
    "Phi": ("PhiForCausalLM", TEXT, text),
    "Mixtral": ("MixtralForCausalLM", TEXT | {"num_local_experts": 4}, text),
    "BERT": ("BertForMaskedLM", LAYERS | {"vocab_size": WORDS}, text),
    "T5": (
        "T5ForConditionalGeneration",
        {"vocab_size": WORDS, "d_model": 128, "d_kv": 16, "d_ff": 512, "num_layers": 3, "decoder_start_token_id": 0},
        lambda: text() | short_labels(),
    ),
    "ViT": ("ViTForImageClassification", VISION, images),
    "Whisper": (
        "WhisperForConditionalGeneration",
        SOUND,
        lambda: {"input_features": torch.rand(ROWS, 80, 300)} | short_labels(),
    ),
    "ResNet": ("ResNetForImageClassification", {"hidden_sizes": [128, 256], "depths": [2, 2]}, images),
    "LLaVA": (
        "LlavaForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "image_token_index": IMAGE},
        text_with_images,
    ),
}


def foreseen_over_true(accelerator, family, with_checkpointing, with_lora, **options):
    """Beyond the weights and the gradient, in the second micro-batch of a step. `None` if there is no such way."""
    name, sizes, make_batch = FAMILIES[family]
    kind, batch, is_narrow = getattr(transformers, name), make_batch(), accelerator.mixed_precision == "bf16"
    model = kind(kind.config_class(**sizes | options)).to(torch.bfloat16 if is_narrow else torch.float32)
    if with_lora:
        targets = ["convolution"] if family == "ResNet" else "all-linear"
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=targets, lora_dropout=0.05 * (family != "Mixtral"))
        )
    if with_checkpointing and not checkpointing.is_harmless(model, ()):
        return None
    job = Job(shapes_of(model), NO_SIZES, 1, Passes(is_narrow=is_narrow, is_on_gpu=False))
    job = measured(job, Call((), batch), (with_checkpointing,))
    assert job.activations, f"{family} was not measured"
    choice = MEMORY_CHOICES["fp32"]
    foreseen = peak_of(job, choice, with_checkpointing).device - least_of(job, choice).device
    if with_checkpointing:
        checkpointing.turn_on(model, ())
    model = accelerator.prepare(model).train()
    model(**batch).loss.backward()
    with profile(profile_memory=True) as profiler:
        model(**{name: each.clone() for name, each in batch.items()}).loss.backward()
    accelerator.free_memory()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    return foreseen / max(itertools.accumulate(each.nbytes() for each in events if each.name() == "[memory]"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--mixed_precision", choices=["bf16", "no"], default="bf16")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    accelerator = Accelerator(mixed_precision=options.mixed_precision, cpu=True, fsdp_plugin=DetonationPlugin())
    print(
        "| Foreseen over true | In full | With checkpointing | LoRA | LoRA with checkpointing |\n|---|---|---|---|---|"
    )
    for family in options.families:
        ratios = [foreseen_over_true(accelerator, family, way, lora) for lora in (False, True) for way in (False, True)]
        print(f"| {family} | {' | '.join(f'{each:.2f}' if each else '' for each in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
