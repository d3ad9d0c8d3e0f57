"""Text as blocks of tokens for a causal language model."""

from dataclasses import dataclass, field
from typing import Any

from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from ..config.validation import check_whole
from .readers.columns import Column
from .readers.data_arguments import DataArguments
from .rows import load_rows
from .tokens import IGNORED

_PACKED_ROWS = 1000
_TOKENISED_ROWS = 50  # a tokenizer's output is many times the size of its text


@dataclass
class TextArguments(DataArguments):
    """Documents, or one continuous text."""

    text_column: str = field(default="text", metadata={"help": "The column that holds the text."})
    block_size: int = field(default=512, metadata={"help": "Tokens per example."})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("block_size", self.block_size, 2)


def load_blocks(
    arguments: TextArguments, tokenizer: Any, *, seed: int = 0, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> tuple[Any, Any]:
    """The training and the held-out blocks. Every process must call this."""
    columns = {"text": Column(arguments.text_column, "--text_column", "document")}
    train, held_out = load_rows(arguments, columns, seed=seed, timeout_seconds=timeout_seconds)
    train = _pack(train, arguments.block_size, tokenizer, pad=False)
    if next(iter(train), None) is None:
        raise ValueError(f"The training text has fewer than block_size={arguments.block_size} tokens; lower it.")
    held_out = _pack(held_out, arguments.block_size, tokenizer, pad=True)
    if len(held_out) == 0:
        raise ValueError("The held-out text has no token to predict; raise --validation_fraction, or give more of it.")
    return train, held_out


def _pack(rows: Any, block_size: int, tokenizer: Any, pad: bool) -> Any:
    """What does not fill a block after a batch of rows is left out. With `pad`, it is kept if it is all there is."""
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def blocks_of(batch: dict[str, list[Any]]) -> dict[str, list[list[int]]]:
        tokens: list[int] = []
        for start in range(0, len(batch["text"]), _TOKENISED_ROWS):
            texts = batch["text"][start : start + _TOKENISED_ROWS]
            pieces = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            for piece, continues in zip(pieces, batch["continues"][start:], strict=False):
                tokens += piece if continues else piece + ending
        if pad and 1 < len(tokens) < block_size:
            missing = block_size - len(tokens)  # no token attends to later ones, so any will do
            return {"input_ids": [tokens + tokens[-1:] * missing], "labels": [tokens + [IGNORED] * missing]}
        blocks = [tokens[start : start + block_size] for start in range(0, len(tokens) - block_size + 1, block_size)]
        return {"input_ids": blocks, "labels": blocks}

    return rows.map(blocks_of, batched=True, batch_size=_PACKED_ROWS, remove_columns=["text", "continues"])
