"""What happens around a pass through a sharded model: a call of the model, of a model inside it, or of `generate`.

Between passes the modules hold their real parameters, and never FSDP's gathered copies. So whatever a script freezes,
reads or changes there is what gets trained.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._upstream import torch_internals
from ..optimizer.model.uncopied import Uncopied, wrap_uncopied
from .pass_writes import PassWrites
from .sharded_blocks import ShardedBlocks
from .uploads import give_up_all


class Passes:
    def __init__(self, blocks: ShardedBlocks, writes: PassWrites, before: Callable[[nn.Module], None]) -> None:
        """`before` is called ahead of each pass, with the module that starts it."""
        self._blocks, self._writes, self._before = blocks, writes, before
        self._depths: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._open = 0

    def allow_from(self, module: nn.Module, depth: int) -> None:
        """Let a pass start at `module`, which lies `depth` levels inside the whole model."""
        if module not in self._depths:
            module.register_forward_pre_hook(Uncopied(self._enter), prepend=True, with_kwargs=True)
            module.register_forward_hook(Uncopied(self._leave), always_call=True)
            if hasattr(type(module), "generate"):
                wrap_uncopied(module, "generate", partial(self._generate, module))
        self._depths[module] = depth

    def _generate(self, module: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A process that has finished lends its shards to the others, so they need not stop together."""
        output = None
        give_up_all()  # its cache grows with what it writes
        try:
            args, kwargs = self._enter(module, args, kwargs) or (args, kwargs)
            output = generate(*args, **kwargs)
        finally:
            ended = self._leave(module, args, output, generating=True)
        return output if ended is None else ended

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        blocks = self._blocks
        self._open += 1
        if self._open > 1:
            return None
        if not torch_internals.in_backward():
            blocks.order.begin_forward()
            blocks.free()  # the shards may have changed since they were gathered
            self._before(module)
            if blocks.uploads:
                blocks.uploads.before_pass(module, args, kwargs)
            self._writes.begin()
        elif module is not blocks.root_module:  # activation checkpointing, within the root's backward pass
            return None
        return blocks.root.begin(module, args, kwargs)

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: Any, output: Any, generating: bool = False) -> Any:
        """`output` is `None` after an exception."""
        blocks, was_outermost = self._blocks, self._open == 1
        self._open = max(self._open - 1, 0)
        if not was_outermost:
            return None
        if torch_internals.in_backward():
            return self._end(module, output) if module is blocks.root_module else None
        blocks.finish_reading()
        self._writes.end()
        if output is None:
            blocks.root.abandon()
            return None
        blocks.write_back()
        own = bool(_differentiable(output))
        if blocks.order.end_forward(self._depths[module], own) and not own and torch.is_grad_enabled():
            # The data of this process has met no trained weight, and yet it must take part in the backward pass.
            output = torch_internals.map_tensors(_with_gradient, output)
        output = self._end(module, output)
        if torch.is_grad_enabled() and (own or not generating):
            blocks.show_shards()
        else:
            blocks.free()
        return output

    def _end(self, module: nn.Module, output: Any) -> Any:
        output = self._blocks.root.end(module, output)
        if tensors := _differentiable(output):
            torch.autograd.graph.register_multi_grad_hook(tensors, lambda _: self._blocks.begin_backward(), mode="any")
        return output


def _differentiable(output: Any) -> list[Tensor]:
    return [each for each in torch_internals.tensors_in(output) if each.requires_grad and torch.is_grad_enabled()]


def _with_gradient(tensor: Tensor) -> Tensor:
    return tensor + tensor.new_zeros((), requires_grad=True) if tensor.is_floating_point() else tensor
