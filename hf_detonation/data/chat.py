"""Conversations as tokens, with labels on the assistant's turns only."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile
from typing import Any

from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from ..config.validation import check_whole
from .chat_templates import MARK, ChatTemplate, Tools, tools_in, with_argument
from .prompts import ANSWERS, CONVERSATIONS, PROMPTS, TemplateArguments, column_or
from .readers.columns import Column
from .readers.messages import Messages
from .rows import has_columns, load_rows
from .tokens import IGNORED, encode_rows

_MARKERS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = {"role": "assistant", "content": "\ue000"}  # a character for private use, which no text begins with


@dataclass
class ChatArguments(TemplateArguments):
    """Conversations, or prompts with their completions."""

    messages_column: str = field(default="messages", metadata={"help": "The column that holds a conversation."})
    prompt_column: str = field(default="prompt", metadata={"help": "Without that: the column of prompts."})
    completion_column: str = field(default="completion", metadata={"help": "The column of their answers."})
    max_length: int = field(default=1024, metadata={"help": "Tokens per example; the rest is cut off."})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("max_length", self.max_length, 2)


def load_chats(
    arguments: ChatArguments, tokenizer: Any, *, seed: int = 0, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> tuple[Any, Any]:
    """The training and the held-out examples. The tokenizer gets the chosen template. Every process must call this."""
    arguments.set_template(tokenizer)
    columns = _columns(arguments, timeout_seconds) | arguments.tools()
    train, held_out = load_rows(arguments, columns, seed=seed, timeout_seconds=timeout_seconds)
    encode, option = ChatEncoder(tokenizer, arguments.max_length), f"max_length={arguments.max_length}"
    return encode_rows(train, encode, "training", option), encode_rows(held_out, encode, "held-out", option)


def _columns(arguments: ChatArguments, timeout_seconds: float) -> dict[str, Column]:
    flags = "--messages_column, or --prompt_column and --completion_column,"
    whole = {"messages": column_or("messages", CONVERSATIONS, arguments.messages_column, flags, "messages")}
    pair = {
        "prompt": column_or("prompt", PROMPTS, arguments.prompt_column, flags, "messages", "user"),
        "completion": column_or("completion", ANSWERS, arguments.completion_column, flags, "messages", "assistant"),
    }
    pair_is_named = (arguments.prompt_column, arguments.completion_column) != tuple(pair) or arguments.context_columns
    if arguments.messages_column != "messages" or (
        not pair_is_named and has_columns(arguments, whole, timeout_seconds=timeout_seconds)
    ):
        return arguments.with_context(whole, "messages", texts=False)
    return arguments.with_context(pair, "prompt")


class ChatEncoder:
    """Encodes a row of `messages`, or of a `prompt` and a `completion`, each a list of messages, and its `tools`."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer, self._template, self._max_length = tokenizer, ChatTemplate(tokenizer), max_length
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._closers = tuple(sorted({*added, *tokenizer.all_special_tokens}, key=lambda token: (-len(token), token)))
        self._special = re.compile("|".join(map(re.escape, self._closers)))

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        tools, prompt = tools_in(row), row.get("prompt", [])
        messages = prompt + row["messages" if "messages" in row else "completion"]
        if self._tokenizer.chat_template is None and not tools and _is_one_answer(prompt, messages):
            tokens, learnt = self._plain("\n\n".join(turn["content"] for turn in prompt), messages[-1]["content"])
        else:
            tokens, learnt = self._conversation(messages, tools, len(prompt))
        labels = [token if place and learnt[place] else IGNORED for place, token in enumerate(tokens)]
        most = self._max_length
        return {"input_ids": tokens[:most], "labels": labels[:most], "cut": len(tokens) > most}

    def _plain(self, prompt: str, completion: str) -> tuple[list[int], list[bool]]:
        """For a base model: the two texts as they are, one after the other."""
        tokenizer = self._tokenizer
        begin = tokenizer.bos_token if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else ""
        text = begin + prompt + completion + (tokenizer.eos_token or "")
        return self._mark(text, [(len(begin + prompt), len(text))])

    def _conversation(self, messages: Messages, tools: Tools, first: int) -> tuple[list[int], list[bool]]:
        """The assistant's turns are learnt from message `first` on."""
        tokenizer = self._tokenizer
        if tokenizer.chat_template is None:
            raise ValueError("The tokenizer has no chat template; give a Jinja file as --chat_template.")
        turns = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
        if not turns:
            raise ValueError(f"A conversation has no turn whose role is 'assistant' to learn from: {messages!s:.200}")
        text = self._template.render_whole(messages, tools)
        if first == 0 and tokenizer.is_fast and _MARKERS.search(tokenizer.get_chat_template(tools=tools)):
            encoded = self._template.apply(messages, tools, return_dict=True, return_assistant_tokens_mask=True)
            tokens, learnt = encoded["input_ids"], list(map(bool, encoded["assistant_masks"]))
            for index in (index for index in turns if messages[index].get("tool_calls")):
                _, call = self._mark(text, [self._span(messages, tools, index, text)])
                if not any(map(min, learnt, call)):  # markers that were written with only text in mind
                    learnt = list(map(max, learnt, call))
            return tokens, learnt
        spans = [self._span(messages, tools, index, text) for index in turns]
        start, end = spans[-1]
        if turns[-1] == len(messages) - 1 and not text[start:end].rstrip().endswith(self._closers):
            # The template closes the last turn with no token, and the model would never learn to stop.
            text = text[:end] + (tokenizer.eos_token or "")
            spans[-1] = start, len(text)
        return self._mark(text, spans)

    def _span(self, messages: Messages, tools: Tools, index: int, text: str) -> tuple[int, int]:
        """Where in `text` an assistant's turn is: what changes when it is replaced, and the token that ends it.

        Rendering ever longer beginnings would not do, since many templates write the last turn unlike earlier ones.
        """
        render = partial(self._template.render, tools=tools)
        earlier, turn, later = messages[:index], messages[index], messages[index + 1 :]
        after_results = dropwhile(lambda each: "tool_calls" in turn and each["role"] == "tool", later)
        other = render([*earlier, _STAND_IN, *after_results])
        if other == text:
            raise ValueError("The chat template does not write the assistant's text; give another as --chat_template.")
        start = _alike(text, other)
        if index and text[:start].startswith(prompt := render(earlier, add_generation_prompt=True)):
            # What follows the prompt is generated too, such as an empty block of thoughts.
            start = len(prompt) if prompt != render(earlier) else start
        if "tool_calls" not in turn:
            end = len(text) - len(_same_end(text[start:], other[start:]))
            as_last = render([*earlier, _STAND_IN]).rpartition(_STAND_IN["content"])[2]
            return start, end + len(self._closing(as_last, text[end:]))
        # Results depend on their calls, so the end is found with a turn that differs only in what it says.
        *calls, last = turn["tool_calls"]
        words = turn["content"] and turn["content"] + MARK
        changed = turn | {"content": words, "tool_calls": [*calls, with_argument(last, MARK)]}
        rest = _same_end(text, render([*earlier, changed, *later]))
        as_last = _same_end(render([*earlier, turn]), render([*earlier, changed]))
        return start, len(text) - len(rest) + len(self._call_closing(as_last, rest))

    def _call_closing(self, as_last: str, rest: str) -> str:
        """As `_closing`, for the text after a call's arguments, which may have several special tokens among others."""
        shared = rest[: _alike(rest, as_last)]
        closed = max((token.end() for token in self._special.finditer(shared)), default=0)
        if closed and not shared[closed:].strip():
            return rest[:closed]
        following = self._special.search(rest, closed)
        return rest[: following.end()] if following and following.start() <= len(shared) else shared

    def _closing(self, as_last: str, rest: str) -> str:
        """The beginning of `rest`, the text after an assistant's words, that belongs to that turn.

        `as_last` is what follows those words where the turn is the last.
        """
        shared = rest[: _alike(rest, as_last)]
        if shared.strip() and shared == as_last and not self._special.sub("", shared.rstrip()):
            return shared.rstrip()  # special tokens only, one or several
        token = self._special.search(rest)
        if token and (token.end() <= len(shared) or not rest[: token.start()].strip()):
            return rest[: token.end()]  # where turns have no closing, the next one's opening is what stops the model
        return shared

    def _mark(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[bool]]:
        """The tokens of `text`, and which lie in a span. This needs no offsets, which some tokenizers lack."""
        beginnings = [text[:place] for span in spans for place in span]
        tokens, *others = self._tokenizer([text, *beginnings], add_special_tokens=False, verbose=False)["input_ids"]
        learnt = [False] * len(tokens)
        for before, through in zip(others[::2], others[1::2], strict=True):
            for place in range(_alike(tokens, before), min(len(through), len(tokens))):
                learnt[place] = True
        return tokens, learnt


def _is_one_answer(prompt: Messages, messages: Messages) -> bool:
    """Whether a single text answers a prompt that has no earlier answers."""
    asked = [turn["role"] for turn in prompt if turn["role"] != "system"]
    return len(asked) == 1 == len(messages) - len(prompt) and "tool_calls" not in messages[-1]


def _same_end(one: str, other: str) -> str:
    return one[len(one) - _alike(one[::-1], other[::-1]) :]


def _alike(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the beginning that both share."""
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
