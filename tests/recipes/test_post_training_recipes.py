"""The recipes for DPO and GRPO, with their shipped YAML files and a tiny model, on 2 nodes."""

import peft
from processes import rank, run
from recipe_samples import CHATML, cook, questions, results_in, save_model, tokenizer, write
from training import assert_identical, weights
from transformers import AutoModelForCausalLM


def cook_on_own_disk(folder, config, flags):
    flags = [*flags, "--lora_r", 4, "--lora_modules_to_save", "lm_head", "--save_on_each_node"]
    cook(config, *flags, "--output_dir", folder / f"node{rank()}", cache=folder / f"cache{rank()}")


def train(folder, config, rows, template, *flags):
    base = save_model(folder / "base", AutoModelForCausalLM, "llama", tokenizer(chat_template=template))
    data = ["--train_file", write(folder / "rows.jsonl", rows), "--validation_fraction", 0.25]
    run(cook_on_own_disk, folder, config, ["--model_name_or_path", base, *data, *flags], nodes=2)
    saved = [peft.AutoPeftModelForCausalLM.from_pretrained(folder / f"node{n}", is_trainable=True) for n in (0, 1)]
    assert_identical(list(map(weights, saved)))
    assert all(weight.any() for weight in weights(saved[0]).values())  # half of LoRA starts at zero
    return results_in(folder / "node1")


def test_dpo_learns_to_prefer_the_chosen_answers(tmp_path):
    rows = [{"prompt": prompt, "chosen": answer, "rejected": answer.upper()} for prompt, answer in questions(64)]
    results = train(
        tmp_path, "dpo/smollm2_dpo", rows, CHATML, "--learning_rate", 1e-2, "--per_device_train_batch_size", 4
    )
    assert results["eval_rewards/accuracies"] > 0.9 and results["eval_loss"] < results["eval_loss_before"] - 0.1
    assert results["bytes_sent"] > 0


def test_grpo_raises_the_reward(tmp_path):
    rows = [{"prompt": prompt, "answer": "a e i o s t the of"} for prompt, _ in questions(256)]
    flags = ["--learning_rate", 3e-2, "--max_completion_length", 2, "--per_device_train_batch_size", 32]
    results = train(tmp_path, "grpo/smollm2_grpo", rows, None, *flags, "--num_generations", 16, "--max_steps", 20)
    assert results["eval_reward"] > results["eval_reward_before"] + 0.05 and results["bytes_sent"] > 0
