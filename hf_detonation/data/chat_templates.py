"""A tokenizer's chat template: how it wants tool calls spelt, and whether it shows all of a conversation."""

import json
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count, product
from typing import Any

from .readers.messages import Messages

Tools = list[dict[str, Any]] | None

MARK = "zzqzz"
"""No text holds it, no template escapes it, and as a key it sorts last."""
_ANOTHER = "Give a template that does as --chat_template"
_CALL = {"id": "call_0123456789", "type": "function", "function": {"name": MARK, "arguments": '{"a": "b"}'}}
_SAMPLE: Messages = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
]


@dataclass(frozen=True)
class _Spelling:
    """Templates differ in what they take. The first is transformers' own way."""

    arguments_as_text: bool = False
    short_ids: bool = False

    def __call__(self, messages: Messages) -> Messages:
        """Each call also gets an id, and each result the id and the name of its call."""
        spelt, waiting, numbers = [], [], count(1)
        for message in messages:
            if message.get("tool_calls"):
                calls = [self._call(call, next(numbers)) for call in message["tool_calls"]]
                waiting = [(given.get("id"), call) for given, call in zip(message["tool_calls"], calls, strict=True)]
                message = message | {"tool_calls": calls}
            elif message["role"] == "tool" and waiting:
                ids, names = [given for given, _ in waiting], [call["function"]["name"] for _, call in waiting]
                own, name = message.get("tool_call_id", ""), message.get("name")
                _, call = waiting.pop(ids.index(own) if own in ids else names.index(name) if name in names else 0)
                message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
            spelt.append(message)
        return spelt

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        function = call["function"]
        if not self.arguments_as_text:
            function = function | {"arguments": json.loads(function["arguments"])}
        own = call.get("id") if not self.short_ids else None
        return {"id": own or f"call{number:05d}", "type": "function", "function": function}  # Mistral's have 9 letters


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._apply = tokenizer.apply_chat_template

    def apply(self, messages: Messages, tools: Tools = None, **options: Any) -> Any:
        """As `apply_chat_template`, for messages as `load_rows` gives them."""
        try:
            return self._apply(self.spelt(messages), tools=tools, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(
                f"The chat template refuses a conversation ({error}): {messages!s:.200}\n"
                "Mend such rows, or give another template as --chat_template."
            ) from error

    def render(self, messages: Messages, tools: Tools = None, **options: Any) -> str:
        return self.apply(messages, tools, tokenize=False, **options)

    def spelt(self, messages: Messages) -> Messages:
        return self._spelling(messages) if any(message.get("tool_calls") for message in messages) else messages

    def render_whole(self, messages: Messages, tools: Tools = None, **options: Any) -> str:
        """As `render`, but raises if a turn, a call or a tool is left out. Each gets a mark that must come through."""
        faults: dict[str, str] = {}

        def mark(fault: str) -> str:
            faults[new := f"{MARK}{len(faults)}z"] = fault
            return new

        def marked(number: int, message: dict[str, Any]) -> Iterator[tuple[str, Any]]:
            if (text := message["content"]).strip() or message["role"] == "tool":
                whose = "the tool's result" if message["role"] == "tool" else f"the {message['role']}'s text"
                way_out = ", or leave the column out with --system_column none" * (message["role"] == "system")
                yield "content", text + mark(f"{whose} in turn {number}, {reprlib.repr(text)}. {_ANOTHER}{way_out}")
            if calls := message.get("tool_calls"):
                fault = f"the call of {{!r}} in turn {number}. {_ANOTHER}"
                yield "tool_calls", [with_argument(c, mark(fault.format(c["function"]["name"]))) for c in calls]

        marked_messages = [message | dict(marked(number, message)) for number, message in enumerate(messages, 1)]
        marked_tools = []
        for tool in tools or ():
            name = tool["function"]["name"]
            name += mark(f"the tool {name!r}. {_ANOTHER}, or leave the list of tools out with --tools_column none")
            marked_tools.append(tool | {"function": tool["function"] | {"name": name}})
        text, shown = (
            self.render(messages, tools, **options),
            self.render(marked_messages, marked_tools or None, **options),
        )
        if fault := next((fault for each, fault in faults.items() if each not in shown), None):
            raise ValueError(f"The chat template does not write {fault}.\nThe conversation is {messages!s:.200}")
        return text

    @cached_property
    def _spelling(self) -> _Spelling:
        """The first that the template takes, and does not write as Python would."""
        for short_ids, as_text in product((False, True), repeat=2):
            with suppress(Exception):
                spelling = _Spelling(as_text, short_ids)
                text = self._apply(spelling(_SAMPLE), tokenize=False)
                if MARK in text and "{'a'" not in text:
                    return spelling
        return _Spelling()


def with_argument(call: dict[str, Any], value: str) -> dict[str, Any]:
    """The call with one more argument, after all others."""
    arguments = json.dumps(json.loads(call["function"]["arguments"]) | {MARK: value}, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def tools_in(row: dict[str, Any]) -> Tools:
    return json.loads(row["tools"]) if row.get("tools") else None
