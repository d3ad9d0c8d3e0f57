"""The tensors in a parameter's state: the shape of each kind, and whether replicas share it."""

import math
from collections.abc import Mapping
from typing import Any

from ..compression.tiling import Shape, count_blocks, fold, is_stack, marked_rows
from ..config.settings import takes_local_steps
from ..replicators import BucketReplicator

SCALING_CHUNK = 64


def chunk_of(settings: Mapping[str, Any]) -> int:
    """A replicator without blocks has its gradient scaled in blocks of its shard."""
    return settings.get("chunk", SCALING_CHUNK)


def needs_marks(replicator: BucketReplicator, settings: Mapping[str, Any]) -> bool:
    """Exact values keep zeros as they are. But an outer step would also act on a row's weight decay."""
    return not replicator.summed or (takes_local_steps(settings) and not replicator.silent)


def is_owned(kind: str) -> bool:
    """Whether it covers the rows that a process owns, and not those of its shard."""
    return kind in ("momentum", "scales") or kind.startswith(("pending_", "own_pending_"))


def is_amid(state: Mapping[str, Any]) -> bool:
    """Whether a parameter has a round or an exchange still to finish."""
    return any(kind == "anchor" or kind.startswith("pending_") for kind in state)


def is_private(kind: str, settings: Mapping[str, Any]) -> bool:
    """Whether its values differ between replicas."""
    inner = ("step", "exp_avg", "exp_avg_sq", "velocity") if takes_local_steps(settings) else ()
    return kind in ("momentum", "scales", *inner) or kind.startswith("own_")


def state_shape(kind: str, whole: Shape, held: Shape, owned: Shape, chunk: int) -> tuple[int, ...]:
    """From the shapes of the whole parameter, of the process's shard and of the rows that it owns."""
    if kind == "momentum":
        return (math.prod(owned),)
    if kind == "scales":
        sides = whole[1:] if is_stack(whole) else fold(whole)
        return count_blocks(owned, chunk), 1 + sum(min(chunk, side) for side in sides)
    if "marks" in kind:
        return marked_rows(held)[:1]
    return tuple(owned if is_owned(kind) else held)
