"""Copies a script's streams and functions, so that a trial reading leaves their state as it is."""

import copy
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any


def shallow_copy(value: Any, /, **changes: Any) -> Any:
    """What `copy.copy` makes of a stream of `datasets` shares even its `__dict__` with the original."""
    try:
        twin = object.__new__(type(value))
    except TypeError:  # its class is written in C
        return value
    vars(twin).update(vars(value) | changes)
    return twin


def with_own_state(value: Any, depth: int = 4) -> Any:
    """Copies a function's variables and containers, and shares all else: it may hold a model or an open file."""
    own = partial(with_own_state, depth=depth - 1)
    if not depth:
        return value
    if type(value) in (list, set, deque):
        return copy.copy(value)
    if type(value) is dict:
        return {key: own(each) for key, each in value.items()}
    if type(value) is partial:
        return partial(own(value.func), *map(own, value.args), **own(value.keywords))
    if isinstance(value, FunctionType):
        names = value.__globals__ | {
            key: own(each) for key, each in value.__globals__.items() if key in value.__code__.co_names
        }
        cells = tuple(_cell_with(own, cell) for cell in value.__closure__ or ())
        twin = FunctionType(value.__code__, names, None, tuple(map(own, value.__defaults__ or ())), cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        return twin
    if isinstance(value, MethodType):
        return MethodType(value.__func__, own(value.__self__))
    is_plain = type(value).__bases__ == (object,) and type(value).__module__ != "builtins"
    if depth > 2 and is_plain and hasattr(value, "__dict__") and not hasattr(type(value), "__del__"):
        return shallow_copy(value, **own(vars(value)))
    return value


def _cell_with(own: Callable[[Any], Any], cell: CellType) -> CellType:
    try:
        return CellType(own(cell.cell_contents))
    except ValueError:  # the variable has no value yet
        return cell
