"""Folders of images: a folder for each class or a table of them, with or without a folder for each split."""

import random
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .base import File, Reader, Records, Source, Sources, stamp_of
from .columns import Columns, MissingColumn, find
from .data_arguments import DataArguments
from .folders import check_unsplit, splits_named
from .formats import FORMATS, ending_of, file_reader
from .images import is_image


class ImageFolder(Reader):
    """The folder that an image lies under names its class."""

    def __init__(self, root: Path, files: Sequence[Path], shuffled: bool) -> None:
        self.name, self.root = str(root), root
        self.others = [path for path in files if not is_image(path)]
        self.images = sorted(filter(is_image, files), key=lambda path: unicodedata.normalize("NFC", path.as_posix()))
        inner = {place[:2] for path in self.images if len(place := path.relative_to(root).parts) > 2}
        shared = sorted(name for name, count in Counter(name for _, name in inner).items() if count > 1)
        if len(shared) > 1:
            raise ValueError(
                f"{root}: several folders hold {shared[0]!r} and {shared[1]!r}, so either level may name the classes. "
                "Keep one level of class folders, or name the splits with --train_split and --validation_split."
            )
        if shuffled:  # a stream's buffer could not mix the classes
            random.Random(0).shuffle(self.images)

    def stamp(self, columns: Columns) -> Any:
        return [stamp_of(path) for path in self.images], self.others

    def records(self, columns: Columns) -> Records:
        if others := [column for column in columns.values() if column.kind not in ("image", "label")]:
            raise MissingColumn(f"{self.name} holds images, and no column {others[0].name!r}.")
        yield from ((str(path), "not named as an image") for path in self.others)
        for path in self.images:
            *folders, _ = path.relative_to(self.root).parts
            cells = {"image": str(path), "label": folders[0] if folders else None}
            record = {column.name: cells[column.kind] for column in columns.values()}
            yield str(path), record if None not in record.values() else "outside the class folders"


class Metadata(Reader):
    """A table beside images, which names them in its column `file_name`."""

    def __init__(self, table: File) -> None:
        self.table, self.name, self.folder = table, table.name, table.folder

    def stamp(self, columns: Columns) -> Any:
        return self.table.stamp(_by_file_name(columns))

    def records(self, columns: Columns) -> Records:
        names = [column.name for column in columns.values() if column.kind == "image"]
        for place, record in self.table.records(_by_file_name(columns)):
            yield place, record if isinstance(record, str) else record | dict.fromkeys(names, find(record, "file_name"))


def _by_file_name(columns: Columns) -> Columns:
    return {key: replace(each, name="file_name") if each.kind == "image" else each for key, each in columns.items()}


def image_sources(
    folder: Path, files: list[Path], arguments: DataArguments, columns: Columns, training: bool
) -> Sources:
    tables = {path.parent: path for path in files if path.stem.lower() == "metadata" and ending_of(path) in FORMATS}

    def source(roots: list[Path]) -> Source:
        readers = [
            Metadata(file_reader(tables[root], arguments, columns))
            if root in tables
            else ImageFolder(root, [path for path in files if path.is_relative_to(root)], arguments.streaming)
            for root in roots
        ]
        return Source(" and ".join(map(str, roots)), readers, is_split=roots != [folder])

    if folder in tables:
        return source([folder]), None
    # A split holds class folders or a table. A folder `train` with images of its own is a class of vehicles.
    places = {path.relative_to(folder).parts[:-1] for path in files if is_image(path)}
    deep = {folder / place[0] for place in places if len(place) > 1} | {top for top in tables if top.parent == folder}
    if not (train := splits_named(sorted(deep), folder, arguments)["train"]):
        tops = {folder / place[0] for place in places if place}
        only_splits = len(tops) > 1 and not splits_named(tops, folder, arguments)["unnamed"]
        if only_splits and not deep:
            raise ValueError(f"The splits in {folder} have no class folders; sort their images into some.")
        if training:
            check_unsplit(folder, deep, arguments)
        return source([folder]), None
    validation = splits_named(sorted({folder / place[0] for place in places if place}), folder, arguments)["validation"]
    return source(train), source(validation) if validation else None
