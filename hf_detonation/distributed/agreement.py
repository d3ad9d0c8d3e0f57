"""Makes the processes agree: on facts, on whether something has failed, and on the values of tensors."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from .channel import Channel

_HASHED_BYTES = 1 << 24
_EQUALISED_ENTRIES = 1 << 28


def agree(world: Channel, facts: Mapping[str, Any], lasting: bool = True) -> None:
    """Stop every process, naming the difference, unless all hold the same `facts`. Every process must call this.

    `lasting` facts depend neither on the layout nor on how far the run has come.
    """
    digest = int(text_checksum(json.dumps(facts, sort_keys=True))[:15], 16)
    if len({own for (own,) in world.gather_numbers([digest])}) == 1:
        world.on_agreement(facts if lasting else {})
        return
    everyone = world.gather_json(facts)
    world.on_dispute(everyone)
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
        world.anywhere(True)
        world.gather_json([isinstance(error, OSError), str(error)])
        raise
    if not world.anywhere(False):
        return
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


def equalise(
    channel: Channel, tensors: Sequence[Tensor], sharded: Sequence[bool], chain: Sequence[int] | None = None
) -> None:
    """Give the members of `chain`, by default all, the first one's `tensors`, sending only those that differ.

    `sharded` says which of them are this process's part of a tensor that the node's processes divide.
    """
    source, *others = range(channel.size) if chain is None else chain
    if not others or not tensors:
        return
    parts = channel.common_parts(tensors, sharded, _EQUALISED_ENTRIES)
    sums = channel.gather_of_parts(parts, checksum) if parts else []
    for part, of_members in zip(parts, zip(*sums, strict=True), strict=True):
        channel.relay(part, [source, *(other for other in others if of_members[other] != of_members[source])])
