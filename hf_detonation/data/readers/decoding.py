"""Opens users' files, and says where one cannot be read."""

import codecs
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from fsspec.compression import compr

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

COMPRESSIONS = {".gz": None, ".gzip": None, ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
"""fsspec's name for each ending. Gzip is known by its first bytes, as browsers unpack a .gz and keep its name."""
MAX_CHARACTERS = 32_000_000
"""In a line or a record. The longest novels have about ten million."""
TOO_LONG = f"is longer than the limit of {MAX_CHARACTERS:,} characters"

codecs.register_error("hf_detonation.mark", lambda error: ("\0", error.end))


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            start = file.peek(4)[:4]
            name = "gzip" if start.startswith(b"\x1f\x8b") else COMPRESSIONS.get(path.suffix.lower())
            # A .parquet.zstd is often plain Parquet, whose columns are compressed.
            yield compr[None if start == b"PAR1" else name](file, mode="rb")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, ZstdError) as error:
        raise ValueError(
            f"{path} cannot be read: {error}. Check that it is whole, readable and of the kind that its ending says, "
            "or copy it again."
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
