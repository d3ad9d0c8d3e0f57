"""Joins a prompt that is spread over several columns, as in Alpaca files."""

from typing import Any

from .columns import Columns
from .messages import Messages


def joined(row: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """The row without the columns that are part of another. Blank lines go between texts."""
    parts = {key: row.pop(key) for key, column in columns.items() if column.part_of}
    whole = next((column.part_of for column in columns.values() if column.part_of), None)
    if whole is None or row[whole] is None or not any(parts.values()):
        return row
    is_text = isinstance(row[whole], str)
    messages: Messages = [{"role": "user", "content": row[whole]}] if is_text else row[whole]
    system, history = parts.pop("system", None), parts.pop("history", None) or []
    if any(parts.values()):
        question = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
        question["content"] = _question(question["content"], parts)
    opening = messages[:1] if messages[0]["role"] == "system" else []
    own = opening[0]["content"] if opening else ""
    if system and system not in own:
        own = "\n\n".join(filter(None, (system, own)))
    messages = [{"role": "system", "content": own}] * bool(own) + history + messages[len(opening) :]
    return row | {whole: "\n\n".join(message["content"] for message in messages) if is_text else messages}


def _question(text: str, parts: dict[str, str | None]) -> str:
    """A prompt may have been made from the other columns, and then holds them already. An instruction never was."""
    instruction = parts.pop("instruction", None)
    others = [part for part in parts.values() if part and (text == instruction or part not in text)]
    before = [instruction] if instruction and instruction not in text else []
    return "\n\n".join([*before, text, *others])
