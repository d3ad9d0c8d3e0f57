"""Notices when a node's processes run different blocks. FSDP would mix their weights in silence, or wait."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..distributed.channel import Channel, Transfer

_END = -1


def check_order(model: nn.Module, layers: Sequence[nn.Module], replica: Channel) -> None:
    """Each process announces a block before it gathers it, and reads the others' words when its pass ends."""
    names = {module: name for name, module in model.named_modules()}
    announced: list[Transfer] = []
    running = False

    @torch.compiler.disable
    def begin(*unused: Any) -> None:
        nonlocal running
        running = torch.is_grad_enabled()  # nor does a backward pass announce the blocks that it computes again

    @torch.compiler.disable
    def announce(number: int, *unused: Any) -> None:
        if running:
            announced.append(replica.start_gather(torch.tensor([number], device="cpu")))

    @torch.compiler.disable
    def end(*unused: Any) -> None:
        nonlocal running
        announce(_END)
        running = False
        while announced:
            if len(numbers := set(announced.pop(0).wait().flatten().tolist())) > 1:
                ran = " and ".join("nothing more" if n == _END else names[layers[n]] for n in sorted(numbers))
                raise RuntimeError(
                    f"The processes of this node run different blocks: {ran}. Each holds only a shard of a block, so "
                    "all must run it. Name only blocks that always run in transformer_cls_names_to_wrap, or "
                    "choose shard_size=1."
                )

    model.register_forward_pre_hook(begin)
    model.register_forward_hook(end)
    for number, layer in enumerate(layers):
        layer.register_forward_pre_hook(partial(announce, number), prepend=True)
