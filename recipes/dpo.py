"""Teach a language model which of two answers people prefer, with TRL's DPO (arXiv 2305.18290), on several machines.

accelerate launch --config_file recipes/accelerate/emulated_pair.yaml recipes/dpo.py \
    --config recipes/dpo/smollm2_dpo.yaml --train_file my_preferences.jsonl

A row has a prompt, a chosen answer and a rejected one: each a text, or a list of messages. It needs `pip install trl`.
"""

from dataclasses import dataclass, field

from transformers import AutoModelForCausalLM, set_seed
from trl import DPOConfig, DPOTrainer

from hf_detonation import DetonationConfig, DetonationTrainerMixin
from hf_detonation.data import (
    LoraArguments,
    ModelArguments,
    TemplateArguments,
    load_model,
    load_prompts,
    load_tokenizer,
    mapped_reference,
    parse_arguments,
    run_recipe,
    train_and_report,
    with_adapter,
)


@dataclass
class PreferenceArguments(TemplateArguments):
    prompt_column: str = field(default="prompt", metadata={"help": "The column of prompts."})
    chosen_column: str = field(default="chosen", metadata={"help": "The column of the better answers."})
    rejected_column: str = field(default="rejected", metadata={"help": "The column of the worse ones."})


class Trainer(DetonationTrainerMixin, DPOTrainer):
    pass


def main() -> None:
    model_args, lora, data_args, detonation, args = parse_arguments(
        ModelArguments, LoraArguments, PreferenceArguments, DetonationConfig, DPOConfig
    )
    if model_args.config_name:
        raise ValueError("DPO compares with a trained model; give --model_name_or_path.")
    tokenizer = load_tokenizer(model_args)
    set_seed(args.seed)
    model = with_adapter(load_model(AutoModelForCausalLM, model_args, tokenizer, for_sharding=True), lora)
    train, held_out = load_prompts(
        data_args, tokenizer, answers=["chosen", "rejected"], seed=args.seed, timeout_seconds=args.ddp_timeout
    )

    # TRL loads the reference model itself. Under an adapter, the base is the reference.
    with mapped_reference(model):
        trainer = Trainer(
            model,
            args=args,
            train_dataset=train,
            eval_dataset=held_out,
            processing_class=tokenizer,
            detonation=detonation,
        )
    train_and_report(trainer)


if __name__ == "__main__":
    run_recipe(main)
