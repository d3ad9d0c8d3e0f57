"""Teach a causal language model to answer, in all its weights or in a LoRA adapter, on several machines.

accelerate launch --config_file recipes/accelerate/emulated_nodes.yaml recipes/instruction_tuning.py \
    --config recipes/instruction_tuning/smollm2_lora.yaml --train_file my_conversations.jsonl
"""

import torch
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, TrainingArguments, set_seed

from hf_detonation import DetonationConfig, DetonationTrainer
from hf_detonation.data import (
    ChatArguments,
    LoraArguments,
    MetricArguments,
    ModelArguments,
    TokenMetrics,
    load_chats,
    load_model,
    load_tokenizer,
    parse_arguments,
    run_recipe,
    train_and_report,
    with_adapter,
)


def main() -> None:
    model_args, lora, chat_args, metric_args, detonation, args = parse_arguments(
        ModelArguments, LoraArguments, ChatArguments, MetricArguments, DetonationConfig, TrainingArguments
    )
    if lora.lora_r and model_args.config_name:
        raise ValueError("An adapter needs a saved base; give --model_name_or_path, or --lora_r 0.")
    tokenizer = load_tokenizer(model_args)
    metrics = TokenMetrics(metric_args, tokenizer)
    set_seed(args.seed)
    dtype = torch.bfloat16 if lora.lora_r and args.bf16 else torch.float32  # only trained weights need 32 bits
    model = load_model(
        AutoModelForCausalLM, model_args, tokenizer, dtype=dtype, for_sharding=True, max_length=chat_args.max_length
    )
    model = with_adapter(model, lora)
    train, held_out = load_chats(chat_args, tokenizer, seed=args.seed, timeout_seconds=args.ddp_timeout)

    trainer = DetonationTrainer(
        model=model,
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        data_collator=DataCollatorForSeq2Seq(tokenizer),  # pads the labels too, so that the loss ignores padding
        processing_class=tokenizer,
        compute_metrics=metrics,
        preprocess_logits_for_metrics=metrics.reduce,
        detonation=detonation,
    )
    train_and_report(trainer)


if __name__ == "__main__":
    run_recipe(main)
