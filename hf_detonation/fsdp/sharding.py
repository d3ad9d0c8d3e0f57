"""Shards a model inside its node, from weights that are the same on every process."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from .._upstream import fsdp_internals, torch_internals
from ..compression.kernels.cores import cores_in_node
from ..config.memory_choices import MEMORY_CHOICES, MemoryChoice
from ..distributed import agreement
from ..distributed.channel import Channel
from ..distributed.parameters import are_sharded, is_packed, local, owners_of, stays_whole
from ..distributed.topology import Topology
from .formats import Formats
from .mapped import stand_in_fp32
from .precision import HALF, keep_narrow, settle_policy
from .quantised import keep_packed_whole
from .undrawn import drawn
from .whole.replaced import put_successors, replace


def shard_model(
    model: nn.Module,
    layers: Sequence[nn.Module],
    topology: Topology,
    mesh: DeviceMesh,
    device: torch.device,
    *,
    precision: MixedPrecisionPolicy | None,
    offload: OffloadPolicy,
    reshard_after_forward: bool,
    memory: MemoryChoice = MEMORY_CHOICES["fp32"],
    weight_bits: int = 32,
) -> Formats:
    """Afterwards every replica holds rank 0's model, with its trainable weights in fp32, or in bf16 at 16 bits.

    It is offloaded if `memory` or `offload` says so.
    """
    memory = memory._replace(offloads=memory.offloads or isinstance(offload, CPUOffloadPolicy))
    pins = memory.offloads and device.type == "cuda" and getattr(offload, "pin_memory", True)
    offload = CPUOffloadPolicy(pin_memory=False) if memory.offloads else offload  # `Formats.placed` pins the shards
    keep_narrow(model, precision, device)  # while mapped weights still show their file's type
    stand_in_fp32(model)
    put_successors(model, is_sharded=False)
    _check(model, topology, weight_bits)
    formats = Formats(settle_policy(model, precision, device, weight_bits), memory, weight_bits, pins)
    policy = formats.policy
    owners = owners_of(model)
    _share_buffers(model, topology.replica, device)
    for table in (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)):
        table.sparse = False  # the gradient is the same, and neither FSDP nor clipping takes a sparse one
    packed = keep_packed_whole(model, owners, topology.world, device)
    scalars: list[nn.Parameter] = []
    # One process needs FSDP only to offload, or to widen frozen weights a layer at a time, which autocast cannot.
    widens = policy.param_dtype == torch.float32 and (
        weight_bits == 16 or any(p.dtype in HALF for p in model.parameters())
    )
    whole = mesh.size() == 1 and not widens and not memory.offloads
    if mesh.size() > 1 and memory.offloads:
        # Autograd would give the host's weights one thread and the device's another, whose collectives would cross.
        torch.autograd.set_multithreading_enabled(False)
    if memory.offloads and device.type != "cpu":
        use_own_cores(topology.replica)
    # A layer at a time, so that the device never holds the whole model.
    for layer in dict.fromkeys((*layers, model)):
        places = [(old, owners.pop(id(old))) for old in layer.parameters() if id(old) in owners]
        for old, own_places in places:
            stays = old.ndim == 0 and memory.offloads
            dtype = formats.trained_dtype(old) if old.requires_grad else old.dtype
            value = from_first_process(old, topology.replica, dtype).to("cpu" if stays else device)
            if (whole or stays_whole(old)) and not old.is_meta:
                new, old.grad, old.data = old, None, value
            else:
                new = nn.Parameter(value, old.requires_grad)
            for module, name in own_places:
                module.register_parameter(name, new)
            if stays_whole(new):
                scalars.append(new)
        if not whole:
            class_name = type(layer).__name__
            fully_shard(
                layer,
                mesh=mesh,
                reshard_after_forward=None if layer is model else reshard_after_forward,
                mp_policy=MixedPrecisionPolicy(output_dtype=policy.output_dtype, cast_forward_inputs=False),
                offload_policy=offload,
                ignored_params={*scalars, *packed},
            )
            torch_internals.restore_class_name(layer, class_name)
            fsdp_internals.move_shards(layer, formats.placed)
        for old, ((module, name), *_) in places:
            if (new := module.get_parameter(name)) is not old:
                replace(old, new, by_sharding=True)
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor not in packed]
    agreement.equalise(topology.link, [local(tensor) for tensor in tensors], are_sharded(tensors))
    return formats


def use_own_cores(replica: Channel) -> None:
    """torchrun leaves a process one thread, which would clip an offloaded gradient alone."""
    if not parse_flag_from_env("FORK_LAUNCHED"):  # OpenMP would wait for the threads of the notebook
        torch.set_num_threads(max(torch.get_num_threads(), cores_in_node(replica.size)))


def _check(model: nn.Module, topology: Topology, weight_bits: int) -> None:
    parameters = dict(model.named_parameters())
    tensors = parameters | dict(model.named_buffers())
    facts = {
        f"the model's {name}": f"{tuple(tensor.shape)}, {tensor.dtype}, requires_grad={tensor.requires_grad}"
        for name, tensor in tensors.items()
    }
    agreement.agree(
        topology.world,
        facts
        | _configuration(model)
        | {"the model's weight_bits": weight_bits}
        | {"the order of the model's tensors": agreement.text_checksum(" ".join(tensors))},
    )
    for name, parameter in parameters.items():
        if isinstance(parameter, DTensor):
            raise ValueError(f"{name} is sharded already. Load the model whole, and let DetonationPlugin shard it.")
        if parameter.requires_grad and is_packed(parameter):
            raise ValueError(
                f"{name} is a {type(parameter).__name__} of {parameter.dtype}, which cannot be trained. "
                "Freeze quantised weights and train an adapter, or load the model without quantisation."
            )
    unloaded = topology.world.gather_json(next((name for name, tensor in tensors.items() if tensor.is_meta), None))[0]
    if unloaded is not None:
        raise ValueError(f"{unloaded} is on the meta device on rank 0. Load or initialise the whole model there.")


def _configuration(model: nn.Module) -> dict[str, Any]:
    """The numbers and switches in the configs of the model and its adapters. Their texts may be a node's own paths."""
    configs = {"config": getattr(model, "config", None)} | dict(getattr(model, "peft_config", None) or {})

    def flatten(place: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from flatten(f"{place}.{key}", item)
        elif isinstance(value, int | float) or (isinstance(value, str) and re.search("_(act|function|type)$", place)):
            yield f"the model's {place}", str(value)

    described = {name: config.to_dict() for name, config in configs.items() if hasattr(config, "to_dict")}  # type: ignore[union-attr]
    return {place: value for name, config in described.items() for place, value in flatten(name, config)}


def from_first_process(tensor: Tensor, replica: Channel, dtype: torch.dtype) -> Tensor:
    """The node's other processes may have other seeds or, under low-RAM loading, weights that nothing initialised."""
    if replica.index == 0 and not (source := drawn(tensor)).is_meta:
        value = source.detach().to(dtype).contiguous()
    else:
        value = torch.zeros(tensor.shape, dtype=dtype, device="cpu")
    replica.relay(value)
    return value


def _share_buffers(model: nn.Module, replica: Channel, device: torch.device) -> None:
    shared: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer not in shared:
                shared[buffer] = from_first_process(buffer, replica, buffer.dtype).to(device)
            setattr(module, name, shared[buffer])
