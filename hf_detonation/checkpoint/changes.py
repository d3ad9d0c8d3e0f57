"""Describes how a run was set up in plain values, and tells the user what a resumed run does differently."""

import inspect
import json
import os
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from typing import Any

from ..config.validation import plain_numbers
from ..distributed.agreement import text_checksum

Facts = dict[str, Any]

# A checkpoint is passed around, so it must hold no secret. A path says where a thing is, not what it is.
_SECRET_OR_NODE = re.compile(r"(^|_)((hub|auth|access|api|hf)_(token|key)|secret|password|port|device(_map)?)$|^token$")
_PLACE = re.compile(r"(^|_)(dir|path|file|folder|url|host)s?$")
_LONGEST = 400


def facts_of(values: Mapping[str, Any]) -> Facts:
    """As JSON would give them back, and equal in every process that was set up alike."""
    return {
        str(name): _plain(value)
        for name, value in values.items()
        if not _SECRET_OR_NODE.search(str(name)) and (isinstance(value, int | float) or not _PLACE.search(str(name)))
    }


def differences(saved: Facts, now: Facts, restored: Collection[str] = ()) -> list[str]:
    """What only one side has is new to a library or to this package, and nothing can be said of it."""
    return [
        f"{name} was {saved[name]} and is {value}" + (", but the saved value holds" if name in restored else "")
        for name, value in now.items()
        if name in saved and saved[name] != value
    ]


def warn_of(changes: list[str]) -> None:
    if changes:
        warnings.warn(f"This run differs from the one that it resumes: {'; '.join(changes)}.", stacklevel=3)


def _plain(value: Any) -> Any:
    value = plain_numbers(value.value if isinstance(value, Enum) else value)
    if is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name, None) for each in fields(value)}
    if isinstance(value, Mapping):
        value = facts_of(value)
    elif isinstance(value, set | frozenset):
        value = sorted(map(_plain, value), key=str)
    elif isinstance(value, list | tuple):
        value = [_plain(item) for item in value]
    elif isinstance(value, float) and value != value:
        value = "nan"
    elif isinstance(value, os.PathLike) or (isinstance(value, str) and value.startswith(("/", "~/", "./", "../"))):
        value = "a path"
    elif isinstance(value, partial):
        value = [_plain(value.func), _plain(value.keywords)]
    elif inspect.isroutine(value) or isinstance(value, type):
        value = value.__qualname__
    elif not isinstance(value, int | float | str | None):
        # Another object's text may hold its address.
        value = str(value).removeprefix("torch.") if type(value).__name__ == "dtype" else type(value).__name__
    text = json.dumps(value, sort_keys=True)
    return value if len(text) <= _LONGEST else f"{text[:60]}... (checksum {text_checksum(text)})"
