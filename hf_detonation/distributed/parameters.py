"""From parameters, sharded or plain, to the local tensors that kernels work on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from .waiting import THIS_NODE, waiting_for

SOURCE = "_detonation_source"
"""The attribute in which a sharded tensor has its `Source`."""


def by_weight() -> WeakIdKeyDictionary:
    """Give a dict that keeps no weight alive. `Module.to` refuses a shard with a weak reference, so it has none."""

    def reference(weight: Tensor, *callback: Any) -> WeakIdRef:
        return WeakIdRef(getattr(vars(weight).get(SOURCE), "parameter", None) or weight, *callback)

    return WeakIdKeyDictionary(ref_type=reference)


# The parameters for which this process has had only zeros to hand FSDP in place of a gradient, since the last step.
FILLED_IN = by_weight()
# The names of the parameters that a pass through their model has written to.
WRITTEN_IN_PASS = by_weight()
# For a weight under `max_norm`, the set of the rows that this node has looked up since the last step.
LOOKED_UP = by_weight()


class Upload(Protocol):
    """An offloaded shard's copy on the device. `local` drops it."""

    def rows(self) -> Tensor: ...
    def start(self, rows: Tensor) -> None:
        """Make it, if these are the shard's `rows` and there is room. The caller must not write to them any more."""

    def confirm(self) -> None:
        """Let the passes take it. Call this when you have let go of the rows, and before the script goes on."""

    def drop(self) -> None: ...
    def give_up(self) -> None:
        """Free all of its model's copies, until that is trained again."""


UPLOADS: WeakValueDictionary[int, Upload] = WeakValueDictionary()
"""By the `id` of the shard."""


def local_to_read(tensor: Tensor) -> Tensor:
    """As `local`, for a caller that will not write to it."""
    return upload.rows() if (upload := UPLOADS.get(id(tensor))) else local(tensor)


def local(tensor: Tensor) -> Tensor:
    """This process's part of `tensor`. Ask anew at each step: FSDP moves shards when it first pads them.

    Complex numbers show as pairs of reals, along a last axis.
    """
    if torch.is_grad_enabled():  # a step has it off already, and calls this twice for each tensor
        with torch.no_grad():
            return local(tensor)
    if tensor.is_conj():  # as a gradient may be. Such a tensor has no view of its pairs
        tensor.data = tensor.resolve_conj()
    part = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    return torch.view_as_real(part) if part.is_complex() else part


def real_shape(tensor: Tensor) -> torch.Size:
    """That of the whole tensor, as `local` shows it."""
    return torch.Size([*tensor.shape, 2]) if tensor.is_complex() else tensor.shape


def local_gradient(parameter: Tensor) -> Tensor | None:
    if parameter.grad is None:
        return None
    return for_kernels(local(parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad))


def for_kernels(tensor: Tensor) -> Tensor:
    """Give the tensor itself if it is contiguous and in fp32 or bf16, and otherwise such a copy."""
    return (tensor if tensor.dtype == torch.bfloat16 else tensor.float()).contiguous()


def all_to_all(
    outgoing: Sequence[Sequence[Tensor]], sizes: Sequence[Sequence[int]], mesh: DeviceMesh, device: torch.device
) -> list[tuple[Tensor, ...]]:
    """Within a node, give each process some tensors, and get from each flat fp32 ones of these `sizes` on `device`."""
    flat = [tensor.flatten() for own in outgoing for tensor in own] or [torch.zeros(0, dtype=torch.float32)]
    sent = torch.cat(flat).to(mesh.device_type, torch.float32)  # offloaded shards go to the device first
    to_each, from_each = [sum(map(Tensor.numel, own)) for own in outgoing], list(map(sum, sizes))
    received = sent.new_empty(sum(from_each))
    with waiting_for(THIS_NODE):
        dist.all_to_all_single(received, sent, from_each, to_each, group=mesh.get_group())
    parts = received.to(device).split(from_each)
    return [part.split(list(own)) if own else () for part, own in zip(parts, sizes, strict=True)]


def are_sharded(tensors: Sequence[Tensor]) -> list[bool]:
    return [isinstance(tensor, DTensor) for tensor in tensors]


def is_packed(parameter: Tensor) -> bool:
    """Whether it is quantised, in a way that FSDP cannot shard."""
    return not (parameter.is_floating_point() or parameter.is_complex()) or type(parameter) is not nn.Parameter


def stays_whole(parameter: Tensor) -> bool:
    """FSDP refuses scalars and complex numbers, and float64 beside the fp32 of the other weights."""
    return parameter.ndim == 0 or parameter.is_complex() or parameter.dtype == torch.float64


def training_dtype(dtype: torch.dtype) -> torch.dtype:
    """16-bit weights would round small steps away."""
    return torch.promote_types(dtype, torch.float32) if dtype.itemsize > 1 else torch.float32


def is_cut(tensor: Tensor) -> bool:
    """Whether a replica of several processes holds it in shards. A replica of one may hold it as a plain tensor."""
    return isinstance(tensor, DTensor) or not (stays_whole(tensor) or is_packed(tensor))


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP's modules still show their gathered copies as parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def owners_of(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """By `id`, every place that holds each parameter; a tied one has several."""
    owners = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[id(parameter)].append((module, name))
    return owners


def own_replica(parameters: Sequence[Tensor]) -> list[int]:
    """The ranks over which `parameters` are sharded. With plain tensors, each process is a replica."""
    sharded = [parameter for parameter in parameters if isinstance(parameter, DTensor)]
    meshes = {parameter.device_mesh for parameter in sharded}
    if not meshes:
        return [dist.get_rank() if dist.is_initialized() else 0]
    mesh = meshes.pop()
    if meshes or mesh.ndim != 1 or not all(parameter.placements[0].is_shard() for parameter in sharded):
        raise ValueError(
            "The parameters are not sharded over one 1-D device mesh. On a mesh that spans the replicas, FSDP sends "
            "the dense gradient between nodes itself. Use DetonationPlugin, or pass only the node's own axis of the "
            "mesh to fully_shard."
        )
    return mesh.mesh.tolist()


def check_dtypes(parameters: Sequence[Tensor], weight_bits: int) -> None:
    """Refuse trainable parameters that do not fit `weight_bits`. Beside bf16 ones, some may keep more bits."""
    narrow = [each for each in parameters if each.dtype.itemsize < 4]
    if weight_bits == 32 and narrow:
        raise ValueError(
            f"A trainable parameter of shape {tuple(narrow[0].shape)} is {narrow[0].dtype}, and FlexDeMo needs "
            "float32: 16-bit weights round small steps away. Call model.float() and use mixed precision, "
            "or let DetonationPlugin or DetonationTrainer convert the weights. Or pass weight_bits=16, which rounds "
            "bfloat16 weights at random."
        )
    for each in (narrow or [each for each in parameters if not stays_whole(each)]) if weight_bits == 16 else ():
        if each.dtype != torch.bfloat16:
            raise ValueError(
                f"A trainable parameter of shape {tuple(each.shape)} is {each.dtype}, and weight_bits=16 needs "
                "bfloat16. Call model.bfloat16(), or let DetonationPlugin or DetonationTrainer convert the weights."
            )


def common_device(parameters: Sequence[Tensor]) -> torch.device:
    """The one device that holds the local shards."""
    devices = {local(parameter).device for parameter in parameters}
    if len(devices) != 1 or torch.device("meta") in devices:
        raise ValueError(
            f"The trainable parameters are on the devices {sorted(map(str, devices))}; "
            "each process needs at least one, and all of its own on one real device."
        )
    return devices.pop()
