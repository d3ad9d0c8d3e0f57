"""Opens users' files, and says where one cannot be read."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

MAX_CHARACTERS = 32_000_000
"""In a line or a record. The longest novels have about ten million."""
TOO_LONG = f"is longer than the limit of {MAX_CHARACTERS:,} characters"

codecs.register_error("hf_detonation.mark", lambda error: ("\0", error.end))


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            # Not by the ending: browsers unpack a .gz and keep its name, and a .parquet.gzip is not gzip.
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(
            f"{path} cannot be read: {error}. Check that it is whole and readable, or copy it again."
        ) from error


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Every kind of line break reads as a line feed."""
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{path} cannot be read as {encoding} at line {_first_bad_line(path, encoding)}: {error}. "
            "Name its encoding with --encoding, such as cp1252 or utf-16."
        ) from error


def _first_bad_line(path: Path, encoding: str) -> int:
    """The decoder works ahead of the reader, so this reads again, with a mark in place of the fault."""
    line = 1
    with open_bytes(path) as file, suppress(UnicodeError):
        text = io.TextIOWrapper(file, encoding, errors="hf_detonation.mark")
        while chunk := text.read(1 << 16):
            before, mark, _ = chunk.partition("\0")
            line += before.count("\n")
            if mark:
                break
    return line


def refuse_nul(text: str) -> None:
    """Inside `open_text`."""
    if "\0" in text:
        raise UnicodeError("it holds NUL characters, as UTF-16 read as UTF-8 does, or is not text")


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS + 1), ""), 1):
            refuse_nul(line)
            if len(line) > MAX_CHARACTERS and line[-1] != "\n":
                raise ValueError(f"{path}, line {number} {TOO_LONG}; split it, or check the file's format.")
            yield line.removeprefix("\ufeff")
