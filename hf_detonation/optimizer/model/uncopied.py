"""Ties a model to its run in a way that a deep copy or a pickle of the model leaves behind."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any


class Uncopied:
    """A hook or a replaced method. In a copy of its module it is the copy's own `original`, or else does nothing."""

    def __init__(self, function: Callable[..., Any], original: Callable[..., Any] | None = None) -> None:
        self.function, self.original = function, original
        if original is not None:
            update_wrapper(self, original, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.original or do_nothing,)


def wrap_uncopied(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method of this object alone. `wrapper` gets the original method, and then the call's arguments."""
    original = getattr(owner, name)
    vars(owner)[name] = Uncopied(partial(wrapper, original), original)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
