"""From a recipe's arguments to its training and held-out rows, the same on every node."""

import math
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ..config.settings import DEFAULT_TIMEOUT_SECONDS
from ..distributed.agreement import agree, together
from ..distributed.channel import Channel
from ..distributed.run import current_run
from ..distributed.waiting import EVERYONE
from .chosen_rows import ChosenRows
from .first_pass import FirstPass, digest, first_pass
from .holdout import Choice, Sample
from .labels import agree_on_classes, check_known, in_order, look_alikes
from .missing_labels import given_missing, missing_among, missing_beside, missing_notes
from .readers.base import Skipped, Source
from .readers.columns import Columns, MissingColumn
from .readers.data_arguments import DataArguments
from .readers.sources import find_sources

_FRACTION = re.compile(r"[-+]?[0-9]*[.,]0*[1-9][0-9]*")
_SHARED = ("streaming", "validation_fraction", "max_train_samples", "max_eval_samples")


def load_rows(
    arguments: DataArguments, columns: Columns, *, seed: int = 0, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> tuple[Any, Any]:
    """The training and the held-out rows, with `columns` under their keys. Every process must call this.

    Under `streaming` the first is an `IterableDataset`, shuffled by `seed`, with one shard for each process.
    """
    if len(columns) > 1 and any(column.kind == "document" for column in columns.values()):
        raise ValueError("A column of the kind 'document' must be the only one.")
    world = _world(timeout_seconds)
    with together(world):
        train, held_out = _select(arguments, columns)
    for key, column in columns.items():
        if column.kind == "label":
            agree_on_classes(world, train.classes[key])
    facts = {name: getattr(arguments, name) for name in _SHARED} | {"seed": seed if arguments.streaming else None}
    for name, each in (("training", train), ("validation", held_out)):
        facts[f"the number of {name} rows"] = each.found.rows
        facts[f"the checksum of the {name} rows"] = each.found.checksum
    facts["the number of training files"] = len(train.source.readers) if arguments.streaming else None
    agree(world, facts | {"the order of the classes": digest(train.classes)})
    readers = current_run().as_founded("the processes that read the data", world.size)
    with together(world):
        _check(train, held_out)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            for note in _notes(arguments, train, held_out):
                warnings.warn(note, stacklevel=2)
        return train.stream(readers, seed) if arguments.streaming else train.dataset(), held_out.dataset()


def has_columns(
    arguments: DataArguments, columns: Columns, *, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> bool:
    """Whether the training rows have these columns. Every process must call this."""
    with together(_world(timeout_seconds)):
        source, _ = find_sources(arguments, columns)
        try:
            next((row for reader in source.readers for row in reader.rows(columns, Skipped(), {})), None)
        except MissingColumn:
            return False
        return True


def _world(timeout_seconds: float) -> Channel:
    if not dist.is_initialized():
        return Channel(None, EVERYONE)
    return current_run().connect_world(timeout_seconds, "data")


def _select(arguments: DataArguments, columns: Columns) -> tuple[ChosenRows, ChosenRows]:
    source, validation = find_sources(arguments, columns)
    labels = {key: column for key, column in columns.items() if column.kind == "label"}
    declared = {key: source.readers[0].classes(column.name) for key, column in labels.items()}
    # Labels may be sorted, so only a stream's last row completes its classes, and a fair sample of them.
    whole = not arguments.streaming or (
        labels and (validation is None or not all(declared.values()) or arguments.max_train_samples)
    )
    enough = math.ceil((arguments.max_train_samples or 1) / (1 - arguments.validation_fraction)) + 1
    undecided = [key for key in labels if not declared[key] and arguments.missing_labels is None]

    def read(source: Source, least_rows: int | None, missing: Callable[[FirstPass, str], list[str]]) -> FirstPass:
        """What a label means shows only once all are known, so data with missing ones is read again."""
        source.missing = dict.fromkeys(labels, given_missing(arguments.missing_labels))
        found = first_pass(source, columns, least_rows)
        marks = {key: missing(found, key) for key in undecided}
        for key in undecided:
            source.notes += missing_notes(found.labels[key], found.label_counts[key], marks[key])
        if not any(marks.values()):
            return found
        source.missing = marks
        return first_pass(source, columns, least_rows)

    found = read(source, None if whole else enough, lambda own, key: missing_among(own.label_counts[key]))
    classes = {key: declared[key] or in_order(found.labels[key]) for key in labels}

    def select(source: Source, found: FirstPass, held_out: int, inside: bool, most: int | None) -> ChosenRows:
        continuous = source.readers[0].continuous
        choice = Choice.of(Sample(found.rows, held_out, continuous), inside, most, continuous)
        return ChosenRows(source, columns, found, choice, classes)

    count = 0 if validation else max(1, round(found.rows * arguments.validation_fraction))
    train = select(source, found, count, False, arguments.max_train_samples)
    if validation is None:
        return train, select(source, found, count, True, arguments.max_eval_samples)
    least = (arguments.max_eval_samples or 1) if arguments.streaming and not labels else None
    held_out = read(validation, least, lambda own, key: missing_beside(classes[key], own.labels[key]))
    return train, select(validation, held_out, 0, False, arguments.max_eval_samples)


def _check(train: ChosenRows, held_out: ChosenRows) -> None:
    if not train.choice.count:
        raise ValueError(
            f"{train.source.name} has {train.found.rows} row(s), too few to hold some out; "
            "use more data, lower --validation_fraction, or give a --validation_file."
        )
    for key, classes in train.classes.items():
        if len(classes) < 2:
            raise ValueError(
                f"{train.source.name} has only the class {classes[0]!r}, and at least two are needed; "
                f"see {train.columns[key].flag}, or for images, give the folder that holds the class folders."
            )
        check_known(train.found.labels[key], classes)
        check_known(held_out.found.labels[key], classes)


def _notes(arguments: DataArguments, train: ChosenRows, held_out: ChosenRows) -> list[str]:
    notes = [note for each in (train, held_out) for note in (*each.source.notes, each.found.skipped)]
    notes += map(look_alikes, train.found.labels.values())
    has_parts = any(column.part_of for column in train.columns.values())
    renamed = any(key != column.name for key, column in train.columns.items())
    if train.found.unread and (has_parts or renamed) and not train.classes:
        notes.append(
            f"The model will not see the column(s) {', '.join(map(repr, train.found.unread))} of {train.source.name}."
            + " --context_columns names those that belong in a prompt." * has_parts
        )
    for key, places in train.found.labels.items():
        if score := next((name for name in places if _FRACTION.fullmatch(name)), None):
            notes.append(
                f"{places[score]}: the label {score!r} looks like a score, but is taken as one of {len(places)} "
                f"unrelated classes; see {train.columns[key].flag}."
            )
    if arguments.streaming and train.found.longest_run > train.buffer_rows:
        notes.append(
            f"{train.source.name} has {train.found.longest_run} rows on end with one label, and a stream mixes only "
            f"{train.buffer_rows} at a time. Shuffle the rows once, or leave out --streaming."
        )
    if held_out.source is not train.source and not held_out.found.whole and not arguments.max_eval_samples:
        notes.append(
            f"Only the first {held_out.found.rows} rows of {held_out.source.name} are used; see --max_eval_samples."
        )
    return list(dict.fromkeys(filter(None, notes)))
