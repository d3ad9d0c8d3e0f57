"""Turns a cell into the kind of value that a recipe wants. `None` stands for an empty one."""

import reprlib
import unicodedata
from pathlib import Path
from typing import Any

from .columns import Column, is_empty
from .images import image_of
from .messages import history_of, messages_of, tools_of
from .texts import text_of


def convert(cell: Any, column: Column, folder: Path | None) -> Any:
    """`folder` is where the relative path of an image starts."""
    if is_empty(cell):
        return None
    match column.kind:
        case "label":
            return _label_of(cell)
        case "image":
            return image_of(cell, folder)
        case "messages":
            return messages_of(cell, column.role)
        case "history":
            return history_of(cell)
        case "tools":
            return tools_of(cell)
    if column.part_of and isinstance(cell, list):  # such as several passages
        return "\n\n".join(map(text_of, cell)) or None
    return text_of(cell)


def _label_of(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():  # pandas makes floats of a column that has gaps
        cell = int(cell)
    if not isinstance(cell, str | int) or len(str(cell)) > 1000:
        raise ValueError(f"holds {reprlib.repr(cell)}, not the name or number of one class")
    return unicodedata.normalize("NFC", str(cell).strip())  # macOS takes the accents in folder names apart
