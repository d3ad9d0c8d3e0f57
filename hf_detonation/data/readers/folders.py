"""Which files of a folder or a pattern are data, and of which split."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ...config.validation import either
from .base import Source, Sources
from .columns import Columns
from .data_arguments import DataArguments
from .decoding import COMPRESSIONS
from .formats import FORMATS, ending_of, file_reader, unpacked

VALIDATION = ("validation", "valid", "val", "dev")
_TEXT = (".txt", ".text", ".md", ".rst")
_STRAY = re.compile(r"\.|~\$|__MACOSX$|@eaDir$|thumbs\.db$|desktop\.ini$", re.IGNORECASE)
_ABOUT = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.|$)", re.IGNORECASE)


def files_named(path: Path) -> list[Path]:
    """The file itself, those in a folder, or those that fit a pattern."""
    if path.exists():
        return _files_under(path) if path.is_dir() else [path]
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))
    return [each for each in matches if each.is_file() and not _STRAY.match(each.name)]


def _files_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise ValueError(f"{error.filename} cannot be read: {error.strerror}.") from error

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent).resolve()
        # A link back up would never end.
        folders[:] = [
            name for name in folders if not _STRAY.match(name) and not here.is_relative_to((here / name).resolve())
        ]
        files += [Path(parent, name) for name in names if not _STRAY.match(name)]
    return sorted(files)


def splits_named(paths: Iterable[Path], folder: Path, arguments: DataArguments) -> dict[str, list[Path]]:
    """By the words in their names, as in `data/train-00000.parquet`. The word nearest the end decides."""
    roles = dict.fromkeys(["train", "training", "test", "testing", *VALIDATION], "other")
    roles |= dict.fromkeys([arguments.validation_split] if arguments.validation_split else VALIDATION, "validation")
    roles |= dict.fromkeys([arguments.train_split, *["training"] * (arguments.train_split == "train")], "train")
    roles = {word.lower(): role for word, role in roles.items()}
    words = "|".join(map(re.escape, sorted(roles, key=len, reverse=True)))
    splits: dict[str, list[Path]] = {"train": [], "validation": [], "other": [], "unnamed": []}
    for path in paths:
        found = re.findall(f"(?<![a-z])({words})(?![a-z])", path.relative_to(folder).as_posix().lower())
        splits[roles[found[-1]] if found else "unnamed"].append(path)
    return splits


def check_unsplit(folder: Path, paths: Iterable[Path], arguments: DataArguments) -> None:
    """For a folder in which nothing is named as the training split, and all would be trained on."""
    tops = {path.relative_to(folder).parts[0] for path in paths}
    named = [top for top in sorted(tops) if re.split(r"[.]|[-_][0-9]", top.lower())[0] in ("test", *VALIDATION)]
    if named or arguments.train_split != "train":
        raise ValueError(
            f"{folder} has no {arguments.train_split!r} split among {', '.join(sorted(tops)[:10])}; "
            "see --train_split, or name the data with --train_file and --validation_file."
        )


def data_files(folder: Path, files: list[Path], arguments: DataArguments, columns: Columns, training: bool) -> Sources:
    files = [path for path in files if path.parent != folder or not _ABOUT.match(path.name)]
    data = [path for path in files if ending_of(path) in FORMATS or ending_of(path) in _TEXT]
    if not data:
        raise ValueError(f"{folder} holds no files that end with {either([*FORMATS, *_TEXT])}.")
    if not all(ending_of(path) == ".arrow" for path in data):  # beside other data, these are caches of it
        caches = {path for path in splits_named(data, folder, arguments)["unnamed"] if ending_of(path) == ".arrow"}
        data = [path for path in data if path not in caches]
    try:
        return _by_split(folder, data, files, arguments, columns, training)
    except ValueError:
        # Copies in these forms often lie beside the original. Where the files clash, the others are the data.
        usual = [path for path in data if not COMPRESSIONS.get(path.suffix.lower()) and ending_of(path) != ".arrow"]
        if len(usual) in (0, len(data)):
            raise
        return _by_split(folder, usual, files, arguments, columns, training)


def _by_split(
    folder: Path, data: list[Path], files: list[Path], arguments: DataArguments, columns: Columns, training: bool
) -> Sources:
    splits = splits_named(data, folder, arguments)
    train, validation = (splits["train"], splits["validation"]) if splits["train"] else (data, [])
    if not splits["train"] and training:
        check_unsplit(folder, data, arguments)
    if splits["train"] and 2 * len(splits["unnamed"]) > len(data):
        raise ValueError(
            f"{train[0]} is named as the training split, but most files in {folder} name none; "
            f"choose the files with a pattern, as in --train_file '{folder}/**/*{train[0].suffix}'."
        )
    source = source_of(str(folder), train, arguments, columns, training)
    source.is_split, read = bool(splits["train"]), {*train, *validation}
    if unread := [path for path in files if path not in read]:
        source.notes.append(f"Left out {len(unread)} file(s) of another split or format, such as {unread[0]}.")
    return source, source_of(f"{folder} (validation)", validation, arguments, columns, False) if validation else None


def source_of(name: str, files: list[Path], arguments: DataArguments, columns: Columns, training: bool) -> Source:
    """Files that are read one after another."""
    flag = "--train_file" if training else "--validation_file"
    way_out = f"choose the files with a pattern, as in {flag} '{files[0].parent}/*{files[0].suffix}'"
    kinds = {ending_of(path) in FORMATS: path for path in files}
    if len(kinds) > 1:
        raise ValueError(f"{name} holds both plain text ({kinds[False]}) and records ({kinds[True]}); {way_out}.")
    seen: dict[Path, Path] = {}
    for path in files:
        stem = unpacked(path).with_suffix("") if ending_of(path) in FORMATS else unpacked(path)
        if (twin := seen.setdefault(stem, path)) != path:
            raise ValueError(f"{twin} and {path} may hold the same rows in two forms; rename one, or {way_out}.")
    source = Source(name, [file_reader(path, arguments, columns) for path in files])
    if training and len(files) > 1:
        splits = splits_named(files, Path(os.path.commonpath(files)), arguments)
        if named := [*splits["validation"], *splits["other"]]:
            source.notes.append(f"{named[0]} is named like held-out data, but is trained on. If wrongly, {way_out}.")
    return source
