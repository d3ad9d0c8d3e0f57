"""The parts of a model that FSDP gathers one at a time, and the scalars that it refuses, with their collectives."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from .._upstream import fsdp_internals, torch_internals
from ..distributed.channel import Channel
from ..distributed.gradient_sums import GradientSum
from ..distributed.parameters import FILLED_IN, local, training_dtype
from .collective_order import LAST, CollectiveOrder, Service
from .formats import Formats
from .precision import gathered_types
from .reducing import Reducer
from .uploads import Uploads
from .whole.dispatch import watch
from .whole.gathered_copies import GatheredCopy
from .whole.sources import Parameter, note_change


class ShardedBlocks:
    def __init__(
        self, model: nn.Module, order: CollectiveOrder, replica: Channel, formats: Formats, device: torch.device
    ) -> None:
        self.root_module, self.root = model, fsdp_internals.Root(model)
        self.order, self._replica, self._device = order, replica, device
        self.by_module: dict[nn.Module, fsdp_internals.Block] = {}
        for name, module in model.named_modules():
            if fsdp_internals.has_own_parameters(module):
                self.by_module[module] = self._connect(module, name or "the model", len(self.by_module))
        self._formats, self._driver = formats, torch.get_device_module(device)
        if formats.is_lean:
            reducer, uploads = Reducer(device, formats.memory.offloads, formats.pins), self._driver.Stream()
            for block in self.by_module.values():
                block.reduce_with(reducer)
                if formats.memory.offloads and replica.size == 1:
                    block.upload_on(uploads)
        self.uploads = (
            Uploads(device, formats.device_limit) if formats.memory.offloads and formats.device_limit else None
        )
        self.scalars: Sequence[nn.Parameter] = ()
        """With the other parameters that stay whole, such as complex ones."""
        self._averaging = Service("average the scalars' gradients", self._average, self._trained_scalars)
        self._parameters: dict[int, Parameter] = {}
        order.in_use = True
        torch_internals.before_every_step(self._before_step)

    def _connect(self, module: nn.Module, name: str, number: int) -> fsdp_internals.Block:
        # The places follow FSDP's own order, so processes that have parted find together again. Going backward, it
        # gathers a block ahead of reducing the one above.
        def before_gather() -> None:
            self.order.request(gathering, -2 * number - 3 if torch_internals.in_backward() else number)

        block = fsdp_internals.Block(module, before_gather, lambda: self.order.request(reducing, -2 * number), self)
        gathering = Service(f"gather {name}", block.help_gather)
        reducing = Service(f"reduce the gradients of {name}", block.help_reduce, lambda: hash(block.reduced()))
        return block

    def free(self) -> None:
        for block in self.by_module.values():
            block.free()

    def show_shards(self) -> None:
        for block in self.by_module.values():
            block.show_shards()

    def finish_reading(self) -> None:
        """After a pass, the host may write to offloaded weights that the device has yet to copy."""
        if self._formats.memory.offloads:
            self._driver.synchronize()
        if self.uploads:
            self.uploads.look()

    def write_back(self) -> None:
        """Give the shards what a pass has written to the blocks that are still gathered."""
        for block in self.by_module.values():
            for shard in block.shards() if block.group.is_unsharded else ():
                self.on_hidden(shard, freed=False)

    def watch(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Let a script use these as whole tensors. Every process of the replica must call this."""
        known, self._parameters = self._parameters, {}
        for name, shard in named_parameters:
            if isinstance(shard, DTensor):
                self._parameters[id(shard)] = known.get(id(shard)) or self._new_parameter(name, shard)
                watch(self._parameters[id(shard)])
        if self.uploads:
            self.uploads.follow(param for block in self.by_module.values() for param in block.offloaded_params())

    def _new_parameter(self, name: str, shard: Tensor) -> Parameter:
        return Parameter(name, shard, self.order, self._new_sum(shard))

    def _new_sum(self, shard: Tensor) -> GradientSum | None:
        return GradientSum(shard, self._formats.memory.is_narrow) if self._formats.is_lean else None

    def hold_as(self, formats: Formats) -> None:
        """Add gradients up as `formats` say, which have the weights where they are."""
        was_lean, self._formats = self._formats.is_lean, formats
        reducer = Reducer(self._device, False, False) if formats.is_lean > was_lean else None
        for block in self.by_module.values():
            if reducer:
                block.reduce_with(reducer)
            elif not formats.is_lean:
                block.reducer = None
        for parameter in self._parameters.values():
            parameter.sum = self._new_sum(parameter.shard)

    def set_precision(self, model: nn.Module, policy: MixedPrecisionPolicy) -> None:
        dtype_of = gathered_types(model, policy)
        for block in self.by_module.values():
            block.gather_as(dtype_of)
            block.reduce_dtypes = {policy.param_dtype or torch.float32: policy.reduce_dtype}

    def on_gathered(self, shard: Tensor, copy: Tensor) -> None:
        if parameter := self._parameters.get(id(shard)):
            if parameter.copy is None or parameter.copy.tensor is not copy:
                parameter.copy = GatheredCopy(parameter, copy)
            parameter.copy.on_gathered()

    def on_hidden(self, shard: Tensor, freed: bool) -> None:
        if (parameter := self._parameters.get(id(shard))) and parameter.copy:
            parameter.copy.on_hidden(freed)

    def on_graph(self, shard: Tensor, gradient: Tensor) -> None:
        parameter = self._parameters[id(shard)]
        before = parameter.differentiable_gradient
        parameter.differentiable_gradient = gradient if before is None else before + gradient

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The step of another model's optimizer may come between the two backward passes of this one."""
        keeping = [block for block in self.by_module.values() if block.kept_for is not None]
        stepped = (id(each) for group in optimizer.param_groups for each in group["params"])
        trained = {key for key, each in self._parameters.items() if each.shard.requires_grad} if keeping else ()
        if not trained or any(key in trained for key in stepped):
            for block in keeping:
                block.stop_keeping()

    def begin_backward(self) -> None:
        self.order.begin_backward()
        note_change()
        for block in self.by_module.values():
            block.connect_hooks()
        if self.uploads:
            torch_internals.after_backward(self.uploads.after_backward)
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
        for scalar in trained:
            if scalar.grad is None:
                scalar.grad, FILLED_IN[scalar] = torch.zeros_like(scalar, dtype=training_dtype(scalar.dtype)), True
            elif scalar in FILLED_IN and scalar.grad.any():
                del FILLED_IN[scalar]
        own = [local(scalar.grad) for scalar in trained if scalar.grad is not None]
        means = self._replica.start_sum(torch.cat([each.flatten() for each in own])).wait() / self._replica.size
        for gradient, mean in zip(own, means.split([each.numel() for each in own]), strict=True):
            gradient.copy_(mean.view(gradient.shape))
