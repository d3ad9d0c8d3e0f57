"""Conversations, calls and lists of tools, from the forms that people save them in to OpenAI's form."""

import json
import reprlib
from typing import Any

from .columns import ABSENT, TWICE, find
from .texts import is_text, text_of

Messages = list[dict[str, Any]]

_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "human": "user",
    "tool_call": "function_call",
}
_EXPECTED = 'a list of messages such as [{"role": "user", "content": "Hello"}]'


def messages_of(cell: Any, lone_role: str | None) -> Messages | None:
    """A call's `arguments` are JSON text, which the cache of `datasets` keeps to the last digit."""
    turns = _parsed(cell)  # a table holds them as JSON
    turns = [turns] if lone_role and isinstance(turns, dict) and _is_turn(turns) else turns
    turns = list(map(_parsed, turns)) if isinstance(turns, list) else None
    if lone_role and is_text(cell) and not (turns and all(map(_is_turn, turns))):
        return [{"role": lone_role, "content": text_of(cell)}]
    if turns is None:
        raise ValueError(f"holds {reprlib.repr(cell)}, not {_EXPECTED}")
    through_arrow = any(_field(turn, "role") == "user" and find(turn, "tool_calls") is None for turn in turns)
    return [_message_of(turn, through_arrow) for turn in turns] or None


def history_of(cell: Any) -> Messages | None:
    """Earlier turns: messages, or as in Alpaca files, pairs of a question and its answer."""
    pairs = _parsed(cell)
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        roles = "user", "assistant"
        cell = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return messages_of(cell, None)


def tools_of(cell: Any) -> str | None:
    """As JSON text."""
    tools = _parsed(cell) or []
    tools = list(map(_parsed, tools)) if isinstance(tools, list) else [tools]
    described = []
    for tool in tools:
        function = _parsed(_field(tool, "function") or tool)
        if not isinstance(_field(function, "name"), str):
            raise ValueError(f'holds {reprlib.repr(tool)}, not a tool such as {{"name": "add", "parameters": {{}}}}')
        function = without_nulls(function, kept=("default", "const"))
        if "parameters" in function:
            function["parameters"] = _parsed(function["parameters"])
        described.append({"type": "function", "function": function})
    return _json_text(described) if described else None


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Arrow gives each object the keys of all others in its column, with null as their value."""
    if isinstance(value, dict):
        return {key: without_nulls(each, kept) for key, each in value.items() if each is not None or key in kept}
    return [without_nulls(each, kept) for each in value] if isinstance(value, list) else value


def _is_turn(turn: Any) -> bool:
    texts = _field(turn, "content", "value", "tool_calls", "function_call")
    return isinstance(_field(turn, "role", "from"), str) and texts is not None


def _message_of(turn: Any, through_arrow: bool) -> dict[str, Any]:
    role, content = _field(turn, "role", "from"), _field(turn, "content", "value")
    role = _ROLES.get(role.strip().lower(), role.strip().lower()) if isinstance(role, str) else None
    calls = _parsed(_field(turn, "tool_calls") or _field(turn, "function_call")) or []
    if role == "function_call":
        role, calls, content = "assistant", _parsed(content) or [content], ""
    if isinstance(content, list) and (content or role != "tool") and all(map(_is_text_piece, content)):
        content = "".join(str(find(piece, "text")) for piece in content)
    elif role == "tool" and content is not TWICE and not is_text(content):
        content = _json_text(content)
    elif calls and content is None:
        content = ""
    if role is None or not is_text(content):
        raise ValueError(f"holds {reprlib.repr(turn)}, which has no role or no text, in {_EXPECTED}")
    message: dict[str, Any] = {"role": role, "content": text_of(content)}
    if calls:
        if role != "assistant":
            raise ValueError(f"holds a tool call by {role!r}, but only the assistant calls tools")
        calls = without_nulls(calls) if through_arrow else calls
        message["tool_calls"] = list(map(_call_of, calls if isinstance(calls, list) else [calls]))
    if role == "tool":
        message |= {key: text_of(value) for key in ("name", "tool_call_id") if (value := _field(turn, key))}
    return message


def _is_text_piece(piece: Any) -> bool:
    """A tool's result may be a list of records that have a `text` among other things."""
    return is_text(find(piece, "text")) and (_field(piece, "type") is not None or len(piece) == 1)


def _call_of(call: Any) -> dict[str, Any]:
    call = _parsed(call)
    function = _parsed(_field(call, "function") or call)
    name, arguments = _field(function, "name"), _parsed(_field(function, "arguments", "parameters", "args") or {})
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError(
            f'holds the call {call!r:.200}, which is not JSON such as {{"name": "add", "arguments": {{"a": 1}}}}'
        )
    known = {"id": text_of(given)} if (given := _field(call, "id")) else {}
    return known | {"type": "function", "function": {"name": text_of(name), "arguments": _json_text(arguments)}}


def _parsed(value: Any) -> Any:
    """What a text holds as JSON. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _json_text(value: Any) -> str:
    def refuse(inner: Any) -> None:
        raise ValueError("holds a name twice in one object" if inner is TWICE else f"holds {inner!r:.40}, not JSON")

    return text_of(json.dumps(value, ensure_ascii=False, default=refuse))


def _field(turn: Any, *names: str) -> Any:
    return next((value for name in names if (value := find(turn, name)) is not ABSENT and value is not None), None)
