"""The columns that a recipe wants, and how they are found under the names that people give them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

from ...config.validation import either

ABSENT = object()
TWICE = object()
"""Stands for the value under a name that is given more than once."""
MAX_NAMES = 1000
"""How many of a record's names are searched for one that is spelt differently."""
_NUMBERING = re.compile(r"(.*[ _])?(id|idx|index|uuid)|unnamed: \d+|__.*|")


@dataclass(frozen=True)
class Column:
    """A column by the user's `name`, which `flag` sets. A dotted name reaches into a nested column.

    A `document` is text that plain files give as one continuous whole, where `text` takes them line by line.
    `messages` with a `role` may also be a text, which is then one message in that role.
    Where a row has nothing under `name`, the `aliases` are tried. The data need not have an `optional` column.
    A column that is `part_of` the one under another key is joined to that one, and rows do not have it.
    """

    name: str
    flag: str
    kind: Literal["text", "document", "label", "image", "messages", "history", "tools"] = "text"
    role: str | None = None
    aliases: tuple[str, ...] = ()
    optional: bool = False
    part_of: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @property
    def is_needed(self) -> bool:
        """Whether a row with nothing in it is of no use."""
        return not self.optional and not self.part_of and self.kind != "tools"

    def cell_in(self, record: Any) -> Any:
        """The value, `ABSENT` or `TWICE`."""
        found = ABSENT
        for name in self.names:
            if (cell := find(record, name)) is not ABSENT and not is_empty(found := cell):
                break
        return found


Columns = Mapping[str, Column]


class MissingColumn(ValueError):
    @classmethod
    def among(cls, source: str, column: Column, names: Iterable[str], advice: str = "") -> "MissingColumn":
        shown = [name.strip()[:40] for name in islice(names, 30) if name.strip()]
        way_out = f"set {column.flag} to {either(shown)}" if shown else "it has no columns at all"
        return cls(f"{source} has no column {column.name!r}; {way_out}.{advice}")


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """Without what people do not see or mind in a name: letter case, stray spaces and invisible marks."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "").casefold().split())


def same(name: str, wanted: str) -> bool:
    return len(name) < len(wanted) + 200 and plain(name) == plain(wanted)


def by_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if not pairs:  # `json` calls this for each object, and a file may hold millions of empty ones
        return {}
    record = dict(pairs)
    if len(record) < len(pairs):
        record = {}
        for name, value in pairs:
            record[name] = TWICE if name in record else value
    return record


def find(record: Any, name: str) -> Any:
    """The value, `ABSENT` or `TWICE`. The exact name comes first, and a dot may also be part of a name."""
    if not isinstance(record, Mapping):
        return TWICE if record is TWICE else ABSENT
    if name in record:
        return record[name]
    if alike := [value for key, value in islice(record.items(), MAX_NAMES) if same(key, name)]:
        return alike[0] if len(alike) == 1 else TWICE
    outer, dot, inner = name.partition(".")
    return find(find(record, outer), inner) if dot else ABSENT


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or cell is ABSENT or (isinstance(cell, float) and cell != cell)


def needed(columns: Columns) -> list[Column]:
    return [column for column in columns.values() if column.is_needed]


def lacking(record: Any, columns: Columns) -> list[Column]:
    return [column for column in columns.values() if not column.optional and column.cell_in(record) is ABSENT]


def outermost(names: Iterable[str], columns: Columns) -> list[str]:
    """Those of a source's `names` that hold the `columns`."""
    wanted = [each for column in columns.values() for name in column.names for each in (name, name.partition(".")[0])]
    return [name for name in names if any(same(name, each) for each in wanted)]


def unread(names: Iterable[str], columns: Columns) -> list[str]:
    """Those of a source's `names` that hold none of the `columns`, leaving out such as `id`."""
    record = {name: name for name in names}
    read = [column.cell_in(record) for column in columns.values()]
    read += outermost(record, {key: column for key, column in columns.items() if not column.aliases})
    return [name for name in record if name not in read and not _NUMBERING.fullmatch(plain(name))]


def names_in(record: Mapping[str, Any]) -> list[str]:
    names = []
    for name, value in islice(record.items(), MAX_NAMES):
        inner = islice(value, MAX_NAMES) if isinstance(value, Mapping) else ()
        names += [f"{name}.{each}" for each in inner] or [name]
    return names
