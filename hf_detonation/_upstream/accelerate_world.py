"""In an open run `torch.distributed` knows one node, but a script must see all processes, as under a launcher.

So Accelerate is told of the whole run, and its collectives go through the gateways. Objects travel as JSON and
safetensors, where Accelerate would pickle them.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import accelerate.state
import accelerate.utils.operations
import accelerate.utils.random
import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed import json_values
from ..distributed.channel import Channel, as_bytes


def route_collectives(world: Callable[[], Channel]) -> None:
    """These modules reach `torch.distributed` through their name `torch`, and others import their functions."""
    for module in (accelerate.state, accelerate.utils.operations, accelerate.utils.random):
        vars(module)["torch"] = _Torch(_Distributed(world))
    if arguments := sys.modules.get("transformers.training_args"):  # for `main_process_first`
        vars(arguments)["dist"] = _Distributed(world)


class _Torch:
    def __init__(self, distributed: "_Distributed") -> None:
        self.distributed = distributed

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class _Distributed:
    def __init__(self, world: Callable[[], Channel]) -> None:
        self._world = world

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    def barrier(self, **unused: Any) -> None:
        self._world().total(0)

    def all_gather(self, outputs: list[Tensor], tensor: Tensor) -> None:
        for output, row in zip(outputs, self._gather(tensor), strict=True):
            output.copy_(row)

    def all_gather_into_tensor(self, output: Tensor, tensor: Tensor) -> None:
        output.copy_(self._gather(tensor).view_as(output))

    all_gather_single = all_gather_into_tensor

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        everyone = self._gather(tensor)
        tensor.detach().copy_(everyone.amax(0) if op == dist.ReduceOp.MAX else everyone.sum(0))

    def broadcast(self, tensor: Tensor, src: int) -> None:
        self.pass_from(src, lambda world, chain: world.relay(tensor, chain))

    def all_gather_object(self, outputs: list[Any], own: Any) -> None:
        outputs[:] = map(json_values.unpack_text, self._world().gather_json(_packed(own)))

    def broadcast_object_list(self, objects: list[Any], src: int) -> None:
        def pass_on(world: Channel, chain: list[int]) -> None:
            text = world.relay_bytes(_packed(objects if world.index == chain[0] else None).encode(), chain)
            if world.index != chain[0]:
                objects[:] = json_values.unpack_text(text.decode())

        self.pass_from(src, pass_on)

    def pass_from(self, source: int, pass_on: Callable[[Channel, list[int]], None]) -> None:
        """If its node goes meanwhile, the process that then has its rank takes its place."""
        world = self._world()
        world.surviving(lambda: pass_on(world, sorted(range(world.size), key=lambda rank: rank != source)))

    def _gather(self, tensor: Tensor) -> Tensor:
        world, own, shown = self._world(), tensor.detach().contiguous(), accelerate.PartialState().num_processes
        if not own.numel():
            return own.expand(shown, *own.shape)
        gathering = world.start_gather(as_bytes(own))
        rows = gathering.wait().view(own.dtype).view(-1, *own.shape)
        if len(gathering.real_rows()) < len(rows):
            warnings.warn(
                "A node has gone, so in this gather another node's values stand in for its own. A metric that is "
                "computed from them is off.",
                stacklevel=1,
            )
        # A late node is shown the founders' number of processes before it can reach any.
        return rows if len(rows) == shown else rows[torch.arange(shown) % len(rows)]


def _packed(value: Any) -> str:
    try:
        return json_values.pack_text(value)
    except ValueError as error:
        raise ValueError(
            "The nodes of an open run send each other no pickles, so Accelerate can gather and broadcast only numbers, "
            "strings, lists, dicts, arrays and tensors. Convert the object to those."
        ) from error
