"""Changing an attribute of one object of another library: for the length of a call, or for good."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def replace_method(owner: Any, name: str, method: Callable[..., Any]) -> None:
    """On this object alone. Fails if the library no longer has the method, where an assignment would do nothing."""
    getattr(owner, name)
    vars(owner)[name] = method


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """On this object alone. `wrapper` gets the original method, and then the call's arguments."""
    replace_method(owner, name, partial(wrapper, getattr(owner, name)))
