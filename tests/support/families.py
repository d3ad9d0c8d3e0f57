"""A tiny model of each kind, with data and a Trainer for it."""

import peft
import torch
import transformers
from training import arguments, language_model, rows

ENCODER = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 53}
VISION = {"image_size": 8, "patch_size": 4, **ENCODER}


def images(count, side=8):
    chance = torch.Generator().manual_seed(0)
    return [
        {"pixel_values": torch.randn(3, side, side, generator=chance) + i % 3, "labels": i % 3} for i in range(count)
    ]


def build(family):
    torch.manual_seed(0)
    if family == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=131, **ENCODER)), rows(48)
    if family == "t5":
        sizes = {"d_model": 36, "d_kv": 9, "d_ff": 53, "num_layers": 2, "num_heads": 2}
        config = transformers.T5Config(vocab_size=131, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config), rows(48)
    if family == "vit":
        return transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=3, **VISION)), images(48)
    if family == "resnet":
        config = transformers.ResNetConfig(embedding_size=7, hidden_sizes=[8, 12], depths=[1, 1], num_labels=3)
        return transformers.ResNetForImageClassification(config), images(48, side=32)
    if family == "clip":
        text = {"vocab_size": 131, "bos_token_id": 1, "eos_token_id": 2, **ENCODER}
        config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8)
        pairs = zip(rows(48), images(48), strict=True)
        return transformers.CLIPModel(config), [
            {"input_ids": row["input_ids"], "pixel_values": image["pixel_values"]} for row, image in pairs
        ]
    return language_model(family), rows(48)


def trainer_for(kind, model, data, folder):
    def collate(features):
        extra = {"return_loss": True} if isinstance(model, transformers.CLIPModel) else {}
        return transformers.default_data_collator(features) | extra

    args = arguments(output_dir=str(folder), max_steps=16, per_device_train_batch_size=4, per_device_eval_batch_size=4)
    return kind(model, args, train_dataset=data, eval_dataset=data, data_collator=collate)


def with_lora(dtype):
    config = peft.LoraConfig(r=1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(language_model().to(dtype), config)
