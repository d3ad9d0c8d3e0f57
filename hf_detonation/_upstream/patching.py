"""Changing an attribute of one object of another library: for the length of a call, or for good."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper, wraps
from inspect import ismethod
from types import MethodType
from typing import Any


@contextmanager
def changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    from_class = ismethod(before) and name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if from_class:  # or the object would keep a bound method, which its copies would share
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def replace_method(owner: Any, name: str, method: Callable[..., Any]) -> None:
    """On this object alone. Fails if the library no longer has the method, where an assignment would do nothing."""
    getattr(owner, name)
    vars(owner)[name] = method


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """On this object alone. `wrapper` gets the original method, and then the call's arguments."""
    replace_method(owner, name, partial(wrapper, getattr(owner, name)))


def wrap_as_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """As `wrap_method`, but with the original's signature, which Trainer reads. A deep copy wraps its own method."""
    original = getattr(owner, name)
    if not isinstance(original, MethodType) or original.__self__ is not owner:
        replace_method(owner, name, update_wrapper(partial(wrapper, original), original, updated=()))
        return
    function = original.__func__

    @wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(function, self), *args, **kwargs)

    replace_method(owner, name, MethodType(method, owner))
