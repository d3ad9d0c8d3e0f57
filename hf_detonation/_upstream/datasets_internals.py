"""The private names of a `datasets.Dataset`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from .patching import changed


def fingerprint(dataset: Any) -> str:
    """Changes with every transformation of the rows."""
    return dataset._fingerprint


def choosing_cache_file(dataset: Any, choose: Callable[[str], str]) -> AbstractContextManager[None]:
    """`choose` gets the first path at which the data set would cache a result, and gives the one to use."""
    original, choices = type(dataset)._get_cache_file_path, [choose]

    def cache_file(own: Any, fingerprint: str) -> str:
        path = original(own, fingerprint)
        return choices.pop()(path) if choices and own is dataset else path

    return changed(type(dataset), "_get_cache_file_path", cache_file)  # an object's own attributes get deep copies
