"""Finds out whether a model divides its loss by the token count that Trainer passes.

Trainer assumes so of every model that takes `**kwargs`, and multiplies the loss by the number of processes to make
up for it. T5, BERT and many others ignore the count, so their losses and gradients would grow with the cluster.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_KEYWORD = "num_items_in_batch"
# What wrappers do to a keyword argument on its way through a model.
_HANDLING = ("__get__", "to", "is_floating_point", "detach")


@contextmanager
def watching_token_count(model: nn.Module, tell: Callable[[bool], None]) -> Iterator[None]:
    """After a forward pass that gets labels and a count, `tell` hears whether it has used the count."""
    used = False

    class Watched(Tensor):
        @classmethod
        @torch.compiler.disable
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal used
            if function.__name__ in _HANDLING:
                return super().__torch_function__(function, types, args, kwargs)
            used = True
            return Tensor.__torch_function__(function, (), args, kwargs)

    @torch.compiler.disable
    def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(kwargs.get(_KEYWORD), Tensor) and kwargs.get("labels") is not None:
            return args, kwargs | {_KEYWORD: kwargs[_KEYWORD].as_subclass(Watched)}
        return None

    @torch.compiler.disable
    def after(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if isinstance(kwargs.get(_KEYWORD), Watched):
            tell(used)

    with (
        model.register_forward_pre_hook(before, with_kwargs=True),
        model.register_forward_hook(after, with_kwargs=True),
    ):
        yield
