"""A recipe's model, and its tokenizer or image processor, through the Auto classes."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..config.validation import check_whole
from ..fsdp.mapped import mapping_weights, stand_in_fp32
from ..fsdp.undrawn import build_undrawn


@dataclass
class _Source:
    model_name_or_path: str | None = field(default=None, metadata={"help": "A Hub model or a folder, to fine-tune."})
    config_name: str | None = field(
        default=None, metadata={"help": "A Hub model, a folder or a JSON file whose architecture is pretrained anew."}
    )
    trust_remote_code: bool = field(default=False, metadata={"help": "Run code that comes with the model."})

    def __post_init__(self) -> None:
        if (self.model_name_or_path is None) == (self.config_name is None):
            raise ValueError("Give either --model_name_or_path, to fine-tune, or --config_name, to pretrain.")


@dataclass
class ModelArguments(_Source):
    """The model of a recipe for text."""

    tokenizer_name: str | None = field(default=None, metadata={"help": "By default the model's own."})


@dataclass
class ImageModelArguments(_Source):
    """The model of a recipe for images."""

    image_processor_name: str | None = field(default=None, metadata={"help": "By default the model's own."})


def load_tokenizer(arguments: ModelArguments) -> Any:
    """One that has no padding token pads with its end-of-text token."""
    tokenizer = _load_beside(AutoTokenizer, arguments, "tokenizer_name")
    # For a folder that holds a config alone, transformers makes up a tokenizer of special tokens only.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        source = arguments.tokenizer_name or _source_of(arguments)
        raise ValueError(f"{source} has no tokenizer; name one with --tokenizer_name.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def load_image_processor(arguments: ImageModelArguments) -> Any:
    """That of the model, or the one named."""
    from transformers import AutoImageProcessor

    return _load_beside(AutoImageProcessor, arguments, "image_processor_name")


def load_model(
    auto_class: Any,
    arguments: ModelArguments | ImageModelArguments,
    tokenizer: Any = None,
    *,
    labels: Sequence[str] | None = None,
    dtype: torch.dtype = torch.float32,
    for_sharding: bool = False,
    **lengths: int,
) -> Any:
    """The model, once it is known to fit the `tokenizer` and the `lengths`, which are named as their flags.

    With `labels`, it has a head for those classes; `model.config.label2id` gives their numbers. `for_sharding`
    promises that nothing reads the weights before our Trainer or plugin has the model. A model from scratch is then
    on the meta device, except in each machine's first process. Pretrained weights stay mapped in their file's type.
    """
    source, trust = _source_of(arguments), {"trust_remote_code": arguments.trust_remote_code}
    flag = "config_name" if arguments.config_name else "model_name_or_path"
    with _loading(flag, source):
        config = AutoConfig.from_pretrained(source, **trust)
    if tokenizer is not None:
        _check_fit(config, tokenizer, lengths)
    if auto_class is AutoModelForCausalLM:
        if config.is_encoder_decoder:
            raise ValueError(f"{source} has an encoder and a decoder; train it with the seq2seq recipe.")
        if hasattr(config, "is_decoder"):  # or an encoder such as BERT would see the token that it is to predict
            config.is_decoder = True
    if labels is not None:
        # A head that knows these very classes keeps its order, and so what it has learnt.
        if sorted(config.id2label.values()) != sorted(labels):
            config.id2label = dict(enumerate(labels))
        config.label2id = {name: number for number, name in config.id2label.items()}
        config.problem_type = "single_label_classification"
    with _loading(flag, source):
        if arguments.config_name:
            build = partial(_build, auto_class, config, dtype=dtype, **trust)
            model = build_undrawn(build) if for_sharding and int(os.environ.get("LOCAL_RANK", "0")) else build()
        else:
            with mapping_weights() if for_sharding and dtype == torch.float32 else nullcontext():
                model = auto_class.from_pretrained(
                    source, config=config, dtype=dtype, ignore_mismatched_sizes=labels is not None, **trust
                )
    if labels is not None and tokenizer is not None:
        # A decoder finds a row's last token by it. Set any earlier, it would freeze that token's embedding.
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return model


@contextmanager
def mapped_reference(model: Any) -> Iterator[None]:
    """Around building one of TRL's trainers for `model`, so that the reference model that it loads is mapped too."""
    stand_in_fp32(model)  # TRL asks for the type that this one has
    with mapping_weights():
        yield


def _build(auto_class: Any, config: Any, **options: Any) -> Any:
    """From a copy, so that a later call is blind to what the script has done to this model's config."""
    return auto_class.from_config(copy.deepcopy(config), **options)


def _source_of(arguments: _Source) -> str:
    return str(arguments.model_name_or_path or arguments.config_name)


def _load_beside(auto_class: Any, arguments: _Source, flag: str) -> Any:
    source = getattr(arguments, flag)
    if source is None and (source := _source_of(arguments)).endswith(".json"):
        raise ValueError(f"{source} has no {flag.removesuffix('_name').replace('_', ' ')}; name one with --{flag}.")
    with _loading(flag if getattr(arguments, flag) else f"model_name_or_path, --config_name or --{flag}", source):
        return auto_class.from_pretrained(source, trust_remote_code=arguments.trust_remote_code)


@contextmanager
def _loading(flag: str, source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).partition("\nModel type should be one of")[0]  # and hundreds of names
        way_out = "To allow its code, pass --trust_remote_code" if "trust_remote_code" in cause else f"Check --{flag}"
        raise ValueError(f"{source} cannot be loaded: {cause}\n{way_out}.") from error


def _check_fit(config: Any, tokenizer: Any, lengths: dict[str, int]) -> None:
    text_config = config.get_text_config()
    longest = getattr(text_config, "max_position_embeddings", None) or 0
    if longest - 2 <= tokenizer.model_max_length < longest:  # RoBERTa and its kin keep two positions for padding
        longest = tokenizer.model_max_length
    for name, length in lengths.items():
        check_whole(name, length, tokenizer.num_special_tokens_to_add() + 1, reason=", for a token of text to fit")
        if 0 < longest < length:
            raise ValueError(f"{name}={length} is more than the model's {longest} positions; lower --{name}.")
    # Not len(tokenizer): some published models lack added tokens that no text holds, such as one for images.
    needed = max(tokenizer.vocab_size - 1, tokenizer.pad_token_id or 0, tokenizer.eos_token_id or 0) + 1
    if needed > getattr(text_config, "vocab_size", needed):
        raise ValueError(
            f"The tokenizer has {len(tokenizer)} tokens and the model only {text_config.vocab_size}; "
            "choose another --tokenizer_name, or raise vocab_size in the config."
        )
