"""Checks that keep replicas identical, and stop a run that would go wrong in silence."""

import gc
import hashlib
import json
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .link import Channel
from .parameters import local

MAX_DROPPED_IN_A_ROW = 100
_HASHED_BYTES = 1 << 24


def agree(world: Channel, facts: Mapping[str, Any]) -> None:
    """Stop every process, naming the difference, unless all hold the same `facts`. Every process must call this."""
    digest = int(text_checksum(json.dumps(facts, sort_keys=True))[:15], 16)
    if len({own for (own,) in world.gather_numbers([digest])}) == 1:
        return
    everyone = world.gather_json(facts)
    first = everyone[0]
    for rank, other in enumerate(everyone):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"The processes differ in {name}: rank 0 has {first.get(name)}, rank {rank} has {other.get(name)}. "
                    "Start every node with the same packages, script, settings, model and data."
                )


def versions(*libraries: str) -> dict[str, str]:
    """Of this package, torch and those `libraries` that are in use. Builds of one version may mix."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in ("torch", *libraries)}
    with suppress(metadata.PackageNotFoundError):
        found["hf-detonation"] = metadata.version("hf-detonation")
    return {f"the version of {name}": str(version).partition("+")[0] for name, version in found.items() if version}


@contextmanager
def together(world: Channel) -> Iterator[None]:
    """If the body, which holds no collective, fails on any process, all raise. Every process must call this."""
    try:
        yield
    except Exception as error:
        world.gather_json([isinstance(error, OSError), str(error)])
        raise
    for rank, failure in enumerate(world.gather_json(None)):
        if failure:
            raise (OSError if failure[0] else ValueError)(f"On rank {rank}: {failure[1]}")


def checksum(tensor: Tensor) -> int:
    digest = hashlib.sha256()
    if tensor.numel():
        for part in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_HASHED_BYTES):
            digest.update(part.cpu().numpy().data)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def text_checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def equalise(channel: Channel, tensors: Sequence[Tensor], chain: Sequence[int] | None = None) -> None:
    """Give the members of `chain`, by default all, the first one's `tensors`, sending only those that differ."""
    source, *others = range(channel.size) if chain is None else chain
    if not others or not tensors:
        return
    sums = channel.gather_numbers([checksum(tensor) for tensor in tensors])
    for tensor, of_members in zip(tensors, zip(*sums, strict=True), strict=True):
        channel.relay(tensor, [source, *(other for other in others if of_members[other] != of_members[source])])


def check_gradients_differ(world: Channel, link: Channel, parameters: Sequence[Tensor]) -> None:
    """Equal gradients on all replicas mean that the run gains nothing from us, or nothing from its other nodes."""
    if link.size == 1:
        return
    sample = max((local(p.grad) for p in parameters if p.grad is not None), key=Tensor.numel, default=torch.zeros(0))
    sums = link.gather_numbers([checksum(sample)])
    equal = all(other == sums[0] for other in sums)
    way_out = "Use DetonationTrainer, or prepare model and data with Accelerator(fsdp_plugin=DetonationPlugin())."
    if world.anywhere(equal and _under_ddp(parameters)):
        raise ValueError(f"DistributedDataParallel sends the whole gradient between the replicas. {way_out}")
    if equal and sample.any() and sample.isfinite().all():
        warnings.warn(
            f"All replicas have the same gradient: they read the same data, or something has averaged it. {way_out}",
            stacklevel=2,
        )


def _under_ddp(parameters: Sequence[Tensor]) -> bool:
    """Nothing leads from a parameter to its wrapper, so this searches all objects."""
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    return not set(map(id, parameters)).isdisjoint(id(p) for wrapper in wrappers for p in wrapper.parameters())


@dataclass
class DroppedGradients:
    """Counts the gradients that replicas dropped as not finite. Every process sees the same numbers."""

    total: int = 0
    steps_in_a_row: int = 0

    def record(self, dropped: int, steps: int) -> None:
        """`dropped` gradients, over all replicas, in the last `steps` steps."""
        self.total += dropped
        if dropped and not self.steps_in_a_row:
            warnings.warn(
                f"{dropped} of the replicas' gradients were not finite, and were left out ({self.total} so far).",
                stacklevel=2,
            )
        self.steps_in_a_row = self.steps_in_a_row + steps if dropped >= steps else 0
        if self.steps_in_a_row >= MAX_DROPPED_IN_A_ROW:
            raise FloatingPointError(
                f"A replica's gradient has not been finite for {self.steps_in_a_row} steps in a row. "
                "Lower the learning rate, and check each node's data and hardware."
            )
