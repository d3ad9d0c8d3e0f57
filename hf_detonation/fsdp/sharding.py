"""Shards a model inside its node, from weights that are the same on every process."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor

from .._upstream import model_internals, torch_internals
from ..distributed import agreement
from ..distributed.channel import Channel
from ..distributed.parameters import is_packed, local, owners_of
from ..distributed.topology import Topology
from ..optimizer.uncopied import do_nothing
from .execution_order import check_order
from .precision import HALF, autocast, cast_inputs, fp32_norms, settle_policy
from .quantised import keep_packed_whole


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
) -> None:
    """Afterwards every replica holds rank 0's model, with its trainable weights in fp32."""
    _check(model, topology)
    policy = settle_policy(model, precision)
    norms, owners = fp32_norms(model, policy), owners_of(model)
    _share_buffers(model, topology.replica, device)
    packed = keep_packed_whole(model, owners, topology.world, device)
    scalars: list[nn.Parameter] = []
    # One process needs FSDP only to offload, or to widen frozen weights a layer at a time, which autocast cannot.
    widens = policy.param_dtype == torch.float32 and any(p.dtype in HALF for p in model.parameters())
    whole = mesh.size() == 1 and not widens and not isinstance(offload, CPUOffloadPolicy)
    # A layer at a time, so that the device never holds the whole model.
    for layer in dict.fromkeys((*norms, *layers, model)):
        for old in [parameter for parameter in layer.parameters() if id(parameter) in owners]:
            stays = old.ndim == 0 and isinstance(offload, CPUOffloadPolicy)
            new = nn.Parameter(
                _from_first_process(old, topology.replica).to("cpu" if stays else device), old.requires_grad
            )
            for module, name in owners.pop(id(old)):
                module.register_parameter(name, new)
            if new.ndim == 0:  # FSDP refuses these
                scalars.append(new)
        if whole:
            continue
        class_name = type(layer).__name__
        own_policy = replace(policy, cast_forward_inputs=False) if layer is model else policy
        fully_shard(
            layer,
            mesh=mesh,
            reshard_after_forward=None if layer is model else reshard_after_forward,
            mp_policy=MixedPrecisionPolicy() if layer in norms else own_policy,
            offload_policy=offload,
            ignored_params={*scalars, *packed},
        )
        torch_internals.restore_class_name(layer, class_name)
        torch_internals.reduce_unused_gradients(layer)
    tensors = (*model.parameters(), *model.buffers())
    agreement.equalise(topology.link, [local(tensor) for tensor in tensors if tensor not in packed])

    autocast(model, policy.param_dtype, device)
    if whole:
        model_internals.generate_within(model)
        # Accelerate calls the first on every model, and a script may call the others whatever its layout.
        vars(model).update(dict.fromkeys(("set_requires_gradient_sync", "reshard", "unshard"), do_nothing))
        return
    model_internals.generate_within(model, topology.replica.anywhere)
    model.register_forward_pre_hook(lambda _, *inputs: cast_inputs(policy.param_dtype, *inputs), with_kwargs=True)
    model.register_forward_hook(_reshard_without_backward)
    if scalars and topology.replica.size > 1:
        model.register_forward_hook(partial(_average_after_backward, scalars, topology.replica))
    if layers and topology.replica.size > 1:
        check_order(model, layers, topology.replica)
    if hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")


def _check(model: nn.Module, topology: Topology) -> None:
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


def _from_first_process(tensor: Tensor, replica: Channel) -> Tensor:
    """The node's other processes may have other seeds or, under low-RAM loading, weights that nothing initialised."""
    dtype = torch.float32 if tensor.requires_grad else tensor.dtype
    if replica.index == 0 and not tensor.is_meta:
        value = tensor.detach().to(dtype).contiguous()
    else:
        value = torch.zeros(tensor.shape, dtype=dtype, device="cpu")
    replica.relay(value)
    return value


def _share_buffers(model: nn.Module, replica: Channel, device: torch.device) -> None:
    shared: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer not in shared:
                shared[buffer] = _from_first_process(buffer, replica).to(device)
            setattr(module, name, shared[buffer])


def _reshard_without_backward(model: Any, inputs: Any, output: Any) -> None:
    """FSDP keeps the root gathered for a backward pass. Without one, a step would leave that copy stale."""
    if not torch.is_grad_enabled():
        model.reshard()


@torch.compiler.disable
def _average_after_backward(
    scalars: Sequence[nn.Parameter], replica: Channel, model: nn.Module, inputs: Any, output: Any
) -> None:
    """Do for the scalars what FSDP does for the rest. Averaging a sum twice does no harm, so accumulation works."""
    trainable = [scalar for scalar in scalars if scalar.requires_grad]
    outputs = [tensor for tensor in torch_internals.tensors_in(output) if tensor.requires_grad]

    def average() -> None:
        own = torch.stack([torch.zeros_like(scalar) if scalar.grad is None else scalar.grad for scalar in trainable])
        for scalar, mean in zip(trainable, replica.start_sum(own).wait() / replica.size, strict=True):
            scalar.grad = mean.clone()

    if trainable and outputs:
        torch.autograd.graph.register_multi_grad_hook(
            outputs, lambda _: torch_internals.after_backward(average), mode="any"
        )
