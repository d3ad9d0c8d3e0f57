"""What the recipes share: their arguments, users' data, models, metrics and the report."""

from .argument_parser import parse_arguments
from .chat import ChatArguments, load_chats
from .lora import LoraArguments, with_adapter
from .metrics import ClassMetrics, GenerationMetrics, MetricArguments, TokenMetrics
from .models import (
    ImageModelArguments,
    ModelArguments,
    load_image_processor,
    load_model,
    load_tokenizer,
    mapped_reference,
)
from .prompts import ContextArguments, TemplateArguments, load_prompts
from .readers.columns import Column
from .readers.data_arguments import DataArguments
from .recipe_run import run_recipe, train_and_report
from .rows import has_columns, load_rows
from .text import TextArguments, load_blocks
from .tokens import encode_rows

__all__ = [
    "ChatArguments",
    "ClassMetrics",
    "Column",
    "ContextArguments",
    "DataArguments",
    "GenerationMetrics",
    "ImageModelArguments",
    "LoraArguments",
    "MetricArguments",
    "ModelArguments",
    "TemplateArguments",
    "TextArguments",
    "TokenMetrics",
    "encode_rows",
    "has_columns",
    "load_blocks",
    "load_chats",
    "load_image_processor",
    "load_model",
    "load_prompts",
    "load_rows",
    "load_tokenizer",
    "mapped_reference",
    "parse_arguments",
    "run_recipe",
    "train_and_report",
    "with_adapter",
]
