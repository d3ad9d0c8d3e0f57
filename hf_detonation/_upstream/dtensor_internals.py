"""What it takes to see the operations on chosen tensors before autograd does: a subclass, given after the fact."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.optim.optimizer import _foreach_supported_types as _of_optimizers
from torch.utils._foreach_utils import _foreach_supported_types as _of_clipping

from .torch_internals import outside_inference_mode

unwatched = torch._C.DisableTorchFunctionSubclass
is_watched = torch._C._is_torch_function_enabled
_ROWS = vars(DTensor)["_local_tensor"]


def set_class(tensor: Tensor, kind: type[Tensor]) -> None:
    tensor.__class__ = kind


def allow_in_lists(kind: type[Tensor]) -> None:
    """Clipping and torch's optimizers would otherwise take such tensors one at a time."""
    _of_optimizers.append(kind)
    _of_clipping.append(kind)


def version(tensor: Tensor) -> int:
    """It rises with each write to the tensor or to a view of it."""
    with unwatched():
        return 0 if tensor.is_inference() else tensor._version


def from_rows(own: Tensor, mesh: Any, shape: torch.Size) -> Tensor:
    """On the device of `own`. torch would move it to that of `mesh`, also where it is offloaded."""
    with outside_inference_mode():
        shard = DTensor.from_local(own, mesh, [Shard(0)], shape=shape, stride=_strides(shape))
        return shard if own.device.type == mesh.device_type else shard.to(own.device)


def with_rows(shard: Any, own: Tensor) -> Tensor:
    """A tensor of the shape of `shard`, whose rows are `own` itself: `from_rows` would take them through the device."""
    spec = replace(shard._spec, tensor_meta=shard._spec.tensor_meta._replace(dtype=own.dtype))
    return DTensor(own, spec, requires_grad=False)


def is_offloaded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.device.type != tensor.device_mesh.device_type


def set_rows(shard: Any, own: Tensor) -> None:
    shard._local_tensor = own


def watch_rows(kind: type[DTensor], on_taken: Callable[[Tensor], None]) -> None:
    """Hear whenever anything takes or replaces the rows of such a tensor. No operator reaches them in another way."""

    def take(shard: Tensor) -> Tensor:
        on_taken(shard)
        return unseen_rows(shard)

    def put(shard: Tensor, own: Tensor) -> None:
        on_taken(shard)
        _ROWS.__set__(shard, own)

    kind._local_tensor = property(take, put)  # type: ignore[assignment]


def unseen_rows(shard: Tensor) -> Tensor:
    """For a caller that will not write to them."""
    return _ROWS.__get__(shard)


def count_holders(shard: Tensor) -> int:
    """Count the other tensors that lie in the memory of its rows."""
    with outside_inference_mode():  # whoever has the rows' own object is another holder afterwards
        _ROWS.__set__(shard, unseen_rows(shard).detach())
    storage = unseen_rows(shard).untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2  # the rows, and `storage`


def over(storage: Any, like: Tensor) -> Tensor:
    """A plain tensor in that memory, with the shape and the type of `like`, and a version of its own."""
    with outside_inference_mode():
        return torch.empty(0, dtype=like.dtype, device=storage.device).set_(
            storage, 0, like.shape, _strides(like.shape)
        )


def _strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def share_memory(one: Tensor, other: Tensor) -> bool:
    return one.layout == torch.strided and one.untyped_storage() is other.untyped_storage()
