"""Turns a cell into the kind of value that a recipe wants. `None` stands for an empty one."""

import json
import reprlib
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any

from .columns import ABSENT, Column, find
from .images import image_of

_ROLES = {"human": "user", "gpt": "assistant"}  # as in ShareGPT files


def convert(cell: Any, column: Column, folder: Path | None) -> Any:
    """`folder` is where the relative path of an image starts."""
    if cell is None or cell is ABSENT or (isinstance(cell, float) and cell != cell):
        return None
    if isinstance(cell, str) and not cell.strip():
        return None
    match column.kind:
        case "label":
            return _label_of(cell)
        case "image":
            return image_of(cell, folder)
        case "messages":
            return _messages_of(cell, column.role)
    return _text_of(cell)


def _label_of(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():  # pandas makes floats of a column that has gaps
        cell = int(cell)
    if not isinstance(cell, str | int) or len(str(cell)) > 1000:
        raise ValueError(f"holds {reprlib.repr(cell)}, not the name or number of one class")
    return unicodedata.normalize("NFC", str(cell).strip())  # macOS takes the accents in folder names apart


def _is_text(cell: Any) -> bool:
    """A title such as 1984 is often saved as a number. Booleans and NaN are no text."""
    return type(cell) in (str, int, float, Decimal) and cell == cell


def _text_of(cell: Any) -> str:
    if not _is_text(cell):
        inner = f" (a dotted name reaches into it: {', '.join(list(cell)[:10])})" if isinstance(cell, dict) else ""
        raise ValueError(f"holds {reprlib.repr(cell)}, not text{inner}")
    text = str(cell)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds {text[error.start]!r}, which is half of a character") from None
    return text


def _messages_of(cell: Any, lone_role: str | None) -> list[dict[str, str]] | None:
    expected = 'a list of messages such as [{"role": "user", "content": "Hello"}]'
    try:
        turns = json.loads(cell) if isinstance(cell, str) else cell  # a table holds them as JSON
    except (ValueError, RecursionError):
        turns = None
    chat = isinstance(turns, list) and turns and all(_either_field(turn, "role", "from") for turn in turns)
    if lone_role and _is_text(cell) and not chat:
        return [{"role": lone_role, "content": _text_of(cell)}]
    if not isinstance(turns, list):
        raise ValueError(f"holds {reprlib.repr(cell)}, not {expected}")
    messages = []
    for turn in turns:
        role, content = _either_field(turn, "role", "from"), _either_field(turn, "content", "value")
        if _either_field(turn, "tool_calls", "function_call"):
            raise ValueError("holds a tool call, which is not read; write it into the message's content")
        if isinstance(content, list) and all(_is_text(find(piece, "text")) for piece in content):
            content = "".join(str(find(piece, "text")) for piece in content)
        if not isinstance(role, str) or not _is_text(content):
            raise ValueError(f"holds {reprlib.repr(turn)}, which has no role or no text, in {expected}")
        role = role.strip().lower()
        messages.append({"role": _ROLES.get(role, role), "content": _text_of(content)})
    return messages or None


def _either_field(turn: Any, *names: str) -> Any:
    return next((value for name in names if (value := find(turn, name)) not in (ABSENT, None)), None)
