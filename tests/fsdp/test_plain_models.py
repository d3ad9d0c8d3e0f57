"""With one process per replica there is nothing to shard, and the model is a plain module."""

import copy
import io

import torch
import transformers
from processes import rank, run
from torch.distributed.fsdp import FSDPModule
from training import arguments, assert_identical, assert_trained, batch, language_model, rows, weights

from hf_detonation import DetonationConfig, DetonationTrainer

PROMPT = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}


def outputs_of(model):
    with torch.no_grad():
        logits = model.eval()(**batch(1)).logits
    return {"forward": logits, "generate": torch.stack(model.generate(batch(1)["input_ids"], **PROMPT).logits)}


def use_on_rank_0(model):
    assert not any(isinstance(module, FSDPModule) for module in model.modules())
    expected, twin = outputs_of(model), copy.deepcopy(model)
    assert_identical([expected, outputs_of(twin)])
    torch.save(model, io.BytesIO())
    with torch.no_grad():
        twin.get_output_embeddings().weight.zero_()
    assert not any(logits.any() for logits in outputs_of(twin).values())
    assert_identical([expected, outputs_of(model)])
    twin.save_pretrained("twin")
    assert not transformers.AutoModelForCausalLM.from_pretrained("twin").get_output_embeddings().weight.any()
    model.generate(batch(1)["input_ids"], synced_gpus=True, **PROMPT)


def train_unsharded():
    partly_frozen = language_model("gpt2").bfloat16()
    partly_frozen.transformer.h[1].requires_grad_(False)
    results = []
    for model, method, changes in (
        (language_model(), {}, {}),
        (language_model(), {"method": "diloco", "sync_every": 2}, {"bf16": True, "gradient_accumulation_steps": 2}),
        (partly_frozen, {}, {}),
    ):
        before, args = weights(model), arguments(max_steps=2, use_cpu=True, **changes)
        DetonationTrainer(model, args, train_dataset=rows(16), detonation=DetonationConfig(**method)).train()
        results.append((before, weights(model)))
        if rank() == 0:
            use_on_rank_0(model)
    return results


def test_rank_0_generates_alone_and_a_copy_is_independent():
    for (before, first), (_, second) in zip(*run(train_unsharded, nodes=2), strict=True):
        assert_trained(before, [first, second])
