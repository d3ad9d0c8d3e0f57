"""Frozen weights that FSDP cannot shard, such as those of bitsandbytes. Each process keeps them whole."""

import torch
from torch import Tensor, nn

from .._upstream import model_internals
from ..distributed import agreement
from ..distributed.channel import Channel
from ..distributed.parameters import is_packed


def keep_packed_whole(
    model: nn.Module, owners: dict[int, list[tuple[nn.Module, str]]], world: Channel, device: torch.device
) -> set[nn.Parameter]:
    """Move them to `device`, and take them out of `owners`. Every process must call this.

    Their scales are hidden inside them, so they are compared, where other weights are copied from rank 0.
    """
    packed = {name: parameter for name, parameter in model.named_parameters() if is_packed(parameter)}
    if not packed:
        return set()
    if world.anywhere(any(parameter.is_meta for parameter in packed.values())):
        raise ValueError(
            "Every process needs the quantised weights whole, and one has not loaded them. Set "
            "fsdp_cpu_ram_efficient_loading to false in the launch config."
        )
    state, sums, moved = model.state_dict(), {}, set()
    for name, parameter in packed.items():
        places = owners.pop(id(parameter))
        module, prefix = places[0][0], name.removesuffix(places[0][1])
        others = {key for key, each in module.named_parameters() if each is not parameter}
        for key in module.state_dict().keys() - others:
            if isinstance(value := state.get(prefix + key), Tensor):
                sums[f"the quantised {prefix}{key}"] = agreement.checksum(value)
        if parameter.device != device:
            there = parameter.to(device)
            parameter = there if isinstance(there, nn.Parameter) else nn.Parameter(there, False)
        for module, own_name in places:
            module.register_parameter(own_name, parameter)
            model_internals.keep_trainable_layout(module)
        moved.add(parameter)
    agreement.agree(world, sums)
    return moved
