"""Changes to other libraries' classes, and to the class of their objects. Importing this imports none of them."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from wrapt import register_post_import_hook


def wrap_constructor(module_name: str, class_name: str, wrapper: Callable[..., None]) -> None:
    """Now, or as soon as the module is imported. `wrapper` gets the original, the new object and the arguments."""
    wrap_function(module_name, f"{class_name}.__init__", wrapper)


def wrap_function(module_name: str, name: str, wrapper: Callable[..., Any]) -> None:
    """As `wrap_constructor`, for a function of that module, or for a method such as `Class.method`."""

    def install(module: Any) -> None:
        kind, _, own_name = name.rpartition(".")
        owner = getattr(module, kind) if kind else module
        original = getattr(owner, own_name)

        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, own_name, call)

    register_post_import_hook(install, module_name)


def insert_base(kind: type, ours: type) -> None:
    """Put `ours` right before its own ancestors in the method order of `kind`, so that overrides wrap our methods."""
    kind.__bases__ = (*(base for base in kind.__bases__ if not issubclass(ours, base)), ours)


def change_class(instance: Any, ours: type) -> None:
    """As `insert_base`, for one object. Its class keeps its name."""
    set_class(instance, _with_base(instance.__class__, ours))


def set_class(instance: Any, kind: type) -> None:
    instance.__class__ = kind


@cache
def _with_base(kind: type, ours: type) -> type:
    return type(kind.__name__, (ours,) if issubclass(ours, kind) else (kind, ours), {"__module__": kind.__module__})
