"""Pretrain or fine-tune a causal language model on several machines.

accelerate launch --config_file recipes/accelerate/emulated_nodes.yaml recipes/causal_lm.py \
    --config recipes/causal_lm/finetune_distilgpt2.yaml --train_file my_text.txt
"""

from transformers import AutoModelForCausalLM, TrainingArguments, default_data_collator, set_seed

from hf_detonation import DetonationConfig, DetonationTrainer
from hf_detonation.data import (
    MetricArguments,
    ModelArguments,
    TextArguments,
    TokenMetrics,
    load_blocks,
    load_model,
    load_tokenizer,
    parse_arguments,
    run_recipe,
    train_and_report,
)


def main() -> None:
    model_args, text_args, metric_args, detonation, args = parse_arguments(
        ModelArguments, TextArguments, MetricArguments, DetonationConfig, TrainingArguments
    )
    tokenizer = load_tokenizer(model_args)
    metrics = TokenMetrics(metric_args, tokenizer)
    set_seed(args.seed)
    model = load_model(AutoModelForCausalLM, model_args, tokenizer, for_sharding=True, block_size=text_args.block_size)
    train, held_out = load_blocks(text_args, tokenizer, seed=args.seed, timeout_seconds=args.ddp_timeout)

    trainer = DetonationTrainer(
        model=model,
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        data_collator=default_data_collator,
        processing_class=tokenizer,
        compute_metrics=metrics,
        preprocess_logits_for_metrics=metrics.reduce,
        detonation=detonation,
    )
    train_and_report(trainer)


if __name__ == "__main__":
    run_recipe(main)
