"""Walks a JSON file of any size, one value at a time, and knows its line.

The standard decoder does the parsing. Streaming parsers name no lines, and refuse the NaN that Python writes.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

from .columns import by_name
from .decoding import MAX_CHARACTERS, TOO_LONG, refuse_nul

_DECODER = json.JSONDecoder(object_pairs_hook=by_name)
_SPACE = re.compile("[ \t\n\ufeff]*")
_CHUNK = 1 << 16
_MARGIN = 32  # a number or a word that ends this near the buffer's end may have been cut


class Scanner:
    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.line = path, 1
        self._file, self._text, self._at = file, "", 0

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        held = len(self._text) - self._at
        more = self._file.read(max(_CHUNK, min(held, MAX_CHARACTERS - held)))
        if more:
            refuse_nul(more)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def fail(self, cause: str) -> NoReturn:
        raise ValueError(
            f"{self.path} cannot be read as JSON at line {self.line}: {cause}. Mend or remove that record."
        )

    def peek(self) -> str:
        """The next character that is not space; none at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            self.fail(
                f"expected {' or '.join(map(repr, marks))}, but " + (f"found {mark!r}" if mark else "the file ends")
            )
        self._at += 1
        return mark

    def value(self) -> Any:
        self.peek()
        while True:
            fault = None
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                fault, end = error, len(self._text) if error.msg.startswith("Unterminated") else error.pos
            except (ValueError, RecursionError) as error:
                self.fail(str(error))
            if end - self._at > MAX_CHARACTERS:
                self.fail(f"the record {TOO_LONG}")
            if end + _MARGIN < len(self._text) or not self._read_more():
                break
        if fault:
            line = self.line + self._text.count("\n", self._at, fault.pos)
            near = self._text[fault.pos : fault.pos + 30].partition("\n")[0]
            where = f" at {near!r}" * bool(near) + f" on line {line}" * (line > self.line)
            self.fail(re.sub("( starting)? at$", "", fault.msg) + where)
        self._move(end)
        return value

    def entries(self) -> Iterator[Any]:
        """The indices of an array, or the keys of an object. After each, the caller reads or skips its value."""
        closing = "]" if self.take("[{") == "[" else "}"
        index = 0
        while self.peek() != closing:  # so a comma may follow the last entry
            key = index
            if closing == "}":
                if self.peek() != '"':
                    self.fail("expected a name in double quotes")
                key = self.value()
                self.take(":")
            self.peek()
            yield key
            if self.take("," + closing) == closing:
                return
            index += 1
        self.take(closing)

    def start_of_value(self) -> Any:
        """As `value`, but of an array or an object, which may have any size, only the first entries are kept."""
        if self.peek() not in ("[", "{"):
            return self.value()
        is_array, first = self.peek() == "[", {}
        for index, key in enumerate(self.entries()):
            value = self.value()
            if index < (1 if is_array else 100):
                first[key] = value
        return list(first.values()) if is_array else first
