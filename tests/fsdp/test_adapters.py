"""PEFT on plain, 16-bit and quantised bases, and TRL's trainer."""

import os

import datasets
import peft
import pytest
import torch
import transformers
from processes import assert_all_refuse, rank, run
from training import ENGLISH, arguments, assert_identical, assert_trained, batch, language_model, rows, weights

from hf_detonation import DetonationConfig, DetonationTrainer, DetonationTrainerMixin

pytestmark = pytest.mark.usefixtures("reused_workers")

LOW_RAM = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}  # the launcher's defaults
BASES = {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16},
    "4 bits": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "4 bits stored as floats": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32},
    "8 bits": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    language_model(hidden_size=64, intermediate_size=128).save_pretrained(folder)
    return folder


def load_base(folder, kind):
    options = BASES[kind]
    if "bits" in kind:
        options = {"quantization_config": transformers.BitsAndBytesConfig(**options)}
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=0, **options)


def labelled(count):
    return [{"input_ids": row["input_ids"], "labels": int(row["input_ids"][-1] < 110)} for row in rows(count)]


def train_adapter(base, kind, output, resume):
    args = arguments(
        output_dir=str(output), use_cpu=True, max_steps=6, save_strategy="steps", save_steps=3, learning_rate=1e-2
    )
    torch.manual_seed(rank())
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="SEQ_CLS", modules_to_save=["model.norm"])
    model = peft.get_peft_model(load_base(base, kind), config)
    initial = {name: weight.float() for name, weight in weights(model).items()} if rank() == 0 else None
    frozen = {name: parameter.dtype for name, parameter in model.named_parameters() if not parameter.requires_grad}
    trainer = DetonationTrainer(model, args, train_dataset=labelled(16), eval_dataset=labelled(16))
    before = None if resume else trainer.evaluate()["eval_loss"]
    trainer.train(resume)
    trainer.save_model()
    assert frozen.items() <= {name: parameter.dtype for name, parameter in model.named_parameters()}.items()
    assert len(trainer.optimizer.state) == len(weights(model))
    return initial, weights(model), before, trainer.evaluate()["eval_loss"]


def train_and_resume(base, kind, output):
    os.environ.update(LOW_RAM)
    return train_adapter(base, kind, output, None), train_adapter(base, kind, output, str(output / "checkpoint-3"))[1]


def evaluate_saved(base, kind, output):
    model = peft.PeftModel.from_pretrained(load_base(base, kind), output, is_trainable=True)
    model.train(kind != "8 bits")  # there is no dropout, but bitsandbytes' int8 gives other numbers in each mode
    batches = torch.utils.data.DataLoader(labelled(16), batch_size=2)
    return weights(model), sum(model(**inputs).loss.item() for inputs in batches) / len(batches)


@pytest.mark.parametrize("kind", BASES)
def test_lora_with_a_new_head_trains_resumes_and_loads_without_us(base, tmp_path, kind):
    first, resumed = zip(*run(train_and_resume, base, kind, tmp_path, nodes=2, per_node=2), strict=True)
    initial, everyone, before, after = zip(*first, strict=True)
    ((loaded, alone),) = run(evaluate_saved, base, kind, tmp_path)
    assert_trained(initial[0], [*everyone, *resumed])
    assert any("score" in name for name in loaded) and any("model.norm" in name for name in loaded)
    assert_identical([loaded, {name: everyone[0][name].to(loaded[name].dtype) for name in everyone[0]}])
    assert after[0] < before[0] - 0.05
    # PEFT computes its adapters in fp32 beside a bf16 base, and FSDP all in bf16.
    assert after[0] == pytest.approx(alone, rel=0.03 if kind == "bf16" else 1e-4)


def train_on_other_bases(base):
    model = peft.get_peft_model(load_base(base, "4 bits"), peft.LoraConfig(target_modules=["q_proj"]))
    model.base_model.model.model.layers[1].mlp.up_proj.weight.quant_state.absmax[0] += rank()
    DetonationTrainer(model, arguments(), train_dataset=labelled(16)).train()


def test_quantised_bases_that_differ_are_refused(base):
    assert_all_refuse(
        run(train_on_other_bases, base, nodes=2, may_fail=True), "differ in the quantised", "layers.1.mlp.up_proj"
    )


def train_other_adapters(folder):
    configs = {
        "dora": peft.LoraConfig(r=2, use_dora=True, target_modules=["q_proj"], task_type="CAUSAL_LM"),
        "embeddings": peft.LoraConfig(r=2, target_modules=["embed_tokens", "v_proj"], task_type="CAUSAL_LM"),
        "whole head": peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head", "embed_tokens"]),
        "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
        "prompt": peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    }
    results = {}
    for name, config in configs.items():
        model = peft.get_peft_model(language_model(tie_word_embeddings=True), config)
        before = weights(model)
        args = arguments(output_dir=str(folder / name), max_steps=3, gradient_checkpointing=name != "prompt")
        trainer = DetonationTrainer(model, args, train_dataset=rows(48))
        trainer.train()
        trainer.save_model()
        with torch.no_grad():
            results[name] = before, weights(model), model.eval()(**batch(2)).logits
    return results


def test_other_kinds_of_adapter_give_the_same_logits_when_loaded(tmp_path):
    everyone = run(train_other_adapters, tmp_path, nodes=2, per_node=2)
    for name, (before, _, logits) in everyone[0].items():
        assert_trained(before, [own[name][1] for own in everyone])
        loaded = peft.PeftModel.from_pretrained(language_model(tie_word_embeddings=True), tmp_path / name)
        torch.testing.assert_close(loaded(**batch(2)).logits, logits, msg=name)


def train_with_trl(folder, ours, lora, resume=None):
    import trl

    class SFTTrainer(DetonationTrainerMixin, trl.SFTTrainer):
        pass

    texts = datasets.Dataset.from_dict({"text": [ENGLISH[40 * i : 40 * i + 20 + i % 17] for i in range(96)]})
    size = 2 if ours else 8
    args = trl.SFTConfig(
        str(folder),
        **{"max_steps": 4, "learning_rate": 3e-3, "per_device_train_batch_size": size, "max_grad_norm": 0},
        **{"adam_epsilon": 1e-4, "save_steps": 2, "logging_steps": 2, "gradient_accumulation_steps": 2},
        **{"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True},
    )
    trainer = (SFTTrainer if ours else trl.SFTTrainer)(
        language_model(vocab_size=384),
        args,
        train_dataset=texts,
        eval_dataset=texts.select(range(8)),
        processing_class=transformers.ByT5Tokenizer(),
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear") if lora else None,
        **{"detonation": DetonationConfig(method="demo" if lora else "dense")} if ours else {},
    )
    initial, before = weights(trainer.model), trainer.evaluate()["eval_loss"]
    trainer.train(resume)
    trainer.save_model()
    return initial, weights(trainer.model), before - trainer.evaluate()["eval_loss"], trainer.state.log_history


def test_the_mixin_on_trls_trainer_matches_that_trainer_alone(tmp_path):
    initial, everyone, gain, history = zip(
        *run(train_with_trl, tmp_path, True, False, nodes=2, per_node=2), strict=True
    )
    assert_trained(initial[0], [*everyone, weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))])
    assert gain[0] > 0.3 and {"mean_token_accuracy", "bytes_sent"} <= history[0][0].keys()
    # As in the Trainer's own test, a large epsilon keeps AdamW from magnifying the order of summation.
    torch.testing.assert_close(
        everyone[0], run(train_with_trl, tmp_path / "alone", False, False)[0][1], atol=2e-6, rtol=0
    )


def train_and_resume_with_trl(folder):
    return train_with_trl(folder, True, True), train_with_trl(folder, True, True, str(folder / "checkpoint-2"))


def test_the_mixin_resumes_an_adapter_of_trls(tmp_path):
    results = [each for own in run(train_and_resume_with_trl, tmp_path, nodes=2, per_node=2) for each in own]
    assert_trained(results[0][0], [each[1] for each in results])
    assert results[0][2] > 0
