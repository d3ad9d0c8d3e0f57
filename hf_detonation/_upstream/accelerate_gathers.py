"""Keeps the gathers that one library asks of Accelerate inside the replica."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import operations, recursively_apply
from torch import Tensor

from ..distributed.channel import as_bytes
from ..distributed.topology import Topology
from .patching import changed
from .trl_internals import STABLE_MODULES

_GO_BETWEENS = ("accelerate.", "hf_detonation.plugin.prepare", __name__)


@contextmanager
def gathering_in_replica(accelerator: Any, topology: Topology, callers: str | None) -> Iterator[None]:
    """Modules whose names start with `callers` get what a gather would give if every replica had this one's values.

    So the result keeps its shape, a process finds its own rows at its own place, and means stay means. With no
    `callers` that goes for every module, and the node's processes may hand in unequal numbers of rows.
    """
    replica, ranks = topology.replica, topology.replica_ranks[topology.link.index]
    everywhere = [(rank - ranks[0]) % replica.size for rank in range(topology.world.size)]
    # Where nodes split the rows, a node's values stand for a node, however many processes it has.
    places = everywhere if callers else [*range(replica.size)] * topology.link.size

    def gather_one(tensor: Tensor) -> Tensor:
        own = torch.atleast_1d(tensor.detach()).contiguous()
        lengths = [len(own)] * replica.size if callers else [each for (each,) in replica.gather_numbers([len(own)])]
        own = torch.cat([own, own.new_zeros(max(lengths) - len(own), *own.shape[1:])])
        everyone = replica.start_gather(as_bytes(own)).wait() if own.numel() else own
        rows = everyone.view(own.dtype).view(replica.size, *own.shape)
        return torch.cat([rows[place, : lengths[place]] for place in places])

    def gather_objects(objects: list[Any]) -> list[Any]:
        everyone = [objects] * topology.replica.size
        if topology.replica.group is not None:  # pickles, as Accelerate sends them, but they stay on this machine
            dist.all_gather_object(everyone, objects, group=topology.replica.group)
        return [each for place in places for each in everyone[place]]

    def reduce(tensors: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduce_one(tensor: Tensor) -> Tensor:
            everyone = gather_one(tensor[None])
            total = everyone.amax(0) if reduction == "max" else everyone.sum(0, dtype=tensor.dtype)
            return total / len(everyone) if reduction == "mean" else total

        return recursively_apply(reduce_one, tensors, error_on_other_type=True)

    def choose(ours: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = _caller()
        if not callers and topology.link.size > 1 and not caller.startswith((STABLE_MODULES, "transformers.")):
            warnings.warn(
                "The nodes split each step's rows, so a gather amid a step reaches this node's processes alone. If the "
                "loss needs the rows of all, set dataloader_drop_last=True, which turns the split off.",
                stacklevel=2,
            )
        return (ours if caller.startswith(callers or "") else original)(*args, **kwargs)

    gather = partial(recursively_apply, gather_one, error_on_other_type=True)
    with (
        changed(operations, "_gpu_gather", partial(choose, gather, operations._gpu_gather)),
        changed(operations, "_gpu_gather_object", partial(choose, gather_objects, operations._gpu_gather_object)),
        changed(accelerator, "reduce", partial(choose, reduce, accelerator.reduce)),
    ):
        yield


def _caller() -> str:
    """The module that has called Accelerate. A user's own gather may be part of the loss, and must reach everyone."""
    frame = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS) and frame.f_back:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")
