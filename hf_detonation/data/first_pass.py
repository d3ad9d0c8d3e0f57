"""A first reading of a source, which checks, counts and sums up its rows. A machine does it once for a given file."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from .labels import MAX_CLASSES
from .readers.base import Skipped, Source
from .readers.columns import Columns, unread
from .readers.images import check_image

STREAM_CHARACTERS = 32_000_000
"""How much of a stream is read before training."""


@dataclass
class FirstPass:
    counts: list[int] = field(default_factory=list)
    """The rows of each reader that was reached."""
    whole: bool = True
    characters: int = 0
    checksum: str = ""
    labels: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each column of labels, where each of them first stands."""
    label_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    longest_run: int = 0
    """Of rows with one label."""
    skipped: str | None = None
    unread: list[str] = field(default_factory=list)
    """The first of the source's columns that are not used."""
    identity: str = ""
    """Changes with the rows, and with where on this machine their images are."""

    @property
    def rows(self) -> int:
        return sum(self.counts)


def digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@cache
def _code() -> str:
    """Another version of the readers may give other rows."""
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])


def first_pass(source: Source, columns: Columns, least_rows: int | None) -> FirstPass:
    """With `least_rows`, it ends once it has that many rows and `STREAM_CHARACTERS`."""
    import datasets

    stamps = [reader.stamp(columns) for reader in source.readers]
    limits = least_rows, least_rows and STREAM_CHARACTERS
    identity = digest(_code(), source.name, stamps, dict(columns), source.missing, limits)
    if None in stamps:
        return _read(source, columns, least_rows, identity)
    path = Path(datasets.config.HF_DATASETS_CACHE, "hf_detonation", f"{identity}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        try:
            return FirstPass(**json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError):  # or cut short, by a process that was killed
            result = _read(source, columns, least_rows, identity)
            path.write_text(json.dumps(asdict(result)))
            return result


def _read(source: Source, columns: Columns, least_rows: int | None, identity: str) -> FirstPass:
    result = FirstPass(labels={key: {} for key, column in columns.items() if column.kind == "label"})
    skipped, checksum, rows, run, last = Skipped(), hashlib.sha256(), 0, 0, None
    for reader in source.readers:
        result.counts.append(0)
        for place, row in reader.rows(columns, skipped, source.missing):
            if least_rows is not None and rows >= least_rows and result.characters >= STREAM_CHARACTERS:
                result.whole = False
                break
            for key, value in row.items():
                text, size = _summary(value, columns[key].kind, place)
                checksum.update(text.encode(errors="surrogatepass") + b"\0")
                result.characters += size
            for key, places in result.labels.items():
                places.setdefault(row[key], place)
                counts = result.label_counts.setdefault(key, {})
                counts[row[key]] = counts.get(row[key], 0) + 1
                if len(places) > MAX_CLASSES:
                    column = columns[key]
                    raise ValueError(
                        f"{place}: the column {column.name!r} has over {MAX_CLASSES:,} classes; see {column.flag}."
                    )
            if labels := [row[key] for key in result.labels]:
                run, last = run + 1 if labels == last else 1, labels
                result.longest_run = max(result.longest_run, run)
            result.counts[-1] += 1
            rows += 1
        if not result.whole:
            break
    result.skipped = skipped.report(source.name if result.whole else f"the start of {source.name}")
    if not rows:
        raise ValueError(f"{source.name} is empty, or has no row that can be used. {result.skipped or ''}".strip())
    result.unread = unread((name for reader in source.readers for name in reader.names), columns)[:10]
    result.checksum = checksum.hexdigest()[:16]
    result.identity = digest(identity, result.checksum)
    return result


def _summary(value: Any, kind: str, place: str) -> tuple[str, int]:
    """Text that is the same on every node, and the size of the value."""
    if kind == "image":
        try:
            return check_image(value)
        except ValueError as error:
            raise ValueError(f"{place} {error}. Replace or remove that image.") from error
    text = json.dumps(value, ensure_ascii=False) if kind == "messages" else value or ""
    return text, len(text)
