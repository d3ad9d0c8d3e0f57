"""Train a model to classify texts, or pairs of texts, on several machines.

accelerate launch --config_file recipes/accelerate/emulated_nodes.yaml recipes/text_classification.py \
    --config recipes/text_classification/finetune_distilbert.yaml --train_file my_reviews.csv
"""

from dataclasses import dataclass, field
from typing import Any

from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding, TrainingArguments, set_seed

from hf_detonation import DetonationConfig, DetonationTrainer
from hf_detonation.data import (
    ClassMetrics,
    Column,
    DataArguments,
    MetricArguments,
    ModelArguments,
    encode_rows,
    load_model,
    load_rows,
    load_tokenizer,
    parse_arguments,
    run_recipe,
    train_and_report,
)


@dataclass
class LabelledTextArguments(DataArguments):
    text_column: str = field(default="text", metadata={"help": "The column that holds the text."})
    text_pair_column: str | None = field(default=None, metadata={"help": "That of a second text, for pairs."})
    label_column: str = field(default="label", metadata={"help": "The column of classes: names or numbers."})
    max_length: int = field(default=256, metadata={"help": "Tokens per example; the rest is cut off."})


def main() -> None:
    model_args, data, metric_args, detonation, args = parse_arguments(
        ModelArguments, LabelledTextArguments, MetricArguments, DetonationConfig, TrainingArguments
    )
    tokenizer = load_tokenizer(model_args)
    metrics = ClassMetrics(metric_args)
    columns = {
        "text": Column(data.text_column, "--text_column"),
        "label": Column(data.label_column, "--label_column", "label"),
    }
    if data.text_pair_column:
        columns["pair"] = Column(data.text_pair_column, "--text_pair_column")
    train, held_out = load_rows(data, columns, seed=args.seed, timeout_seconds=args.ddp_timeout)

    set_seed(args.seed)
    names = train.features["label"].names
    auto_class = AutoModelForSequenceClassification
    model = load_model(auto_class, model_args, tokenizer, labels=names, for_sharding=True, max_length=data.max_length)
    metrics.names = model.config.id2label
    numbers = [model.config.label2id[name] for name in names]
    # A decoder's tokenizer joins a pair with nothing between them.
    joined = tokenizer.num_special_tokens_to_add(pair=True) == tokenizer.num_special_tokens_to_add()
    separator = (tokenizer.sep_token or tokenizer.eos_token) if joined else ""

    def encode(row: dict[str, Any]) -> dict[str, Any]:
        texts = row["text"], separator + row["pair"] if "pair" in row else None
        inputs = tokenizer(*texts, truncation=True, max_length=data.max_length)
        cut = len(inputs.input_ids) < len(tokenizer(*texts, verbose=False).input_ids)
        return {**inputs, "labels": numbers[row["label"]], "cut": cut}

    trainer = DetonationTrainer(
        model=model,
        args=args,
        train_dataset=encode_rows(train, encode, "training", f"max_length={data.max_length}"),
        eval_dataset=encode_rows(held_out, encode, "held-out", f"max_length={data.max_length}"),
        data_collator=DataCollatorWithPadding(tokenizer),
        processing_class=tokenizer,
        compute_metrics=metrics,
        preprocess_logits_for_metrics=metrics.reduce,
        detonation=detonation,
    )
    train_and_report(trainer)


if __name__ == "__main__":
    run_recipe(main)
