"""The columns that make up a prompt, and the rows of the recipes that hand their prompts to TRL."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .._upstream.patching import wrap_method
from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from .chat_templates import ChatTemplate, tools_in
from .readers.columns import Column, Columns, same
from .readers.data_arguments import DataArguments
from .rows import has_columns, load_rows

PROMPTS = "instruction", "input"
ANSWERS = "output", "response", "completion"
CONVERSATIONS = "messages", "conversations", "conversation"


def _option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning}, kw_only=True)


@dataclass
class ContextArguments(DataArguments):
    """The columns that join a prompt. Those with the usual names need not be there, and `none` leaves them out."""

    context_columns: list[str] | None = _option(None, "Texts that join the prompt. By default input and context.")
    system_column: str = _option("system", "The column of system prompts.")
    history_column: str = _option("history", "The column of earlier turns.")

    def with_context(self, columns: Columns, whole: str, *, texts: bool = True) -> dict[str, Column]:
        """`columns`, and those that are part of the one under the key `whole`. Without `texts`, only `system` is."""
        parts = {"system": _usually("system", self.system_column, "text")}
        if texts:
            parts["history"] = _usually("history", self.history_column, "history")
            flag = "--context_columns, which may be none"
            for name in self.context_columns or ("instruction", "input", "context"):
                key = name if name == "instruction" else f"{name} in {whole}"
                parts[key] = Column(name, flag, optional=not self.context_columns)
        # An answer is no part of its prompt, nor is a nested column that a flag reaches into.
        others = [each.name.partition(".")[0] for key, each in columns.items() if key != whole or "." in each.name]

        def is_free(name: str) -> bool:
            return not any(same(name, taken) for taken in ("none", *others))

        own = {key: replace(each, aliases=tuple(filter(is_free, each.aliases))) for key, each in columns.items()}
        return own | {key: replace(part, part_of=whole) for key, part in parts.items() if is_free(part.name)}

    def pair_columns(self, source: str, target: str, *, timeout_seconds: float) -> dict[str, Column]:
        """A `source` and a `target` of plain text, with these names. Every process must call this.

        Unless flags name them, other columns join only an instruction: a translation's `system` is no prompt.
        """
        instruction = Column("instruction", "--source_column", aliases=PROMPTS[1:])
        instructs = has_columns(self, {"source": replace(instruction, aliases=())}, timeout_seconds=timeout_seconds)
        columns = {"source": Column(source, "--source_column"), "target": Column(target, "--target_column")}
        if instructs and not has_columns(self, columns, timeout_seconds=timeout_seconds):
            columns["target"] = column_or("target", ANSWERS, target, "--target_column")
            if source == "source":  # in such rows, it says where they are from
                columns["source"] = instruction
        named = self.context_columns or (self.system_column, self.history_column) != ("system", "history")
        return self.with_context(columns, "source") if instructs or named else columns


@dataclass
class TemplateArguments(ContextArguments):
    """For rows that a chat template writes."""

    tools_column: str = _option("tools", "The column that lists the tools that the assistant may call.")
    chat_template: str | None = _option(None, "A Jinja file. By default the tokenizer's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chat_template is not None and not Path(self.chat_template).is_file():
            raise ValueError(f"There is no file {self.chat_template!s:.200}; --chat_template takes a Jinja file.")

    def set_template(self, tokenizer: Any) -> None:
        if self.chat_template is not None:
            tokenizer.chat_template = Path(self.chat_template).read_text(encoding="utf-8-sig")

    def tools(self) -> dict[str, Column]:
        column = _usually("tools", self.tools_column, "tools", aliases=["functions"])
        return {} if same(self.tools_column, "none") else {"tools": column}


def column_or(usual: str, aliases: Sequence[str], name: str, flag: str, *more: Any) -> Column:
    """The column `name`. If that is the `usual` one, the data may also have it under one of the `aliases`."""
    return replace(Column(name, flag, *more), aliases=tuple(aliases) if name == usual else ())


def _usually(usual: str, name: str, kind: str, aliases: Sequence[str] = ()) -> Column:
    return replace(
        column_or(usual, aliases, name, f"--{usual}_column, which may be none", kind), optional=name == usual
    )


def load_prompts(
    arguments: TemplateArguments,
    tokenizer: Any,
    answers: Sequence[str] = (),
    texts: Sequence[str] = (),
    *,
    seed: int = 0,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
) -> tuple[Any, Any]:
    """The training and the held-out rows for TRL: a `prompt`, with the assistant's `answers` and with plain `texts`.

    Each of these keys needs an argument such as `prompt_column`. With a chat template, the prompt and the answers are
    messages, and the tokenizer learns to spell their tool calls. Every process must call this.
    """
    arguments.set_template(tokenizer)
    kind = "messages" if tokenizer.chat_template else "text"

    def column(key: str, aliases: Sequence[str], *more: Any) -> Column:
        return column_or(key, aliases, getattr(arguments, f"{key}_column"), f"--{key}_column", *more)

    columns = {"prompt": column("prompt", (*PROMPTS, *CONVERSATIONS), kind, "user")}
    columns |= {key: column(key, (), kind, "assistant") for key in answers}
    columns |= {key: column(key, ANSWERS) for key in texts}
    columns = arguments.with_context(columns, "prompt") | arguments.tools()
    sets = load_rows(arguments, columns, seed=seed, timeout_seconds=timeout_seconds)
    template = ChatTemplate(tokenizer)

    def checked(row: dict[str, Any]) -> dict[str, Any]:
        if (tools := tools_in(row)) and not (answers and tokenizer.chat_template):
            cause = "TRL offers no tools of a row's own while it generates" if not answers else "There is no template"
            raise ValueError(f"{cause}, but the rows list tools; leave those out with --tools_column none.")
        if not tokenizer.chat_template:
            return {}
        prompt = row["prompt"]
        if not answers:
            if prompt[-1]["role"] == "assistant":
                raise ValueError(f"A prompt ends with the assistant's answer; see --prompt_column: {prompt!s:.200}")
            template.render_whole(prompt, add_generation_prompt=True)
        # Many data sets give each answer as the whole conversation.
        own = {key: _without_prompt(row[key], prompt) for key in answers}
        for answer in own.values():
            template.render_whole(prompt + answer, tools)
        return own

    train, held_out = (rows.map(checked, features=rows.features) for rows in sets)
    wrap_method(tokenizer, "apply_chat_template", _spelling_for(template))
    return train, held_out


def _without_prompt(answer: list[Any], prompt: list[Any]) -> list[Any]:
    repeated = next((place for place, turn in reversed(list(enumerate(answer[:-1], 1))) if turn == prompt[-1]), 0)
    return answer[repeated:] if answer[:repeated] == prompt[len(prompt) - repeated :] else answer


def _spelling_for(template: ChatTemplate) -> Callable[..., Any]:
    def apply(original: Callable[..., Any], conversation: list[Any], *args: Any, **options: Any) -> Any:
        is_batch = isinstance(conversation[0], list)
        spelt = list(map(template.spelt, conversation)) if is_batch else template.spelt(conversation)
        return original(spelt, *args, **options)

    return apply
