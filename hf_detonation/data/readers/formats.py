"""A part for each format of file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .base import Reader, Records, holding, stamp_of
from .columns import Column, Columns, MissingColumn, find, same
from .csv_files import table_records
from .data_arguments import DataArguments
from .decoding import lines_of, open_bytes
from .images import image_path
from .json_files import json_records

# Up to 200 characters, ending before a space if there is one.
_PIECE = re.compile(r".{1,200}\Z|.{1,200}(?= )|.{200}", re.DOTALL)
_JSON_START = re.compile(r'[\[{]\s*$|\[?\s*\{\s*"[^"]*"\s*:')
_UNREAD = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".odt", ".rtf", ".pdf", ".arrow", ".feather", ".pkl")
_PACKED = (".zip", ".tar", ".tgz", ".zst", ".zstd", ".bz2", ".xz", ".7z", ".rar", ".lz4")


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


class Lines(File):
    def records(self, columns: Columns) -> Records:
        name = self._only(columns).name
        for number, line in enumerate(self._lines(name), 1):
            yield f"{self.name}, line {number}", {name: line.removesuffix("\n")} if line.strip() else "blank"

    def _lines(self, name: str) -> Iterator[str]:
        """A model would learn the syntax of records whose file has another ending, and nothing would tell."""
        for number, line in enumerate(lines_of(self.path, self.arguments.encoding), 1):
            if number == 1 and _starts_records(line[:10_000], name):
                raise ValueError(
                    f"{self.name} is named as plain text, but line 1 starts as JSON or a table does. End its name "
                    "with .jsonl, .csv or .tsv; or if it is to be read as plain text, start it with a blank line."
                )
            yield line

    def _only(self, columns: Columns) -> Column:
        column, *others = columns.values()
        if others or column.kind not in ("text", "document"):
            wanted = " and ".join(repr(each.name) for each in columns.values())
            raise MissingColumn(
                f"{self.name} is read as plain text, which has no columns, but the recipe needs {wanted}. "
                "If it is a table or JSON, end its name with .csv, .tsv or .jsonl."
            )
        return column


def _starts_records(line: str, column: str) -> bool:
    cells = re.split(r"\t|[,;](?! )", line)  # in a sentence, a space follows
    is_header = len(cells) > 1 and any(same(cell.strip('"\n'), column) for cell in cells)
    return is_header or bool(_JSON_START.match(line))


class Prose(Lines):
    """Long lines come in pieces and blank ones join the last piece, so a share of the rows is a share of the text."""

    continuous = True

    def records(self, columns: Columns) -> Records:
        name, last, blank = self._only(columns).name, "", ""
        for line in self._lines(name):
            if line.isspace() and len(blank) < 100_000:
                blank += line
                continue
            pieces = _PIECE.findall(line)
            if last:
                yield self.name, {name: last + blank}
            elif pieces:
                pieces[0] = blank + pieces[0]
            *whole, last = pieces or [""]
            yield from ((self.name, {name: piece}) for piece in whole)
            blank = ""
        if last:  # blank lines at the end are left out
            yield self.name, {name: last}


class Csv(File):
    delimiter = ","

    def records(self, columns: Columns) -> Records:
        return table_records(self.path, self.delimiter, self.arguments, columns)


class Tsv(Csv):
    delimiter = "\t"


class Json(File):
    def records(self, columns: Columns) -> Records:
        return json_records(self.path, self.arguments.encoding, columns)


class Parquet(File):
    def _open(self, file: Any) -> Any:
        from pyarrow import ArrowException, parquet  # type: ignore[import-untyped]

        try:
            return parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except ArrowException as error:
            raise ValueError(f"{self.name} cannot be read as Parquet: {error}") from error

    def classes(self, name: str) -> list[str] | None:
        import datasets

        with open_bytes(self.path) as file:
            schema = self._open(file).schema_arrow
        if b"huggingface" not in (schema.metadata or {}):
            return None
        return getattr(find(datasets.Features.from_arrow_schema(schema), name), "names", None)

    def records(self, columns: Columns) -> Records:
        from pyarrow import ArrowException

        number = 0
        with open_bytes(self.path) as file:
            table = self._open(file)
            names = table.schema_arrow.names
            wanted = holding(self.name, names, columns)
            try:
                for batch in table.iter_batches(256, columns=wanted, use_threads=False):
                    for record in batch.to_pylist():
                        number += 1
                        yield f"{self.name}, row {number}", record
            except (ArrowException, UnicodeError) as error:
                raise ValueError(f"{self.name} cannot be read as Parquet after row {number}: {error}") from error


FORMATS = {".jsonl": Json, ".ndjson": Json, ".json": Json, ".csv": Csv, ".tsv": Tsv, ".tab": Tsv, ".parquet": Parquet}


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in (".gz", ".gzip") else path


def ending_of(path: Path) -> str:
    return unpacked(path).suffix.lower()


def file_reader(path: Path, arguments: DataArguments, columns: Columns) -> File:
    """Files with any other ending are plain text."""
    if (ending := ending_of(path)) in _UNREAD:
        raise ValueError(f"{path}: {ending} files are not read; save it as plain text, CSV, JSON Lines or Parquet.")
    if ending in _PACKED:
        raise ValueError(f"{path}: {ending} files are not read; unpack it first. Only gzip is read as it is.")
    text = Prose if any(column.kind == "document" for column in columns.values()) else Lines
    return FORMATS.get(ending, text)(path, arguments)
