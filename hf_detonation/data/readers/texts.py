"""Which values count as text."""

import reprlib
from decimal import Decimal
from itertools import islice
from typing import Any


def is_text(cell: Any) -> bool:
    """A title such as 1984 is often saved as a number. Booleans and NaN are no text."""
    return type(cell) in (str, int, float, Decimal) and cell == cell


def text_of(cell: Any) -> str:
    if not is_text(cell):
        inner = f" (a dotted name reaches into it: {', '.join(islice(cell, 10))})" if isinstance(cell, dict) else ""
        raise ValueError(f"holds {reprlib.repr(cell)}, not text{inner}")
    text = str(cell)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds {text[error.start]!r}, which is half of a character") from None
    return text
