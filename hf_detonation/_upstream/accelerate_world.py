"""In an open run `torch.distributed` knows one node, but a script must see all processes, as under a launcher.

So Accelerate is told of the whole run, and its collectives go through the gateways. Objects travel as JSON and
safetensors, where Accelerate would pickle them.
"""

import sys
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


def route_collectives(world: Callable[[], Channel], on_gather: Callable[[list[int]], None]) -> None:
    """These modules reach `torch.distributed` through their name `torch`, and others import their functions.

    A gather gives the values of the processes that are there, and tells `on_gather` their ranks.
    """
    distributed = _Distributed(world, on_gather)
    vars(accelerate.utils.operations)["PartialState"] = lambda: _State(distributed)
    for module in (accelerate.state, accelerate.utils.operations, accelerate.utils.random):
        vars(module)["torch"] = _Torch(distributed)
    if arguments := sys.modules.get("transformers.training_args"):  # for `main_process_first`
        vars(arguments)["dist"] = distributed


class _Torch:
    def __init__(self, distributed: "_Distributed") -> None:
        self.distributed = distributed

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class _State:
    """Accelerate divides a sum by its number of processes, which must be of those that took part."""

    def __init__(self, distributed: "_Distributed") -> None:
        self.distributed, self.state = distributed, accelerate.PartialState()

    def __getattr__(self, name: str) -> Any:
        is_divisor = name == "num_processes" and self.distributed.addends
        return self.distributed.addends if is_divisor else getattr(self.state, name)


class _Distributed:
    def __init__(self, world: Callable[[], Channel], on_gather: Callable[[list[int]], None]) -> None:
        self._world, self.on_gather = world, on_gather
        self.addends = 0
        """Of the latest sum."""

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    def barrier(self, **unused: Any) -> None:
        self._world().barrier()

    def all_gather(self, outputs: list[Tensor], tensor: Tensor) -> None:
        outputs[:] = self._gather(tensor).unbind()

    def all_gather_into_tensor(self, output: Tensor, tensor: Tensor) -> None:
        rows = self._gather(tensor)
        output.resize_(rows.numel()).copy_(rows.flatten())

    all_gather_single = all_gather_into_tensor

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        everyone = self._gather(tensor)
        self.addends = len(everyone)
        tensor.detach().copy_(everyone.amax(0) if op == dist.ReduceOp.MAX else everyone.sum(0))

    def broadcast(self, tensor: Tensor, src: int) -> None:
        self.pass_from(src, lambda world, chain: world.relay(tensor, chain))

    def all_gather_object(self, outputs: list[Any], own: Any) -> None:
        world = self._world()
        texts = dict(world.gather_json([world.index, _packed(own)]))  # a node that has gone has a copy of another's
        self.on_gather(sorted(texts))
        outputs[:] = (json_values.unpack_text(texts[rank]) for rank in sorted(texts))

    def broadcast_object_list(self, objects: list[Any], src: int) -> None:
        def pass_on(world: Channel, chain: list[int]) -> None:
            text = world.relay_bytes(_packed(objects if world.index == chain[0] else None).encode(), chain)
            if world.index != chain[0]:
                objects[:] = json_values.unpack_text(text.decode())

        self.pass_from(src, pass_on)

    def pass_from(self, source: int, pass_on: Callable[[Channel, list[int]], None]) -> None:
        """If its node goes meanwhile, the process that then has its rank takes its place."""
        world = self._world()
        world.retry_on_departure(lambda: pass_on(world, sorted(range(world.size), key=lambda rank: rank != source)))

    def _gather(self, tensor: Tensor) -> Tensor:
        world, own = self._world(), tensor.detach().contiguous()
        if not own.numel():
            return own.expand(world.size, *own.shape)
        rank = torch.tensor([world.index], dtype=torch.int64, device=own.device)
        rows = world.start_gather(torch.cat([as_bytes(rank), as_bytes(own)])).real_rows()
        self.on_gather(rows[:, :8].contiguous().view(torch.int64).flatten().tolist())
        return rows[:, 8:].flatten().clone().view(own.dtype).view(-1, *own.shape)


def _packed(value: Any) -> str:
    try:
        return json_values.pack_text(value)
    except ValueError as error:
        raise ValueError(
            "The nodes of an open run send each other no pickles, so Accelerate can gather and broadcast only numbers, "
            "strings, lists, dicts, arrays and tensors. Convert the object to those."
        ) from error
