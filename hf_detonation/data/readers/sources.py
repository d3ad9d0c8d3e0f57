"""Finds the training and validation data that the arguments name."""

import re
from pathlib import Path

from .base import Sources
from .columns import Columns
from .data_arguments import DataArguments
from .folders import data_files, files_named, source_of
from .image_folders import image_sources
from .images import is_image
from .repositories import has_card, is_saved, repository_sources


def find_sources(arguments: DataArguments, columns: Columns) -> Sources:
    """The training rows, and the validation rows if there are any."""
    name = arguments.train_file or arguments.dataset_name or ""
    # A Hub name is `name` or `owner/name`.
    if arguments.train_file is None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not Path(name).exists():
        train, validation = repository_sources(name, arguments)
    else:
        train, validation = _local(name, arguments, columns, training=True)
    if arguments.train_split != "train" and not train.is_split:
        raise ValueError(f"{name} has no {arguments.train_split!r} split, nor any other; leave out --train_split.")
    if arguments.validation_file is not None:
        whole, split = _local(arguments.validation_file, arguments, columns, training=False)
        if (validation := split if whole.is_split else whole) is None:
            raise ValueError(
                f"{arguments.validation_file} has a training split and no validation split; see --validation_file."
            )
    elif arguments.validation_split and validation is None:
        raise ValueError(f"{name} has no {arguments.validation_split!r} split; see --validation_split.")
    return train, validation


def _local(name: str, arguments: DataArguments, columns: Columns, training: bool) -> Sources:
    path = Path(name).expanduser()
    if not name or not (path.exists() or files_named(path)):
        raise ValueError(
            f"There is no file or folder {name or repr(name)} on this machine. "
            "Every node needs its own copy of the data."
        )
    config = arguments.dataset_config_name if name == arguments.dataset_name else None
    if config and (is_saved(path) or not path.is_dir()):
        raise ValueError(f"{name} has no configurations; leave out --dataset_config_name.")
    if path.is_dir() and (is_saved(path) or has_card(path) or config):
        return repository_sources(str(path), arguments)
    if path.is_file() and path.stat().st_size == 0:
        raise ValueError(f"{name} is empty.")
    files, notes = _without_validation(files_named(path), arguments) if training else (files_named(path), [])
    if not path.is_dir():
        sources: Sources = source_of(name, files, arguments, columns, training), None
    elif any(each.kind == "image" for each in columns.values()) and any(map(is_image, files)):
        sources = image_sources(path, files, arguments, columns, training)
    else:
        sources = data_files(path, files, arguments, columns, training)
    sources[0].notes += notes
    return sources


def _without_validation(files: list[Path], arguments: DataArguments) -> tuple[list[Path], list[str]]:
    """A folder or a pattern may take in the validation files too. Naming the very same files twice is meant."""
    if not arguments.validation_file:
        return files, []
    held_out = {path.resolve() for path in files_named(Path(arguments.validation_file).expanduser())}
    others = [path for path in files if path.resolve() not in held_out]
    if len(others) in (0, len(files)):
        return files, []
    return others, [f"Left out {len(files) - len(others)} training file(s) that --validation_file names too."]
