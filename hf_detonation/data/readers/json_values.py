"""The values of a JSON file of any size, each with its line. `json` parses whole lines, and `json_stream` the rest."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import json_stream
from json_stream.base import TokenType, TransientStreamingJSONList, TransientStreamingJSONObject
from json_stream_rs_tokenizer import rust_tokenizer_or_raise

from .columns import by_name
from .decoding import MAX_CHARACTERS, TOO_LONG, open_text, refuse_nul

_DECODER = json.JSONDecoder(object_pairs_hook=by_name)
_CHUNK = 1 << 16


def is_array(value: Any) -> bool:
    return type(value) is TransientStreamingJSONList


def is_object(value: Any) -> bool:
    return type(value) is TransientStreamingJSONObject


class JsonValues:
    """`line` is that of the last token, and `record_line` that of the record being built, or 0."""

    def __init__(self, file: TextIO) -> None:
        self.line, self.record_line, self.ended = 1, 0, False
        self._file, self._held, self._length = file, io.StringIO(), 0
        self._fault: Exception | None = None

    def leading_lines(self) -> Iterator[Any]:
        """The records of JSON Lines, several times as fast as `values`, which goes on from the first other line."""
        while line := self._file.readline(_CHUNK):
            if line.startswith("{") and not line.endswith("\n"):
                line += self._file.readline(MAX_CHARACTERS)
            if line != "\n":
                try:
                    record = _DECODER.decode(line) if line[0] == "{" and len(line) <= MAX_CHARACTERS else None
                except (ValueError, RecursionError):
                    record = None
                if record is None:
                    self._held = io.StringIO(line)
                    return
                yield record
            self.line += 1

    def values(self) -> Iterator[Any]:
        """Arrays and objects are read only as they are walked."""
        return json_stream.load_many(self._pieces(), tokenizer=self._tokens)

    def whole(self, value: Any) -> Any:
        """As plain lists and dicts. The limit on a record counts from one call's end to the next."""
        self.record_line = self.line
        value = _built(value)
        self.record_line = self._length = 0
        return value

    def _read(self, size: int) -> str:
        return self._held.readline(size) or self._file.readline(size)

    def _pieces(self) -> Iterator[str]:
        """A line at most, since the tokenizer reads the next piece only when it needs it.

        `json_stream` refuses half a character even in a column that is not used, a byte-order mark between records,
        and records that touch. So until `_tokens`, NUL stands for a backslash and CR for that mark, neither of which
        the text can hold, and quotation marks have spaces around them.
        """
        marks = 0
        try:
            while piece := self._read(_CHUNK):
                if (len(piece) - len(piece.rstrip("\\"))) % 2:
                    piece += self._read(1)
                refuse_nul(piece)
                if self._length > MAX_CHARACTERS + _CHUNK:
                    raise ValueError(f"the record {TOO_LONG}")
                self._length += len(piece)
                piece = piece.replace("\\\\", "\0\0").replace('\\"', "\0u0022").replace("\\", "\0")
                marks += piece.count('"')
                if marks % 2 and piece.endswith("\n"):
                    raise ValueError("a quotation mark is not closed on its line")
                yield piece.replace("\ufeff", "\r").replace('"', ' " ')
                self.line += piece.endswith("\n")
            self.ended = True
        except Exception as error:  # the tokenizer would turn it into another
            self._fault = error

    def _tokens(self, file: Any) -> Iterator[tuple[int, Any]]:
        """Without the commas, as people leave one after the last entry, and between the records of JSON Lines."""
        depth, last = 0, ","
        try:
            for kind, token in rust_tokenizer_or_raise()(file, buffering=4096, correct_cursor=False):
                mark = token if kind == TokenType.OPERATOR else "v"  # for a value
                if depth and last in "v]}" and mark in "v[{":  # `json_stream` would let that pass
                    raise ValueError("a comma or a colon is missing")
                depth, last = depth + (mark in "[{") - (mark in "]}"), mark
                if kind == TokenType.STRING:
                    token, _ = _DECODER.raw_decode('"' + token[1:-1].replace("\0", "\\").replace("\r", "\ufeff") + '"')
                if mark != ",":
                    yield kind, token
        except ValueError as error:
            raise self._fault or error from None
        if self._fault:
            raise self._fault


def _built(value: Any) -> Any:
    if is_object(value):
        pairs = []
        for name, inner in value.items():
            pairs.append((name, _built(inner)))
        return by_name(pairs)
    return list(map(_built, value)) if is_array(value) else value


@contextmanager
def open_json(path: Path, encoding: str) -> Iterator[JsonValues]:
    with open_text(path, encoding) as text:
        file = JsonValues(text)
        try:
            yield file
        except UnicodeError:
            raise
        except (ValueError, RecursionError) as error:
            cause = re.sub(r"( at)?(: line 1 column| index| end of file).*", "", str(error))  # places in the pieces
            cause += ", as the file ends" * file.ended
            cause += "; JSON has no comments, and needs double quotes" * ("Invalid JSON character" in cause)
            first = file.record_line or file.line
            where = f" (on line {file.line})" * (file.line > first)
            raise ValueError(
                f"{path} cannot be read as JSON at line {first}: {cause}{where}. Mend or remove that record."
            ) from error
