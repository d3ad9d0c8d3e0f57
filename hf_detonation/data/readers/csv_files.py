"""CSV and TSV files. The header is the first row that names the wanted columns, and it shows the delimiter."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ...config.validation import either
from .base import File, Records
from .columns import TWICE, Columns, MissingColumn, by_name, find, lacking, plain, same
from .data_arguments import DataArguments
from .decoding import MAX_CHARACTERS, TOO_LONG, lines_of

_HEAD_LINES = 100
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")
_SAY_IF_QUOTED = (
    "If quotation marks are ordinary text in this file, pass --quoted_cells false; if not, pass --quoted_cells true."
)
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


@dataclass
class _Row:
    line: int
    cells: list[str]
    delimiter: str


class Csv(File):
    delimiter = ","

    def records(self, columns: Columns) -> Records:
        return _records(self.path, self.delimiter, self.arguments, columns)


class Tsv(Csv):
    delimiter = "\t"


def _records(path: Path, usual: str, arguments: DataArguments, columns: Columns) -> Records:
    """Each row's place, and its cells by name or why it is skipped. `usual` is the delimiter of the file's ending."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_CHARACTERS))
    header = _find_header(path, usual, arguments, columns)
    names = [name.strip() for name in header.cells]
    while not names[-1]:
        names.pop()
    by_header = by_name([(name, name) for name in names])
    for name in (name for column in columns.values() for name in column.names):
        if find(by_header, name) is TWICE:
            raise ValueError(f"{path}, line {header.line}: the header names the column {name!r} twice; rename one.")
    yield from ((f"{path}, line {line}", "above the header") for line in range(1, header.line))
    # In a table that is laid out as `a, b`, the space belongs to the delimiter.
    spaced = len(names) > 1 and all(name.startswith(" ") for name in header.cells[1 : len(names)])
    plain_names = set(map(plain, header.cells)) | {""}
    for line, cells in islice(_rows_from(path, header, arguments, spaced), 1, None):
        place = f"{path}, line {line}"
        if not any(map(str.strip, cells)):
            yield place, "blank"
        elif len(cells) < len(names) or any(map(str.strip, cells[len(names) :])) or len(header.cells) == 1 < len(cells):
            raise ValueError(
                f"{place} has {len(cells)} cell(s), but the header on line {header.line} names {len(names)}. Put "
                f"quotation marks around a cell that holds {header.delimiter!r} or a line break, or see --delimiter."
            )
        elif arguments.quoted_cells is None and header.delimiter == "\t" and _may_be_rows(cells):
            raise ValueError(
                f"{place} starts a quoted cell whose lines may also be rows of their own. {_SAY_IF_QUOTED}"
            )
        elif len(names) > 1 and all(map(same, cells, names)):  # files that were joined
            yield place, "repeating the header"
        elif len(names) > 1 and _holds_just(cells, plain_names):
            raise ValueError(
                f"{place} repeats the header of line {header.line} in another order. Save each table as a file, "
                "and name their folder."
            )
        else:
            yield place, dict(zip(names, cells, strict=False))


def _holds_just(cells: list[str], names: set[str]) -> bool:
    return all(len(cell) <= 300 and plain(cell) in names for cell in cells) and {"", *map(plain, cells)} == names


def _may_be_rows(cells: list[str]) -> bool:
    """Many TSV files have no quoting. Two stray marks in one then seem to enclose all that lies between them."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines if line.strip())


def _reader(lines: Iterator[str], delimiter: str, arguments: DataArguments, **options: Any) -> Any:
    quoting: Any = csv.QUOTE_NONE if arguments.quoted_cells is False else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)


def _rows_from(path: Path, header: _Row, arguments: DataArguments, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    start, length = header.line, 0
    unsure = arguments.quoted_cells is None and header.delimiter == "\t"
    marks: dict[bool, int] = {}  # the first row whose quotation marks open a cell, and the first whose do not

    def limited() -> Iterator[str]:
        nonlocal length
        for line in islice(lines_of(path, arguments.encoding), header.line - 1, None):
            if (length := length + len(line)) > MAX_CHARACTERS + 1:
                raise ValueError(
                    f"{path}, line {start}: this row {TOO_LONG}; look for a quotation mark that is not closed."
                )
            if unsure and length == len(line) and '"' in line:  # the first line of a row
                marks.setdefault(line.startswith('"') or '\t"' in line, start)
                if len(marks) == 2:
                    raise ValueError(
                        f"{path}, line {marks[True]} has a cell in quotation marks, but line {marks[False]} has one "
                        f"as ordinary text. {_SAY_IF_QUOTED}"
                    )
            yield line

    reader = _reader(limited(), header.delimiter, arguments, strict=True, skipinitialspace=spaced)
    try:
        for cells in reader:
            yield start, cells
            start, length = header.line + reader.line_num, 0
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {start}: a quotation mark is not closed at the end of its cell ({error}). Inside a quoted "
            'cell, write it as "". If quotation marks are ordinary text in this file, pass --quoted_cells false.'
        ) from error


def _head(path: Path, delimiter: str, arguments: DataArguments) -> Iterator[_Row]:
    lines = islice(lines_of(path, arguments.encoding), _HEAD_LINES)
    reader, line = _reader(lines, delimiter, arguments), 1
    with suppress(csv.Error):
        for cells in reader:
            if any(map(str.strip, cells)):
                # A mark that follows a space is still there.
                yield _Row(line, [re.sub(r'^( +)"(.*)"$', r"\1\2", cell[:300]) for cell in cells], delimiter)
            line = reader.line_num + 1


def _find_header(path: Path, usual: str, arguments: DataArguments, columns: Columns) -> _Row:
    stated = _SEP_LINE.fullmatch(next(lines_of(path, arguments.encoding), ""))
    delimiters = list(arguments.delimiter or (stated[1] if stated else dict.fromkeys(usual + ",;\t|")))
    heads = [list(_head(path, delimiter, arguments))[bool(stated) :] for delimiter in delimiters]
    fitting = [row for head in heads for row in head if not lacking(_named(row), columns)]
    if not fitting:
        if not any(heads):
            raise ValueError(f"{path} is empty.")
        likely = _likely_header(heads)
        advice = f" Those are the cells of line {likely.line}; if it is not the header, add one or see --delimiter."
        raise MissingColumn.among(str(path), lacking(_named(likely), columns)[0], likely.cells, advice)
    line = min(row.line for row in fitting)
    first = [row for row in fitting if row.line == line]
    split = [row for row in first if len(row.cells) > 1]
    if len(split) > 1:
        choices = either(repr(row.delimiter) for row in split)
        raise ValueError(f"{path}, line {line}: the cells may be separated by {choices}; say which with --delimiter.")
    header = (split or first)[0]
    if rival := _header_above(header, heads[delimiters.index(header.delimiter)]):
        advice = f" Those are the cells of line {rival.line}; if the header is line {line}, remove the lines above it."
        raise MissingColumn.among(str(path), lacking(_named(rival), columns)[0], rival.cells, advice)
    return header


def _header_above(header: _Row, head: list[_Row]) -> _Row | None:
    """A row of data may name a column by chance, as `7,text,Hello` does. It then has a full row above it."""

    def filled(row: _Row) -> int:
        return sum(bool(cell.strip()) for cell in row.cells)

    above = [row for row in head if row.line < header.line and len(row.cells) == len(header.cells)]
    rival = next((row for row in above if filled(row) >= max(2, filled(header))), None)
    if rival is None:
        return None
    others = [row.cells for row in head if row.line > rival.line and not all(map(same, row.cells, header.cells))]
    recurs = any(cell.strip() and cell == name for row in others for cell, name in zip(row, header.cells, strict=False))
    return rival if recurs or any(_NUMBER.fullmatch(cell.strip()) for cell in header.cells) else None


def _named(row: _Row) -> dict[str, str]:
    return dict.fromkeys(row.cells, "")


def _likely_header(heads: list[list[_Row]]) -> _Row:
    """For the message only: the first full row, under the delimiter that gives most rows one width."""
    guesses = []
    for head in filter(None, heads):
        width, count = Counter(len(row.cells) for row in head).most_common(1)[0]
        rows = [row for row in head if len(row.cells) == width]
        guesses.append((count * (width > 1), max(rows, key=lambda row: sum(map(bool, row.cells)))))
    return max(guesses, key=lambda guess: guess[0])[1]
