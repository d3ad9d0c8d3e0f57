"""A recipe makes no fp32 copy of a bf16 file, and trains as if it had. Needs Linux."""

import ctypes
import re
from pathlib import Path

import torch
import transformers
from processes import rank, run
from recipe_samples import CHATML, cook, questions, results_in, save_model, tokenizer, write
from safetensors.torch import load_file
from training import assert_identical, language_model
from transformers import AutoModelForCausalLM

from hf_detonation.data import LoraArguments, ModelArguments, load_model, mapped_reference, with_adapter
from hf_detonation.fsdp.mapped import stand_in_fp32
from hf_detonation.fsdp.undrawn import drawn

ADAPTER = ["--lora_r", 2, "--lora_modules_to_save", "lm_head"]
GENERATING = ["--beta", 0.1, "--max_completion_length", 2]
RECIPES = [
    ("instruction_tuning/smollm2_lora", [*ADAPTER, "--max_length", 64]),
    ("text_classification/finetune_distilbert", ["--text_column", "instruction", "--label_column", "output"]),
    ("dpo/smollm2_dpo", ["--lora_r", 0]),
    ("grpo/smollm2_grpo", ["--lora_r", 0, *GENERATING]),
]


def cook_from_both_files(folder):
    for config, flags in RECIPES:
        for kind in ("fp32", "bf16"):
            common = ["--model_name_or_path", folder / kind, "--train_file", folder / "rows.jsonl", "--max_steps", 2]
            common += ["--warmup_steps", 0, "--output_dir", folder / config / kind]
            cook(config, *common, *flags, cache=folder / f"cache{rank()}")


def test_recipes_train_a_bf16_file_as_they_train_its_fp32_copy(tmp_path):
    own = tokenizer(chat_template=CHATML)
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "fp32", AutoModelForCausalLM, "llama", own))
    model.bfloat16().save_pretrained(tmp_path / "bf16")
    model.float().save_pretrained(tmp_path / "fp32")
    own.save_pretrained(tmp_path / "bf16")
    rows = [{"instruction": q, "input": "so", "output": a, "chosen": a, "rejected": q} for q, a in questions(40)]
    write(tmp_path / "rows.jsonl", [row | {"answer": "a e i o s t the of"} for row in rows])
    run(cook_from_both_files, tmp_path, per_node=2)
    for config, _ in RECIPES:
        folders = [tmp_path / config / kind for kind in ("fp32", "bf16")]
        saved = [load_file(next(folder.glob("*.safetensors"))) for folder in folders]
        assert_identical(saved)
        assert {weight.dtype for weight in saved[1].values()} == {torch.float32}
        results = [results_in(folder) for folder in folders]
        assert results[0]["eval_loss"] == results[1]["eval_loss"] != results[1]["eval_loss_before"], config


def test_what_a_model_computes_or_keeps_in_buffers_is_not_rounded(tmp_path):
    sizes = {"hidden_size": 14, "intermediate_size": 9, "num_hidden_layers": 1, "vocab_size": 31, "head_dim": 4}
    for family, auto_class, options in (
        ("gemma2", AutoModelForCausalLM, sizes | {"num_attention_heads": 2, "num_key_value_heads": 2}),
        ("resnet", transformers.AutoModelForImageClassification, {"hidden_sizes": [4], "depths": [1]}),
    ):
        model = auto_class.from_config(transformers.AutoConfig.for_model(family, **options))
        for buffer in model.buffers():
            buffer += 3
        model.bfloat16().save_pretrained(tmp_path / family)
        source = ModelArguments(model_name_or_path=str(tmp_path / family))
        models = [load_model(auto_class, source, for_sharding=each) for each in (False, True)]
        stand_in_fp32(models[1])
        assert {parameter.dtype for parameter in models[1].parameters()} == {torch.float32}
        assert_identical([dict(each.named_buffers()) for each in models])
        assert_identical([{name: drawn(p).float() for name, p in each.named_parameters()} for each in models])


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def rises_in_loading(folder):
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD, or malloc would keep what was freed
    marks, models = [private_bytes()], []
    for kind, for_sharding in (("safetensors", False), ("safetensors", True), ("bin", True)):
        source = ModelArguments(model_name_or_path=str(folder / kind))
        models.append(load_model(AutoModelForCausalLM, source, for_sharding=for_sharding))
        marks.append(private_bytes())
    with mapped_reference(policy := with_adapter(models[1], LoraArguments(lora_r=1))):
        models.append(AutoModelForCausalLM.from_pretrained(folder / "safetensors", dtype=policy.dtype))
    return torch.tensor([*marks, private_bytes()]).diff().tolist()


def test_a_bf16_file_stays_mapped(tmp_path):
    model = language_model(hidden_size=512, intermediate_size=1024, num_hidden_layers=4).bfloat16()
    model.save_pretrained(tmp_path / "safetensors")
    model.config.save_pretrained(tmp_path / "bin")
    torch.save(model.state_dict(), tmp_path / "bin/pytorch_model.bin")
    ((copied, *mapped),) = run(rises_in_loading, tmp_path)
    assert copied > 4 * model.num_parameters() and max(mapped) < 0.5 * model.num_parameters()
