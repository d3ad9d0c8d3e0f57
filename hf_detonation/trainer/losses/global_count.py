"""The count of labels that a script's own loss gets as `num_items_in_batch`.

It counts the labels of all processes, while the loss sums over one's, and their gradients are then averaged. So a term
that is divided by the count must be scaled up, and a mean beside it must not. Only the division tells them apart.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The place of the divisor among each function's arguments.
_DIVISORS = dict.fromkeys(("div", "div_", "divide", "divide_", "true_divide", "true_divide_"), 1)
_DIVISORS |= dict.fromkeys(("__truediv__", "__itruediv__", "__div__", "__idiv__"), 1)
_DIVISORS |= dict.fromkeys(("__rtruediv__", "__rdiv__", "reciprocal"), 0)


class Scaling(ExitStack):
    """Until this context ends, a division by one of its counts also multiplies by `factor`."""

    def __init__(self, factor: float, on_division: Callable[[], None]) -> None:
        super().__init__()
        self.factor, self._on_division = factor, on_division
        self._numbers: set[float] = set()
        """What the script has read from the counts, as with `item()`."""
        self._is_open = True
        self.callback(vars(self).update, factor=1.0, _is_open=False)

    def count(self, value: Tensor) -> "GlobalCount":
        count = value.as_subclass(GlobalCount)
        count.scaling = self
        return count

    def divide(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._on_division()
        place = _DIVISORS[function.__name__]
        return function(*args[:place], args[place] / self.factor, *args[place + 1 :], **kwargs)

    def watch(self, number: Any) -> Any:
        """A Python number cannot tell that it divides, so from here on all divisions of a loss are looked at."""
        if self._is_open:
            if not self._numbers:
                self.enter_context(_NumberWatch(self))
            self._numbers.add(number)
        return number

    def is_watched(self, value: Any) -> bool:
        """The tolerance admits the epsilon that scripts add against a division by zero."""
        return isinstance(value, int | float) and any(math.isclose(value, each, rel_tol=1e-5) for each in self._numbers)


class GlobalCount(Tensor):
    """A count of labels that notices when it divides. What is computed from it alone is such a count too."""

    scaling: Scaling

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place, kwargs = _DIVISORS.get(function.__name__, len(args)), kwargs or {}
        counts = [index for index, each in enumerate(args) if isinstance(each, GlobalCount)]
        if counts == [place] and not kwargs.get("rounding_mode"):
            return args[place].scaling.divide(function, list(map(plain, args)), kwargs)
        result = Tensor.__torch_function__(function, (), args, kwargs)
        is_number = type(result) is Tensor and result.numel() == 1 and not result.requires_grad
        return args[counts[0]].scaling.count(result) if counts and place not in counts and is_number else result

    def item(self) -> Any:
        return self.scaling.watch(plain(self).item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return plain(self).clone()


class _NumberWatch(TorchFunctionMode):
    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        self._scaling = scaling

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        divides = _DIVISORS.get(function.__name__) == 1 and len(args) == 2 and self._scaling.is_watched(args[1])
        if divides and isinstance(args[0], Tensor) and args[0].ndim <= 1 and args[0].requires_grad:
            return self._scaling.divide(function, args, kwargs or {})
        return function(*args, **kwargs or {})


def plain(value: Any) -> Any:
    return Tensor.__torch_function__(Tensor.detach, (), (value,)) if isinstance(value, GlobalCount) else value
