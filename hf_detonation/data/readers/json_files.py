"""The records of a JSON file, whatever its ending says about its layout."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from ...config.validation import either
from .columns import Columns, MissingColumn, by_name, find, lacking, names_in, outermost
from .decoding import open_text
from .json_scanner import Scanner

_MAX_KEYS = 1000
Records = Iterator[tuple[int, Any]]


def json_records(path: Path, encoding: str, columns: Columns) -> Iterator[tuple[str, Any]]:
    """Each record's place, and the record or why it is skipped."""
    only = next(iter(columns.values())) if len(columns) == 1 else None
    for number, (line, record) in enumerate(_records(path, encoding, columns), 1):
        place = f"{path}, line {line}" + f" (record {number})" * (line != number)
        if record is None or record == {}:
            yield place, "blank"
        elif isinstance(record, dict):
            yield place, record
        elif only and isinstance(record, list if only.kind == "messages" else str):
            yield place, {only.name: record}
        else:
            example = ", ".join(f'"{column.name}": ...' for column in columns.values())
            raise ValueError(f"{place} holds {str(record)[:40]}, where a record such as {{{example}}} is expected.")


def _records(path: Path, encoding: str, columns: Columns) -> Records:
    outline = _outline(path, encoding)
    if outline and not lacking(outline, columns):
        # As pandas saves by default: each column holds all its values.
        cells = [(column.kind, find(outline, column.name)) for column in columns.values()]
        if all(isinstance(cell, list | dict) and not _is_one_chat(kind, cell) for kind, cell in cells):
            return _zipped(path, encoding, outermost(outline, columns))
    elif outline:
        lists = {key: value[0] for key, value in outline.items() if isinstance(value, list) and value}
        fitting = [key for key, first in lists.items() if not lacking(first, columns)]
        if len(fitting) > 1:
            raise ValueError(f"{path}: the rows may be those under {either(map(repr, fitting))}; save each as a file.")
        # Failing that, the only list of records, whose columns the message then names.
        if len(fitting := fitting or [key for key, first in lists.items() if isinstance(first, dict)]) == 1:
            return ((line, value) for _, line, value in _entries(path, encoding, fitting[0]))
        if {"columns", "data"} <= lists.keys():
            raise ValueError(f"{path} keeps its column names apart from its rows; save it with orient='records'.")
        if all(isinstance(value, dict) for value in outline.values()):
            _, _, first = next(_entries(path, encoding, None))
            if not lacking(first, columns):  # rows under their ids
                return ((line, value) for _, line, value in _entries(path, encoding, None))
            row = {name: next(iter(values.values()), None) for name, values in outline.items()}
            if not lacking(row, columns):  # as pandas saves a nested column
                return _zipped(path, encoding, outermost(outline, columns))
            raise MissingColumn.among(str(path), lacking(row, columns)[0], names_in(row))
    return _sequence(path, encoding)


def _is_one_chat(kind: str, cell: Any) -> bool:
    return kind == "messages" and isinstance(cell, list) and all(isinstance(first, dict) for first in cell)


def _outline(path: Path, encoding: str) -> dict[str, Any] | None:
    """If the whole file is one object: that, with the start of each array and object in it."""
    with open_text(path, encoding) as file:
        scanner, pairs = Scanner(path, file), []
        if scanner.peek() != "{":
            return None
        for key in islice(scanner.entries(), _MAX_KEYS):
            pairs.append((key, scanner.start_of_value()))
        return by_name(pairs) if len(pairs) == _MAX_KEYS or not scanner.peek() else None


def _sequence(path: Path, encoding: str) -> Records:
    """JSON Lines, records that span lines, or arrays of records."""
    with open_text(path, encoding) as file:
        scanner = Scanner(path, file)
        while mark := scanner.peek():
            for _ in scanner.entries() if mark == "[" else [None]:
                yield scanner.line, scanner.value()
            if scanner.peek() == ",":
                scanner.take(",")


def _entries(path: Path, encoding: str, under: str | None) -> Iterator[tuple[Any, int, Any]]:
    """The key, line and value of each entry of the file's object, or of what it holds `under` a name."""
    with open_text(path, encoding) as file:
        scanner = Scanner(path, file)
        for name in scanner.entries() if under is not None else ():
            if name == under:
                break
            scanner.start_of_value()
        for key in scanner.entries():
            yield key, scanner.line, scanner.value()
        if under is None and scanner.peek():
            scanner.fail("more follows the object that holds the rows")


def _zipped(path: Path, encoding: str, names: list[str]) -> Records:
    for cells in zip_longest(*(_entries(path, encoding, name) for name in names)):
        line = next(filter(None, cells))[1]
        if None in cells or len({key for key, _, _ in cells}) > 1:
            raise ValueError(f"{path}, line {line}: the columns {' and '.join(names)} differ in their rows.")
        yield line, {name: value for name, (_, _, value) in zip(names, cells, strict=True)}
