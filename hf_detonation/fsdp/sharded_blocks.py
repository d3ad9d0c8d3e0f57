"""The parts of a model that FSDP gathers one at a time, and the scalars that it refuses, with their collectives."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .._upstream import fsdp_internals, torch_internals
from ..distributed.channel import Channel
from ..distributed.parameters import FILLED_IN, local
from .collective_order import LAST, CollectiveOrder, Service


class ShardedBlocks:
    def __init__(self, model: nn.Module, order: CollectiveOrder, replica: Channel) -> None:
        self.root_module, self.root = model, fsdp_internals.Root(model)
        self.order, self._replica = order, replica
        self.by_module: dict[nn.Module, fsdp_internals.Block] = {}
        for name, module in model.named_modules():
            if fsdp_internals.has_own_parameters(module):
                self.by_module[module] = self._connect(module, name or "the model", len(self.by_module))
        self.scalars: Sequence[nn.Parameter] = ()
        """With the other parameters that stay whole, such as complex ones."""
        self._averaging = Service("average the scalars' gradients", self._average, self._trained_scalars)
        order.in_use = True

    def _connect(self, module: nn.Module, name: str, number: int) -> fsdp_internals.Block:
        # The places follow FSDP's own order, so processes that have parted find together again. Going backward, it
        # gathers a block ahead of reducing the one above.
        def before_gather() -> None:
            self.order.request(gathering, -2 * number - 3 if torch_internals.in_backward() else number)

        block = fsdp_internals.Block(module, before_gather, lambda: self.order.request(reducing, -2 * number))
        gathering = Service(f"gather {name}", block.help_gather)
        reducing = Service(f"reduce the gradients of {name}", block.help_reduce, lambda: hash(block.reduced()))
        return block

    def free(self) -> None:
        for block in self.by_module.values():
            block.free()

    def show_shards(self) -> None:
        for block in self.by_module.values():
            block.show_shards()

    def set_precision(self, policy: MixedPrecisionPolicy) -> None:
        for module, block in self.by_module.items():
            block.set_precision(replace(policy, cast_forward_inputs=False) if module is self.root_module else policy)

    def begin_backward(self) -> None:
        self.order.begin_backward()
        for block in self.by_module.values():
            block.connect_hooks()
        if any(scalar.requires_grad for scalar in self.scalars):
            torch_internals.after_backward(self._average_in_order)

    def _average_in_order(self) -> None:
        self.order.request(self._averaging, LAST)
        self._average()

    def _trained_scalars(self) -> int:
        return hash(tuple(scalar.requires_grad for scalar in self.scalars))

    def _average(self) -> None:
        """Do for the scalars what FSDP does for the rest. Averaging a sum twice does no harm, so accumulation works."""
        trained = [scalar for scalar in self.scalars if scalar.requires_grad]
        for scalar in (scalar for scalar in trained if scalar.grad is None):
            scalar.grad, FILLED_IN[scalar] = torch.zeros_like(scalar), True
        own = [local(scalar.grad) for scalar in trained if scalar.grad is not None]
        means = self._replica.start_sum(torch.cat([each.flatten() for each in own])).wait() / self._replica.size
        for gradient, mean in zip(own, means.split([each.numel() for each in own]), strict=True):
            gradient.copy_(mean.view(gradient.shape))
