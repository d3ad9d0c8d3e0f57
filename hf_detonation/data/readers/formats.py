"""Which reader a file gets, by its ending."""

from pathlib import Path

from .arrow_files import Arrow, Parquet
from .base import File
from .columns import Columns
from .csv_files import Csv, Tsv
from .data_arguments import DataArguments
from .decoding import COMPRESSIONS
from .json_files import Json
from .text_files import Lines, Prose

FORMATS: dict[str, type[File]] = {".jsonl": Json, ".ndjson": Json, ".json": Json, ".csv": Csv, ".tsv": Tsv, ".tab": Tsv}
FORMATS |= {".parquet": Parquet, ".arrow": Arrow}
_UNREAD = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".odt", ".rtf", ".pdf", ".feather", ".pkl")
_PACKED = (".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4")


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def ending_of(path: Path) -> str:
    return unpacked(path).suffix.lower()


def file_reader(path: Path, arguments: DataArguments, columns: Columns) -> File:
    """Files with any other ending are plain text."""
    if (ending := ending_of(path)) in _UNREAD:
        raise ValueError(f"{path}: {ending} files are not read; save it as plain text, CSV, JSON Lines or Parquet.")
    if ending in _PACKED or COMPRESSIONS.get(ending):  # packed twice
        raise ValueError(f"{path}: {ending} files are not read; unpack it first.")
    text = Prose if any(column.kind == "document" for column in columns.values()) else Lines
    return FORMATS.get(ending, text)(path, arguments)
