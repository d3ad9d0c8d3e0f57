"""An fp32 model whose weights stay in their 16-bit file, mapped, until sharding widens them a layer at a time."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from .._upstream.model_internals import loading_without_widening
from .precision import HALF
from .undrawn import draw_later

# The modules whose 16-bit weights stand for fp32 ones.
_MAPPED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@contextmanager
def mapping_weights() -> Iterator[None]:
    """In here, `from_pretrained(dtype=torch.float32)` makes no copy of 16-bit weights.

    Loading in the file's type would map them too, but round what the model computes itself: tables, and a new head.
    """

    def note(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.dtype in HALF and type(parameter) is nn.Parameter:
            _MAPPED.add(module)

    with loading_without_widening(HALF), register_module_parameter_registration_hook(note):
        yield


def is_mapped(model: nn.Module) -> bool:
    return any(module in _MAPPED for module in model.modules())


def stand_in_fp32(model: nn.Module) -> None:
    """Makes a mapped model look as if loaded in fp32, at no cost. Only sharding can read its weights after this."""
    if not is_mapped(model):
        return
    for buffer in model.buffers():
        if buffer.dtype in HALF:
            buffer.data = buffer.data.float()
    for parameter in model.parameters():
        if parameter.dtype in HALF and type(parameter) is nn.Parameter:
            draw_later(parameter, parameter.data.detach)
            parameter.data = torch.tensor(torch.nan, dtype=torch.float32).expand(parameter.shape)
    _MAPPED.difference_update(model.modules())


def adding_weights_to(model: nn.Module) -> Any:
    """A context for PEFT, which rounds each new weight to the type of the one beside it."""
    return _Unrounded() if is_mapped(model) else nullcontext()


class _Unrounded(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return args[0] if function is Tensor.to and args[0].dtype == torch.float32 and result.dtype in HALF else result
