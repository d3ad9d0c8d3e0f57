"""The data sets that `datasets` loads itself: those on the Hub, copies of them, and folders that it saved."""

import csv
import json
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._upstream.datasets_internals import fingerprint
from ...config.validation import either
from ...distributed.agreement import text_checksum
from .base import Reader, Records, Source, Sources, stamp_of
from .columns import Columns, find
from .data_arguments import DataArguments
from .folders import VALIDATION

_MAX_COLUMNS = 1000


class Split(Reader):
    """A `datasets.Dataset`, or one shard of an `IterableDataset`."""

    fills_nulls = True

    def __init__(self, name: str, dataset: Any, shard: int | None = None) -> None:
        self.name, self.dataset, self.shard = name, dataset, shard

    def stamp(self, columns: Columns) -> Any:
        files = getattr(self.dataset, "cache_files", None)
        # The file's rows may be in another order, or some left out; the fingerprint follows that.
        return ([stamp_of(Path(file["filename"])) for file in files], fingerprint(self.dataset)) if files else None

    def classes(self, name: str) -> list[str] | None:
        return getattr(find(self.dataset.features, name), "names", None)

    def records(self, columns: Columns) -> Records:
        import datasets

        rows = self.dataset if self.shard is None else self.dataset.shard(self.dataset.num_shards, self.shard)
        rows = rows.with_format(None)
        if rows.features:  # a stream may not know them
            rows = rows.select_columns(self._holding(list(rows.features), columns))
            for name, feature in rows.features.items():
                if isinstance(feature, datasets.Image):
                    rows = rows.cast_column(name, datasets.Image(decode=False))
        name = self.name if self.shard is None else f"{self.name}, shard {self.shard}"
        for number, record in enumerate(rows, 1):
            yield f"{name}, row {number}", record


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def has_card(folder: Path) -> bool:
    """Whether its README says which files make up which split, as on the Hub."""
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"^configs:", card.read_bytes(), re.MULTILINE))


def repository_sources(name: str, arguments: DataArguments) -> Sources:
    import datasets

    try:
        splits = datasets.load_from_disk(name) if is_saved(Path(name)) else _load(name, arguments)
    except Exception as error:
        raise ValueError(
            f"{name} cannot be loaded: {error.__cause__ or error}\nCheck --dataset_name and --dataset_config_name. "
            "Every node needs its own copy of a folder, or its own access to the Hub."
        ) from error
    if not isinstance(splits, dict):
        return Source(name, [Split(name, splits)]), None

    def source(split: str, flag: str) -> Source:
        if split not in splits:
            raise ValueError(f"{name} has no {split!r} split; set {flag} to {either(splits)}.")
        title, rows = f"{name} ({split})", splits[split]
        shards: Any = range(rows.num_shards) if isinstance(rows, datasets.IterableDataset) else [None]
        return Source(title, [Split(title, rows, shard) for shard in shards], is_split=True)

    others = [split for split in VALIDATION if split in splits and split != arguments.train_split]
    held_out = arguments.validation_split or next(iter(others), None)
    return source(arguments.train_split, "--train_split"), source(held_out, "--validation_split") if held_out else None


def _load(name: str, arguments: DataArguments) -> Any:
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, arguments.dataset_config_name)
    except Exception:
        if splits := _recall(name, arguments):
            return splits
        raise
    if builder.name == "cache" and (splits := _recall(name, arguments)):  # the Hub is out of reach
        return splits
    if options := _options(builder, arguments):
        builder = datasets.load_dataset_builder(name, arguments.dataset_config_name, **options)
    if arguments.streaming:
        return builder.as_streaming_dataset()
    builder.download_and_prepare()
    splits = builder.as_dataset()
    if options and not Path(name).exists():
        _remember(name, arguments, splits)
    return splits


def _remember(name: str, arguments: DataArguments, splits: Any) -> None:
    """Without the Hub, `datasets` finds these files only by our options, and we know those only from the Hub."""
    files = {split: [file["filename"] for file in rows.cache_files] for split, rows in splits.items()}
    with suppress(OSError):  # the cache may be read-only
        (note := _note_of(name, arguments)).parent.mkdir(exist_ok=True)
        # Relative, so that a copy of the cache works on another node.
        paths = {split: [os.path.relpath(file, note.parent) for file in own] for split, own in files.items()}
        (draft := note.with_suffix(f".{uuid.uuid4().hex}")).write_text(json.dumps(paths), encoding="utf-8")
        draft.replace(note)


def _recall(name: str, arguments: DataArguments) -> dict[str, Any] | None:
    """Gives the splits that an earlier run with these flags has prepared, if they are still in the cache."""
    import datasets

    note = _note_of(name, arguments)
    with suppress(OSError, ValueError):
        return {
            split: datasets.concatenate_datasets(
                [datasets.Dataset.from_file(os.path.normpath(note.parent / file)) for file in files]
            )
            for split, files in json.loads(note.read_bytes()).items()
        }
    return None


def _note_of(name: str, arguments: DataArguments) -> Path:
    import datasets

    flags = arguments.dataset_config_name, arguments.encoding, arguments.delimiter, arguments.quoted_cells
    return Path(datasets.config.HF_DATASETS_CACHE, "hf_detonation", f"{text_checksum(repr((name, *flags)))}.json")


def _options(builder: Any, arguments: DataArguments) -> dict[str, Any]:
    """The user's flags, under the names that the builder has for them."""
    options: dict[str, Any] = {}
    if hasattr(builder.config, "encoding") and arguments.encoding != DataArguments.encoding:
        options["encoding"] = arguments.encoding
    if builder.name != "csv":
        return options
    if arguments.delimiter is not None:
        options["sep"] = arguments.delimiter
    if arguments.quoted_cells is not None:
        options["quoting"] = csv.QUOTE_MINIMAL if arguments.quoted_cells else csv.QUOTE_NONE
    # Left to itself, pandas takes "NA" for a gap and "007" for 7. Types that the card states are kept.
    options |= {"keep_default_na": False, "na_values": builder.config.na_values or [""]}
    if not (features := builder.info.features):
        options["converters"] = dict.fromkeys(range(_MAX_COLUMNS), str)
    elif not builder.config.features:
        texts = [name for name, feature in features.items() if "string" in str(getattr(feature, "dtype", ""))]
        options["converters"] = dict.fromkeys(texts, str)
    return options
