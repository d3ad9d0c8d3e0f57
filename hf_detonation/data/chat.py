"""Conversations as tokens, with labels on the assistant's turns only."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from ..config.validation import check_whole
from .readers.columns import Column
from .readers.data_arguments import DataArguments
from .rows import has_columns, load_rows
from .tokens import IGNORED, encode_rows

Messages = list[dict[str, Any]]

_MARKERS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = {"role": "assistant", "content": "\ue000"}  # a character for private use, which no text begins with


@dataclass
class ChatArguments(DataArguments):
    """Conversations, or prompts with their completions."""

    messages_column: str = field(default="messages", metadata={"help": "The column that holds a conversation."})
    prompt_column: str = field(default="prompt", metadata={"help": "Without that: the column of prompts."})
    completion_column: str = field(default="completion", metadata={"help": "The column of their answers."})
    chat_template: str | None = field(default=None, metadata={"help": "A Jinja file. By default the tokenizer's."})
    max_length: int = field(default=1024, metadata={"help": "Tokens per example; the rest is cut off."})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("max_length", self.max_length, 2)
        if self.chat_template is not None and not Path(self.chat_template).is_file():
            raise ValueError(f"There is no file {self.chat_template!s:.200}; --chat_template takes a Jinja file.")


def load_chats(
    arguments: ChatArguments, tokenizer: Any, *, seed: int = 0, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> tuple[Any, Any]:
    """The training and the held-out examples. The tokenizer gets the chosen template. Every process must call this."""
    if arguments.chat_template is not None:
        tokenizer.chat_template = Path(arguments.chat_template).read_text(encoding="utf-8-sig")
    columns = _columns(arguments, timeout_seconds)
    train, held_out = load_rows(arguments, columns, seed=seed, timeout_seconds=timeout_seconds)
    encode, option = ChatEncoder(tokenizer, arguments.max_length), f"max_length={arguments.max_length}"
    return encode_rows(train, encode, "training", option), encode_rows(held_out, encode, "held-out", option)


def _columns(arguments: ChatArguments, timeout_seconds: float) -> dict[str, Column]:
    flags = "--messages_column, or --prompt_column and --completion_column,"
    whole = {"messages": Column(arguments.messages_column, flags, "messages")}
    pair = {
        "prompt": Column(arguments.prompt_column, flags, "messages", role="user"),
        "completion": Column(arguments.completion_column, flags, "messages", role="assistant"),
    }
    if arguments.messages_column != "messages":
        return whole
    if (arguments.prompt_column, arguments.completion_column) != tuple(pair):
        return pair
    return whole if has_columns(arguments, whole, timeout_seconds=timeout_seconds) else pair


class ChatEncoder:
    """Encodes a row of `messages`, or of a `prompt` and a `completion`, each a list of messages."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._closers = tuple(sorted({*added, *tokenizer.all_special_tokens}, key=lambda token: (-len(token), token)))
        self._special = re.compile("|".join(map(re.escape, self._closers)))

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        if "messages" in row:
            tokens, learnt = self._conversation(row["messages"], 0)
        elif self._tokenizer.chat_template is None and len(row["prompt"]) == len(row["completion"]) == 1:
            tokens, learnt = self._plain(row["prompt"][0]["content"], row["completion"][0]["content"])
        else:
            tokens, learnt = self._conversation(row["prompt"] + row["completion"], len(row["prompt"]))
        labels = [token if place and learnt[place] else IGNORED for place, token in enumerate(tokens)]
        most = self._max_length
        return {"input_ids": tokens[:most], "labels": labels[:most], "cut": len(tokens) > most}

    def _plain(self, prompt: str, completion: str) -> tuple[list[int], list[bool]]:
        """For a base model: the two texts as they are, one after the other."""
        tokenizer = self._tokenizer
        begin = tokenizer.bos_token if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else ""
        text = begin + prompt + completion + (tokenizer.eos_token or "")
        return self._mark(text, [(len(begin + prompt), len(text))])

    def _conversation(self, messages: Messages, first: int) -> tuple[list[int], list[bool]]:
        """The assistant's turns are learnt from message `first` on."""
        tokenizer = self._tokenizer
        if tokenizer.chat_template is None:
            raise ValueError("The tokenizer has no chat template; give a Jinja file as --chat_template.")
        turns = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
        if not turns:
            raise ValueError(f"A conversation has no turn whose role is 'assistant' to learn from: {messages!s:.200}")
        text = self._render(messages)
        if first == 0 and tokenizer.is_fast and _MARKERS.search(tokenizer.get_chat_template()):
            encoded = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
            return encoded["input_ids"], list(map(bool, encoded["assistant_masks"]))
        spans = [self._span(messages, index, text) for index in turns]
        start, end = spans[-1]
        if turns[-1] == len(messages) - 1 and not text[start:end].rstrip().endswith(self._closers):
            # The template closes the last turn with no token, and the model would never learn to stop.
            text = text[:end] + (tokenizer.eos_token or "")
            spans[-1] = start, len(text)
        return self._mark(text, spans)

    def _span(self, messages: Messages, index: int, text: str) -> tuple[int, int]:
        """Where in `text` an assistant's turn is: what changes when it is replaced, and the token that ends it.

        Rendering ever longer beginnings would not do, since many templates write the last turn unlike earlier ones.
        """
        other = self._render([*messages[:index], _STAND_IN, *messages[index + 1 :]])
        if other == text:
            raise ValueError("The chat template does not write the assistant's text; give another as --chat_template.")
        start = _alike(text, other)
        end = len(text) - _alike(text[start:][::-1], other[start:][::-1])
        if index and text[:start].startswith(prompt := self._render(messages[:index], add_generation_prompt=True)):
            # What follows the prompt is generated too, such as an empty block of thoughts.
            start = len(prompt) if prompt != self._render(messages[:index]) else start
        return start, end + len(self._closing(messages[:index], text[end:]))

    def _closing(self, earlier: Messages, rest: str) -> str:
        """The beginning of `rest`, the text after an assistant's words, that belongs to that turn."""
        as_last = self._render([*earlier, _STAND_IN]).rpartition(_STAND_IN["content"])[2]
        shared = rest[: _alike(rest, as_last)]
        if shared.strip() and shared == as_last and not self._special.sub("", shared.rstrip()):
            return shared.rstrip()  # special tokens only, one or several
        token = self._special.search(rest)
        if token and (token.end() <= len(shared) or not rest[: token.start()].strip()):
            return rest[: token.end()]  # where turns have no closing, the next one's opening is what stops the model
        return shared

    def _render(self, messages: Messages, **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The chat template refuses a conversation ({error}): {messages!s:.200}") from error

    def _mark(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[bool]]:
        """The tokens of `text`, and which lie in a span. This needs no offsets, which some tokenizers lack."""
        beginnings = [text[:place] for span in spans for place in span]
        tokens, *others = self._tokenizer([text, *beginnings], add_special_tokens=False, verbose=False)["input_ids"]
        learnt = [False] * len(tokens)
        for before, through in zip(others[::2], others[1::2], strict=True):
            for place in range(_alike(tokens, before), min(len(through), len(tokens))):
                learnt[place] = True
        return tokens, learnt


def _alike(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the beginning that both share."""
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
