"""`torch.autograd.grad` and `backward(inputs=...)` with respect to sharded weights.

A block computes with FSDP's gathered copy of a weight, so the graph holds that and not the weight. Like the loss, the
gradient that `grad` returns is each process's own.
"""

from typing import Any

import torch
from torch import Tensor

from ..._upstream import dtensor_internals, torch_internals
from .sources import Source, source_of

NAMES = ("grad", "backward")


def call(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With plain tensors and the graph's edges, so that torch does not hand the call back."""
    if name == "grad":
        return _grad(_plain(args[0]), args[1], **_plain(kwargs))
    edges = [edge for each in torch_internals.tensors_in(kwargs.get("inputs")) for edge in _edges(each)]
    return function(*_plain(args), **_plain(kwargs | {"inputs": None}) | {"inputs": edges or None})


def _plain(values: Any) -> Any:
    def plain(tensor: Tensor) -> Tensor:
        source = source_of(tensor)
        return source.whole(tensor) if source else tensor.as_subclass(Tensor)

    with dtensor_internals.unwatched(), torch.enable_grad():
        return torch_internals.map_tensors(plain, values)


def _edges(tensor: Any) -> list[Any]:
    """Its own, and that of its gathered copy."""
    if not isinstance(tensor, Tensor) or type(tensor) is Tensor:
        return [tensor]
    source = source_of(tensor)
    copy = source and source.parameter and source.parameter.shard is tensor and source.parameter.copy
    with dtensor_internals.unwatched():
        found = [tensor, copy.tensor] if copy and copy.tensor.requires_grad else [tensor]
        return list(map(torch.autograd.graph.get_gradient_edge, found))


def _grad(outputs: Any, inputs: Any, allow_unused: bool, materialize_grads: bool, **options: Any) -> tuple[Any, ...]:
    groups = list(map(_edges, inputs))
    found = iter(torch.autograd.grad(outputs, [each for own in groups for each in own], allow_unused=True, **options))
    gradients = []
    for number, (tensor, edges) in enumerate(zip(inputs, groups, strict=True)):
        gradient, *of_copies = (next(found) for _ in edges)
        if gradient is not None and (source := source_of(tensor)):
            with dtensor_internals.unwatched():
                gradient = Source(source.order).whole(gradient)
        for each in (each.to(tensor.device, tensor.dtype) for each in of_copies if each is not None):
            gradient = each if gradient is None else gradient + each
        if gradient is None and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {number} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        if gradient is None and materialize_grads:
            gradient = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        gradients.append(gradient)
    return tuple(gradients)
