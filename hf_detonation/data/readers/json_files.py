"""The records of a JSON file, whatever its ending says about its layout."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from ...config.validation import either
from .base import File, Records
from .columns import ABSENT, Columns, MissingColumn, by_name, find, lacking, names_in, outermost
from .json_values import JsonValues, is_array, is_object, open_json

_MAX_KEYS = 1000


class Json(File):
    def records(self, columns: Columns) -> Records:
        only = next(iter(columns.values())) if len(columns) == 1 else None
        for number, (line, record) in enumerate(_records(self.path, self.arguments.encoding, columns), 1):
            place = f"{self.name}, line {line}" + f" (record {number})" * (line != number)
            if record is None or record == {}:
                yield place, "blank"
            elif isinstance(record, dict):
                yield place, record
            elif only and isinstance(record, list if only.kind == "messages" else str):
                yield place, {only.name: record}
            else:
                example = ", ".join(f'"{column.name}": ...' for column in columns.values())
                raise ValueError(f"{place} holds {str(record)[:40]}, where a record such as {{{example}}} is expected.")


def _records(path: Path, encoding: str, columns: Columns) -> Iterator[tuple[int, Any]]:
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
    with open_json(path, encoding) as file:
        values = file.values()
        if not is_object(first := next(values, None)):
            return None
        pairs = [(key, _start_of(value, file)) for key, value in islice(_items(first), _MAX_KEYS)]
        return by_name(pairs) if len(pairs) == _MAX_KEYS or next(values, ABSENT) is ABSENT else None


def _start_of(value: Any, file: JsonValues) -> Any:
    """Of an array or an object, which may have any size, only the first entries are kept."""
    if not is_array(value) and not is_object(value):
        return file.whole(value)
    entries = ((key, file.whole(entry)) for key, entry in _items(value))
    first = dict(islice(entries, 1 if is_array(value) else 100))
    deque(entries, maxlen=0)  # one by one, as the limit is that of a record
    return list(first.values()) if is_array(value) else first


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    return value.items() if is_object(value) else enumerate(value if is_array(value) else ())


def _sequence(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """JSON Lines, records that span lines, or arrays of records."""
    with open_json(path, encoding) as file:
        for value in chain(file.leading_lines(), file.values()):
            for record in value if is_array(value) else [value]:
                yield file.line, file.whole(record)


def _entries(path: Path, encoding: str, under: str | None) -> Iterator[tuple[Any, int, Any]]:
    """The key, line and value of each entry of the file's object, or of what it holds `under` a name."""
    with open_json(path, encoding) as file:
        values = file.values()
        rows = next(values)
        for name, value in rows.items() if under is not None else ():
            if name == under:
                rows = value
                break
            _start_of(value, file)
        for key, value in _items(rows):
            yield key, file.line, file.whole(value)
        if under is None and next(values, ABSENT) is not ABSENT:
            raise ValueError("more follows the object that holds the rows")


def _zipped(path: Path, encoding: str, names: list[str]) -> Iterator[tuple[int, Any]]:
    for cells in zip_longest(*(_entries(path, encoding, name) for name in names)):
        line = next(filter(None, cells))[1]
        if None in cells or len({key for key, _, _ in cells}) > 1:
            raise ValueError(f"{path}, line {line}: the columns {' and '.join(names)} differ in their rows.")
        yield line, {name: value for name, (_, _, value) in zip(names, cells, strict=True)}
