"""Lets a loss read sharded weights outside their block's forward pass, as in `model.get_input_embeddings()(ids)`.

A weight, and whatever is computed from weights alone, stays a `DTensor`. When it meets a plain tensor it is gathered,
and in the backward pass its gradient is averaged over the replica, as FSDP does for a block.
"""

import re
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from .._upstream import dtensor_internals, gradient_hooks, torch_internals
from ..distributed.parameters import local
from .collective_order import CollectiveOrder, Service
from .precision import HALF

_VIEWS = frozenset(("data", "T", "mT", "H", "mH"))
# These take a weight for its identity, type or shape, and not for its values.
_NO_READS = frozenset(
    ("grad", "backward", "to", "type_as", "view_as", "expand_as", "reshape_as", "is_set_to", "is_same_size")
)
_PASSED_ON = ("__set__", "__delete__", "__hash__", "_foreach_", "_fused_", "_has_compatible")
_WRITES = frozenset(("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"))
_ELEMENTWISE_WRITES = frozenset(("copy_", "add_", "sub_", "mul_", "div_", "lerp_")) | _WRITES - {"__setitem__"}


def gather(shard: Any) -> Tensor:
    """The whole of a `DTensor`, on the device that computes. A collective of the replica."""
    with torch_internals.outside_inference_mode(), torch.no_grad():
        return shard.detach().to(shard.device_mesh.device_type).full_tensor()


def cut_like(shard: Any, whole: Tensor) -> Tensor:
    """This process's part of `whole`, as a `DTensor`. Not a collective."""
    placements = [Replicate() if each.is_partial() else each for each in shard.placements]
    return distribute_tensor(whole.detach(), shard.device_mesh, placements, src_data_rank=None).to(shard.device)


class _Parameter(NamedTuple):
    gathering: Service
    reducing: Service
    hook: Any


class OutsideReads:
    def __init__(self, order: CollectiveOrder) -> None:
        self._order = order
        self._kind = dtensor_internals.watched_class(self._on_call)
        self._parameters: dict[int, _Parameter] = {}
        # A loss that is computed in chunks would otherwise keep a copy of the weight for each.
        self._gathered: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def watch(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        """These and no others. Every process of the replica must call this."""
        known, self._parameters = self._parameters, {}
        for name, shard in named_parameters:
            if isinstance(shard, DTensor):
                dtensor_internals.watch(shard, self._kind)
                self._parameters[id(shard)] = known.get(id(shard)) or _Parameter(
                    Service(f"read {name}", partial(gather, shard)),
                    Service(f"reduce the gradient of {name}", partial(_help_reduce, shard)),
                    torch.utils.hooks.unserializable_hook(partial(self._settle_gradient, shard)),
                )
                self._note_use(shard)  # an operation that begins with another model's weight does not come here

    def forget_copies(self) -> None:
        self._gathered.clear()

    def _on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ not in _VIEWS:
            return function(*args)
        if name == "__set__" and function.__self__.__name__ == "data" and _assign(*args):
            return None
        if name.startswith(_PASSED_ON) or (name in _NO_READS and not (args and isinstance(args[0], DTensor))):
            return function(*args, **kwargs)
        tensors = torch_internals.tensors_in((args, kwargs))
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs
        if writes and isinstance(target := kwargs.get("out", tensors[0]), DTensor):
            if name in _ELEMENTWISE_WRITES and len(args) > 1 and _is_plain_array(args[1]):
                args = (target, cut_like(target, args[1].expand(target.shape)), *args[2:])
            return function(*args, **kwargs)
        for tensor in tensors:
            self._note_use(tensor)
        if name not in _NO_READS and (_is_mixed(tensors) or self._is_hooked(tensors)):
            return self._call_whole(function, args, kwargs, tensors)
        try:
            with torch_internals.outside_inference_mode():
                result = function(*args, **kwargs)
        except RuntimeError as error:
            # Such as flattening uneven shards. It follows from shapes, so all processes come here.
            if not re.search("Sharding propagation failed|sharding strategy", str(error)):
                raise
            result = self._call_whole(function, args, kwargs, tensors)
            if _is_differentiable(tensors):
                return result
            # A write to this copy would be lost in silence. torch refuses one to a tensor made in inference mode.
            with torch.inference_mode():
                return torch_internals.map_tensors(Tensor.clone, result)
        for each in result if isinstance(result, tuple | list) else (result,):
            dtensor_internals.watch(each, self._kind)
        return result

    def _is_hooked(self, tensors: list[Tensor]) -> bool:
        """Whether a script's hook will want the whole gradient of one."""
        own = (each for each in tensors if id(each) in self._parameters and _is_differentiable([each]))
        return any(map(gradient_hooks.of_script, own))

    def _call_whole(self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
        args, kwargs = torch_internals.map_tensors(self._whole, (args, kwargs))
        # A block that is called on its own returns 16 bits under mixed precision, and the weights have 32.
        for tensor in plain:
            if tensor.dtype in HALF and not torch.is_autocast_enabled(tensor.device.type):
                with torch.autocast(tensor.device.type, tensor.dtype):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)

    def _whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        keeps = torch.is_grad_enabled() and tensor.requires_grad and id(tensor) in self._parameters
        if keeps and (kept := self._gathered.get(id(tensor))) is not None:
            return kept
        parameter = self._parameters.get(id(tensor))
        self._announce(parameter and parameter.gathering, tensor)
        whole = _Gather.apply(tensor, self._reduce)
        if keeps:
            self._gathered[id(tensor)] = whole
        return whole

    def _reduce(self, shard: Tensor, gradient: Tensor) -> Tensor:
        self.forget_copies()
        parameter = self._parameters.get(id(shard))
        self._announce(parameter and parameter.reducing, shard)
        return _average(shard, gradient_hooks.call(shard, gradient))

    def _announce(self, service: Service | None, tensor: Tensor) -> None:
        if service:
            self._order.request(service)
        else:
            self._order.require_all(f"use a tensor of shape {tuple(tensor.shape)} that is computed from weights")

    def _note_use(self, tensor: Tensor) -> None:
        """Without gradients too: a custom autograd function turns them off for its forward pass."""
        if (parameter := self._parameters.get(id(tensor))) and tensor.requires_grad:
            gradient_hooks.keep_on_shard(tensor, parameter.hook)

    def _settle_gradient(self, shard: Any, gradient: Any) -> Tensor | None:
        """Autograd adds it to the gradient that FSDP writes, so it must be cut alike, and wait for FSDP's streams."""
        torch.get_device_module(shard.device_mesh.device_type).synchronize()
        if gradient is None:
            return None
        if not isinstance(gradient, DTensor):  # from a custom autograd function
            return self._reduce(shard, gradient)
        if gradient.placements != shard.placements:
            self._announce(None, shard)
            return gradient.redistribute(placements=shard.placements)
        return gradient


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shard: Tensor, reduce: Any) -> Tensor:
        context.reduce = partial(reduce, shard)
        whole = gather(shard)
        return whole.clone() if whole.data_ptr() == local(shard).data_ptr() else whole

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.reduce(gradients[0]), None


def _average(shard: Any, gradient: Tensor) -> Tensor:
    mean = (gradient / shard.device_mesh.size()).contiguous()
    dist.all_reduce(mean, group=shard.device_mesh.get_group())
    return cut_like(shard, mean)


@torch.no_grad()
def _help_reduce(shard: Any) -> None:
    device_type = shard.device_mesh.device_type
    gradient = _average(shard, torch.zeros(shard.shape, dtype=shard.dtype, device=device_type))
    torch.get_device_module(device_type).synchronize()
    shard.grad = gradient if shard.grad is None else shard.grad + gradient


def _is_plain_array(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DTensor) and value.ndim > 0


def _is_mixed(tensors: list[Tensor]) -> bool:
    """A plain number that merely scales a weight leaves it sharded."""
    plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
    only_numbers = not any(tensor.ndim for tensor in tensors)
    return bool(plain) and (_is_differentiable(plain) or any(map(_is_plain_array, plain)) or only_numbers)


def _is_differentiable(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _assign(shard: Any, value: Tensor) -> bool:
    """`weight.data = value`, which on a `DTensor` changes nothing that FSDP reads. Returns whether it is done."""
    if isinstance(shard, DTensor) and value.shape != shard.shape:
        raise ValueError(
            f"A sharded weight of shape {tuple(shard.shape)} cannot take the shape {tuple(value.shape)}. Resize it, "
            "as with resize_token_embeddings, before the model is prepared, trained or evaluated."
        )
    if not isinstance(shard, DTensor) or value.dtype != shard.dtype:
        return False
    if isinstance(value, DTensor):
        local(shard).copy_(local(value.redistribute(placements=shard.placements)))
    else:
        local(shard).copy_(local(cut_like(shard, value)))
    return True
