"""Reward a language model for good answers, with TRL's GRPO (arXiv 2402.03300), on several machines.

accelerate launch --config_file recipes/accelerate/emulated_pair.yaml recipes/grpo.py \
    --config recipes/grpo/smollm2_grpo.yaml --train_file my_questions.jsonl

A row has a prompt and the right answer. Put your own measure in place of `word_overlap`. It needs `pip install trl`.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from transformers import AutoModelForCausalLM, set_seed
from trl import GRPOConfig, GRPOTrainer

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
class QuestionArguments(TemplateArguments):
    prompt_column: str = field(default="prompt", metadata={"help": "The column of prompts."})
    answer_column: str = field(default="answer", metadata={"help": "The column of the right answers."})


class Trainer(DetonationTrainerMixin, GRPOTrainer):
    pass


def word_overlap(completions: list[Any], answer: list[str], **unused: Any) -> list[float]:
    """The F1 score of each completion's words against its answer's: 1 for the same words, 0 for none of them."""
    rewards = []
    for completion, right in zip(completions, answer, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        given, wanted = (Counter(re.findall(r"\w+", each.casefold())) for each in (text, right))
        rewards.append(2 * (given & wanted).total() / max(given.total() + wanted.total(), 1))
    return rewards


def main() -> None:
    model_args, lora, data_args, detonation, args = parse_arguments(
        ModelArguments, LoraArguments, QuestionArguments, DetonationConfig, GRPOConfig
    )
    if model_args.config_name:
        raise ValueError("GRPO starts from a trained model; give --model_name_or_path.")
    tokenizer = load_tokenizer(model_args)
    tokenizer.padding_side = "left"
    set_seed(args.seed)
    model = with_adapter(load_model(AutoModelForCausalLM, model_args, tokenizer, for_sharding=True), lora)
    train, held_out = load_prompts(
        data_args, tokenizer, texts=["answer"], seed=args.seed, timeout_seconds=args.ddp_timeout
    )

    with mapped_reference(model):
        trainer = Trainer(
            model,
            reward_funcs=word_overlap,
            args=args,
            train_dataset=train,
            eval_dataset=held_out,
            processing_class=tokenizer,
            detonation=detonation,
        )
    train_and_report(trainer)


if __name__ == "__main__":
    run_recipe(main)
