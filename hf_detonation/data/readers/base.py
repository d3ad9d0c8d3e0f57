"""What all readers share. A reader gives the rows of a file, a folder of images, or a shard of a data set."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from .cell_values import convert
from .columns import ABSENT, MAX_NAMES, TWICE, Columns, MissingColumn, find, names_in, outermost
from .data_arguments import DataArguments
from .images import image_path
from .messages import without_nulls
from .prompt_parts import joined

Records = Iterator[tuple[str, Any]]
"""Places, each with a record or with the reason why it is skipped."""
Missing = Mapping[str, Sequence[str]]
"""For a column's key, the labels that stand for no class."""


@dataclass
class Skipped:
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)

    def add(self, reason: str, place: str) -> None:
        self.counts[reason] += 1
        self.first.setdefault(reason, place)

    def report(self, source: str) -> str | None:
        reasons = "; ".join(f"{count} {reason} (first: {self.first[reason]})" for reason, count in self.counts.items())
        return f"Skipped {self.counts.total()} row(s) of {source}: {reasons}." if reasons else None


class Reader:
    name: str
    folder: Path | None = None
    continuous = False
    """Whether the rows are the lines of one text."""
    fills_nulls = False
    """Whether an object gets the keys of all others in its column."""
    names: Sequence[str] = ()
    """Those of its columns, once it has given a row."""

    def records(self, columns: Columns) -> Records:
        raise NotImplementedError

    def stamp(self, columns: Columns) -> Any:
        """What changes when the content does; `None` if nothing tells."""
        raise NotImplementedError

    def classes(self, name: str) -> list[str] | None:
        """The names that the data itself gives to the numbers in a column."""
        return None

    def rows(self, columns: Columns, skipped: Skipped, missing: Missing) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row's place, and its values under the recipe's keys. Labels are still names."""
        classes = {key: self.classes(column.name) for key, column in columns.items() if column.kind == "label"}
        unseen, sample = {key: column for key, column in columns.items() if not column.optional}, None
        for number, (place, record) in enumerate(self.records(columns)):
            if isinstance(record, str):
                skipped.add(record, place)
                continue
            if unseen:  # JSON leaves out what is empty, so a column is missing only if many records lack it
                unseen = {key: each for key, each in unseen.items() if each.cell_in(record) is ABSENT}
                sample = sample or record
                self.names = self.names or list(islice(record, MAX_NAMES))
                if unseen and number > 1000:
                    break
            row = {key: self._cell(record, key, columns, classes.get(key), place) for key in columns}
            if empty := [columns[key].name for key, value in row.items() if value is None and columns[key].is_needed]:
                skipped.add(f"with nothing in {empty[0]!r}", place)
            elif marks := [row[key] for key in missing if row[key] in missing[key]]:
                skipped.add(f"whose label {marks[0]!r} is taken as missing", place)
            else:
                yield place, joined(row, columns)
        if unseen and sample:
            raise MissingColumn.among(self.name, next(iter(unseen.values())), names_in(sample))

    def _cell(self, record: Any, key: str, columns: Columns, classes: list[str] | None, place: str) -> Any:
        column = columns[key]
        cell = column.cell_in(record)
        if self.continuous:
            return cell
        if column.part_of and cell is columns[column.part_of].cell_in(record) and key != "instruction":
            return None  # it is the prompt itself; `joined` needs to know that of an instruction
        try:
            if cell is TWICE:
                raise ValueError("is given twice")
            if classes and isinstance(cell, int):
                if not -1 <= cell < len(classes):
                    raise ValueError(f"holds {cell}, but has only {len(classes)} classes")
                return None if cell == -1 else classes[cell]
            if self.fills_nulls and column.kind in ("messages", "history", "tools"):
                cell = without_nulls(cell)
            return convert(cell, column, self.folder)
        except ValueError as error:
            name = next((name for name in column.names if find(record, name) is not ABSENT), column.name)
            raise ValueError(f"{place}: the column {name!r} {error}. Mend that, or see {column.flag}.") from error

    def _holding(self, names: Sequence[str], columns: Columns) -> list[str]:
        """Those of a table's `names` that must be read."""
        self.names = names
        for key, column in columns.items():
            holding = outermost(names, {key: column})
            if not holding and not column.optional:
                raise MissingColumn.among(self.name, column, names)
            if len(set(holding)) < len(holding):
                raise ValueError(f"{self.name} names the column {column.name!r} twice; rename one.")
        return outermost(names, columns)


class File(Reader):
    def __init__(self, path: Path, arguments: DataArguments) -> None:
        self.path, self.arguments, self.name, self.folder = path, arguments, str(path), path.parent

    def stamp(self, columns: Columns) -> Any:
        options = self.arguments.encoding, self.arguments.delimiter, self.arguments.quoted_cells
        return stamp_of(self.path), options, list(self._image_stamps(columns))

    def _image_stamps(self, columns: Columns) -> Iterator[Any]:
        names = [column.name for column in columns.values() if column.kind == "image"]
        for _, record in self.records(columns) if names else ():
            for cell in (find(record, name) for name in names):
                if isinstance(cell, str):
                    yield stamp_of(image_path(cell, self.folder))
                elif isinstance(cell, bytes) or isinstance(find(cell, "bytes"), bytes):  # the file holds its images
                    return


@dataclass
class Source:
    name: str
    readers: Sequence[Reader]
    notes: list[str] = field(default_factory=list)
    is_split: bool = False
    """Whether it was chosen as the training split, from among others."""
    missing: Missing = field(default_factory=dict)


Sources = tuple[Source, Source | None]
"""For training and for validation."""


def stamp_of(path: Path) -> Any:
    """The time of the last change cannot be set back, as that of modification can."""
    try:
        status = path.stat()
    except OSError:  # reading it will say why
        return str(path)
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
