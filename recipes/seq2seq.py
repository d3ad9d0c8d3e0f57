"""Train an encoder-decoder model to translate or summarise, on several machines.

accelerate launch --config_file recipes/accelerate/emulated_nodes.yaml recipes/seq2seq.py \
    --config recipes/seq2seq/summarise_t5_small.yaml --train_file my_articles.csv
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers import AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq, Seq2SeqTrainingArguments, set_seed

from hf_detonation import DetonationConfig, DetonationSeq2SeqTrainer
from hf_detonation.data import (
    ContextArguments,
    GenerationMetrics,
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
class PairArguments(ContextArguments):
    source_column: str = field(default="source", metadata={"help": "The input's column, such as translation.en."})
    target_column: str = field(default="target", metadata={"help": "The column of the wanted output."})
    source_prefix: str = field(default="", metadata={"help": "Put before each input, such as 'summarize: '."})
    source_lang: str | None = field(default=None, metadata={"help": "For a tokenizer with language codes."})
    target_lang: str | None = field(default=None, metadata={"help": "Likewise."})
    max_source_length: int = field(default=512, metadata={"help": "Tokens per input; the rest is cut off."})
    max_target_length: int = field(default=128, metadata={"help": "Tokens per output, also when generating."})


def set_languages(pairs: PairArguments, tokenizer: Any, model: Any) -> None:
    codes, has_codes = (pairs.source_lang, pairs.target_lang), hasattr(tokenizer, "src_lang")
    if any((code is not None) != has_codes for code in codes):
        way_out = "language codes; give" if has_codes else "no language codes; leave out"
        raise ValueError(f"The tokenizer has {way_out} --source_lang and --target_lang.")
    if has_codes:
        tokenizer.src_lang, tokenizer.tgt_lang = codes
        marks = tokenizer(text_target="").input_ids  # the code, before or after the end-of-text token
        if tokenizer.unk_token_id in marks + tokenizer("").input_ids:
            raise ValueError(f"The tokenizer lacks one of the language codes {codes}; see its model card.")
        if marks[0] == tokenizer.eos_token_id:
            model.generation_config.decoder_start_token_id = marks[-1]
        else:
            model.generation_config.forced_bos_token_id = marks[0]


def encode(pairs: PairArguments, tokenizer: Any, row: dict[str, str]) -> dict[str, Any]:
    source, target = pairs.source_prefix + row["source"], row["target"]
    inputs = tokenizer(source, truncation=True, max_length=pairs.max_source_length)
    labels = tokenizer(text_target=target, truncation=True, max_length=pairs.max_target_length).input_ids
    whole = tokenizer(source, text_target=target, verbose=False)
    has_text = len(labels) > tokenizer.num_special_tokens_to_add()
    cut = (whole.input_ids, whole.labels) != (inputs.input_ids, labels)
    return {**inputs, "labels": labels if has_text else [-100], "cut": cut}


def main() -> None:
    model_args, pairs, metric_args, detonation, args = parse_arguments(
        ModelArguments, PairArguments, MetricArguments, DetonationConfig, Seq2SeqTrainingArguments
    )
    args.predict_with_generate = True
    args.generation_max_length = args.generation_max_length or pairs.max_target_length
    tokenizer = load_tokenizer(model_args)
    metrics = GenerationMetrics(metric_args, tokenizer)
    set_seed(args.seed)
    lengths = {"max_source_length": pairs.max_source_length, "max_target_length": pairs.max_target_length}
    model = load_model(AutoModelForSeq2SeqLM, model_args, tokenizer, for_sharding=True, **lengths)
    set_languages(pairs, tokenizer, model)

    columns = pairs.pair_columns(pairs.source_column, pairs.target_column, timeout_seconds=args.ddp_timeout)
    train, held_out = load_rows(pairs, columns, seed=args.seed, timeout_seconds=args.ddp_timeout)
    encode_pair, option = partial(encode, pairs, tokenizer), " and ".join(f"{k}={v}" for k, v in lengths.items())
    metrics.compare_with((encode_pair(row)["labels"], row["target"]) for row in held_out)

    trainer = DetonationSeq2SeqTrainer(
        model=model,
        args=args,
        train_dataset=encode_rows(train, encode_pair, "training", option),
        eval_dataset=encode_rows(held_out, encode_pair, "held-out", option),
        data_collator=DataCollatorForSeq2Seq(tokenizer, model),
        processing_class=tokenizer,
        compute_metrics=metrics,
        detonation=detonation,
    )
    train_and_report(trainer)


if __name__ == "__main__":
    run_recipe(main)
