"""A prepared model gains parameters, has some unfrozen, or has its adapter merged."""

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from processes import rank, run
from torch.distributed.tensor import DTensor
from training import arguments, assert_identical, assert_trained, batch, language_model, rows, weights, whole

from hf_detonation import DetonationConfig, DetonationPlugin, DetonationTrainer, FlexDeMo

ROUNDING = {"atol": 1e-4, "rtol": 0}  # merging reorders fp32 sums, and an adapter moves the logits by 0.1 or more


def small_model(**changes):
    return language_model(num_hidden_layers=1, **changes)


def lora(*targets, **choices):
    return peft.LoraConfig(r=1, target_modules=list(targets), init_lora_weights=False, **choices)


def add_adapter(model, seed):
    torch.manual_seed(seed)
    model.add_adapter("second", lora("q_proj", "up_proj", "lm_head"))
    model.base_model.set_adapter(["default", "second"])


def loop(model, make_optimizer, processes, prepare):
    """Three steps, with a new adapter in the second, and a new optimizer that is never prepared in the third."""
    model, optimizer = prepare(model, make_optimizer([p for p in model.parameters() if p.requires_grad]))
    for step in range(3):
        if step == 1:
            add_adapter(model, rank())
            optimizer.add_param_group({"params": [p for name, p in model.named_parameters() if "second" in name]})
        if step == 2:
            model.get_base_model().model.norm.weight = torch.nn.Parameter(torch.rand(68))
            optimizer = make_optimizer(model.parameters())
        (sum(model(**batch(1, 4 * step + process)).loss for process in processes) / len(processes)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def add_in_a_loop():
    accelerator = Accelerator(fsdp_plugin=DetonationPlugin(timeout_seconds=60))
    model = peft.get_peft_model(small_model(), lora("q_proj"))
    return loop(
        model,
        lambda params: FlexDeMo(params, lr=0.1, method="demo", replicator="full", update="sgd"),
        [rank()],
        accelerator.prepare,
    )


@pytest.mark.parametrize(("replicas", "shards"), [(1, 2), (2, 1)])
def test_a_loop_trains_later_parameters_as_one_process_would(replicas, shards):
    everyone = run(add_in_a_loop, nodes=replicas, per_node=shards)
    model = peft.get_peft_model(small_model(), lora("q_proj"))
    alone = loop(model, lambda params: torch.optim.SGD(params, lr=0.1), range(replicas * shards), lambda *given: given)
    assert_identical(everyone)
    torch.testing.assert_close(everyone[0], alone)


def trainer_for(model, **changes):
    args = arguments(max_steps=1, use_cpu=True, **changes)
    return DetonationTrainer(model, args, train_dataset=rows(16), detonation=DetonationConfig(method="dense"))


def train_in_stages(shards):
    results = {}

    def train(name, trainer):
        before = weights(trainer.model)
        trainer.train()
        results[name] = before, weights(trainer.model)
        assert all(isinstance(p, DTensor) == (shards > 1) for p in trainer.model.parameters())

    for name, dtype, changes in (
        ("bf16=True", torch.float32, {"bf16": True}),
        ("loaded in bf16", torch.bfloat16, {"bf16": True}),
    ):
        model = small_model().to(dtype).requires_grad_(False)
        model.lm_head.requires_grad_(True)
        train(f"{name}, the head", trainer := trainer_for(model, **changes))
        model.requires_grad_(True)
        train(f"{name}, everything", trainer if dtype == torch.float32 else trainer_for(model, **changes))

    model = peft.get_peft_model(small_model().bfloat16(), lora("q_proj"))
    train("an adapter", trainer := trainer_for(model))
    add_adapter(model, rank())
    train("both adapters", trainer)
    model.get_base_model().model.layers[0].requires_grad_(True)
    train("and a block in bf16", trainer_for(model))

    train("a base", trainer_for(model := small_model()))
    torch.manual_seed(rank())
    train("wrapped", trainer_for(model := peft.get_peft_model(model, lora("v_proj", modules_to_save=["lm_head"]))))
    train("merged", trainer_for(model.merge_and_unload().requires_grad_(True), gradient_accumulation_steps=2))
    return results


@pytest.mark.parametrize(("replicas", "shards"), [(1, 2), (2, 1)])
def test_a_trainer_trains_what_is_added_or_unfrozen(replicas, shards):
    everyone = run(train_in_stages, shards, nodes=replicas, per_node=shards)
    for name, (before, _) in everyone[0].items():
        assert_trained(before, [own[name][1] for own in everyone])


def merge_adapters(folder):
    configs = {
        "lora": lora("q_proj", "down_proj", "embed_tokens"),
        "dora": lora("up_proj", use_dora=True),
        "own head": lora("v_proj", modules_to_save=["lm_head"]),
        "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
    }
    results = {}
    for name, config in configs.items():
        model = peft.get_peft_model(small_model(tie_word_embeddings=name == "own head"), config)
        trainer_for(model, learning_rate=0.05).train()
        with torch.no_grad():
            results[name] = model.eval()(**batch(1)).logits
            if name == "lora":  # a disabled adapter unmerges itself amid the pass
                frozen = whole(model.get_base_model().model.layers[0].mlp.down_proj.weight)
                model.merge_adapter()
                with model.disable_adapter():
                    model(**batch(1))
                torch.testing.assert_close(whole(model.get_base_model().model.layers[0].mlp.down_proj.weight), frozen)
            merged = model.merge_and_unload()
            merged.save_pretrained(folder / name)
            torch.testing.assert_close(merged(**batch(1)).logits, results[name], **ROUNDING)
            merged.generate(batch(1)["input_ids"], max_new_tokens=1 + rank())
    return results


def test_a_merged_model_saves_and_loads_without_us(tmp_path):
    for name, logits in run(merge_adapters, tmp_path, per_node=2)[0].items():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(loaded(**batch(1)).logits, logits, **ROUNDING)
