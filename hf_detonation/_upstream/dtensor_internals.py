"""Lets us see the operations on chosen `DTensor`s before autograd does, by giving them a subclass."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .patching import changed


def watched_class(on_call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> type[DTensor]:
    """`on_call` gets each torch function with its arguments, and calls it unwatched. Copies are plain `DTensor`s."""

    class Weight(DTensor):
        __slots__ = ()

        @classmethod
        @torch.compiler.disable
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return on_call(function, args, kwargs or {})

        def __reduce_ex__(self, protocol: Any) -> Any:
            with changed(self, "__class__", DTensor):
                return self.__reduce_ex__(protocol)

        def __deepcopy__(self, memo: Any) -> Any:
            with changed(self, "__class__", DTensor):
                return self.__deepcopy__(memo)

    return Weight


def watch(value: Any, kind: type[DTensor]) -> None:
    if type(value) is DTensor:
        value.__class__ = kind
