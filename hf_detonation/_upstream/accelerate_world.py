"""In an open run `torch.distributed` knows one node, but a script must see all processes, as under a launcher.

So Accelerate is told of the whole run, and its collectives go through the gateways. Objects travel as JSON and
safetensors, where Accelerate would pickle them.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import accelerate.state
import accelerate.utils.operations
import accelerate.utils.random
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from ..checkpoint import json_values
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
        world = self._world()
        world.relay(tensor, [src, *(rank for rank in range(world.size) if rank != src)])

    def all_gather_object(self, outputs: list[Any], own: Any) -> None:
        outputs[:] = map(_unpacked, self._world().gather_json(_packed(own)))

    def broadcast_object_list(self, objects: list[Any], src: int) -> None:
        world = self._world()
        chain = [src, *(rank for rank in range(world.size) if rank != src)]
        text = world.relay_bytes(json.dumps(_packed(objects if world.index == src else None)).encode(), chain)
        if world.index != src:
            objects[:] = _unpacked(json.loads(text))

    def _gather(self, tensor: Tensor) -> Tensor:
        world, own = self._world(), tensor.detach().contiguous()
        if not own.numel():
            return own.expand(world.size, *own.shape)
        return world.start_gather(as_bytes(own)).wait().view(own.dtype).view(world.size, *own.shape)


def _packed(value: Any) -> list[Any]:
    tensors: dict[str, Tensor] = {}
    try:
        return [json_values.pack(value, tensors), safetensors.torch.save(tensors).hex()]
    except ValueError as error:
        raise ValueError(
            "The nodes of an open run send each other no pickles, so Accelerate can gather and broadcast only numbers, "
            "strings, lists, dicts, arrays and tensors. Convert the object to those."
        ) from error


def _unpacked(packed: list[Any]) -> Any:
    return json_values.unpack(packed[0], safetensors.torch.load(bytes.fromhex(packed[1])))
