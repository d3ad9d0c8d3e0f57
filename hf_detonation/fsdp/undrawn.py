"""A new model whose random weights only the first process of each replica draws. Sharding deals them out."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# For each parameter that holds no weights yet, a function that gives its weights once.
_DRAW = WeakIdKeyDictionary()


def build_undrawn(build: Callable[[], Any]) -> Any:
    """With its parameters on the meta device. `drawn` gives the weights that `build` would give now."""
    state = torch.get_rng_state()
    with init_empty_weights(include_buffers=False):
        model = build()
    if hasattr(model, "tie_weights"):  # Accelerate has made a parameter of its own for each place
        model.tie_weights()

    @cache
    def weights() -> dict[str, nn.Parameter]:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            return dict(build().named_parameters())

    for name, parameter in model.named_parameters():
        draw_later(parameter, partial(lambda name: weights().pop(name), name))
    return model


def draw_later(parameter: nn.Parameter, draw: Callable[[], Tensor]) -> None:
    _DRAW[parameter] = draw


def drawn(tensor: Tensor) -> Tensor:
    """`tensor` itself, unless it waits for its weights."""
    return _DRAW.pop(tensor)() if tensor in _DRAW else tensor
