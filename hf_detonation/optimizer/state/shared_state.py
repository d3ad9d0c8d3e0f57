"""A snapshot of what all replicas hold alike: one file of tensors, the same however a node is sharded.

It has no private state and no frozen weights. The exchanges that are still to be applied are in the run's history.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...compression.tiling import rows_of
from ...distributed.channel import Channel, as_bytes
from ...distributed.parameters import local
from ..exchange.weighted_sums import MODULUS, gather_sums, weighted_sums
from ..trained_params import TrainedParam
from .state_kinds import PROPOSAL, is_of_columns, is_on_host, is_table, state_shape

_POLL_SECONDS = 0.01


def nbytes(params: Sequence[TrainedParam]) -> int:
    return sum(
        entries * _dtype_in_file(tensor).itemsize for param in params for tensor, entries, _ in _tensors_of(param)
    )


def marking_kinds(param: TrainedParam) -> list[str]:
    """Which kinds of marks and masks a snapshot holds of this parameter. Most of them come and go."""
    kinds = sorted(kind for kind in param.state if is_on_host(kind) or is_table(kind))
    return [kind for kind in kinds if kind.startswith(PROPOSAL) or not kind.startswith("own_")]


def start_writing(path: Path, params: Sequence[TrainedParam], replica: Channel) -> Callable[[], str]:
    """A collective of the node. It copies to host memory, and a thread moves that to the file.

    One process must call the result, which waits for the threads of all, and gives an error's text if there was one.
    """
    copies = deque(
        (tensor.to("cpu", _dtype_in_file(tensor), copy=True), offset)
        for tensor, offset, own in _placed(params, replica)
        if own
    )
    outcomes = [path.with_suffix(f".{process}") for process in range(replica.size)]

    def write() -> None:
        error = ""
        try:
            with path.open("r+b") as file:
                while copies:
                    tensor, offset = copies.popleft()
                    file.seek(offset)
                    file.write(as_bytes(tensor.contiguous()).numpy().data)
        except OSError as failure:
            error = str(failure)
            path.unlink(missing_ok=True)
        with suppress(OSError):
            outcomes[replica.index].symlink_to(f"error: {error}")  # which appears whole, and takes no room

    def wait() -> str:
        while not all(map(Path.is_symlink, outcomes)) and path.parent.exists():
            time.sleep(_POLL_SECONDS)
        errors = [os.readlink(each).removeprefix("error: ") for each in outcomes]
        for each in outcomes:
            each.unlink()
        return max(errors)

    threading.Thread(target=write, name="hf_detonation snapshot", daemon=True).start()
    return wait


def read(path: Path, params: Sequence[TrainedParam], replica: Channel) -> None:
    """A collective of the node."""
    with path.open("rb") as file:
        for tensor, offset, _ in _placed(params, replica):
            host = torch.empty(tensor.shape, dtype=_dtype_in_file(tensor), device="cpu")
            file.seek(offset)
            file.readinto(as_bytes(host).numpy().data)
            tensor.copy_(host)


def fingerprint_frozen(tensors: Sequence[Tensor], replica: Channel) -> list[int]:
    """Gives numbers that are the same for any layout, and for a base that is loaded in bf16 in place of fp32.

    The low 64 bits hold the plain sum of the entries, and the high ones the weighted sum. A collective of the node.
    """
    if not tensors:
        return []
    nothing = torch.empty(0, device="cpu")
    held = [local(each) if isinstance(each, DTensor) or not replica.index else nothing for each in tensors]
    plain = weighted_sums(held, None, _bf16_words, base=1)
    weighted = weighted_sums(held, [_first_place(each, replica) for each in tensors], _bf16_words)
    totals = [sum(own) % MODULUS for own in zip(*gather_sums([*plain, *weighted], replica), strict=True)]
    return [low + MODULUS * high for low, high in zip(totals, totals[len(tensors) :], strict=False)]


def frozen_matches(saved: int, found: int) -> bool:
    """Compares two results of `fingerprint_frozen`. A checkpoint may hold the plain sum alone, with a sign."""
    return saved == found or (saved < MODULUS and (found - saved) % MODULUS == 0)


def frozen_in(model: nn.Module | None, groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    held = [*(() if model is None else model.parameters()), *(each for group in groups for each in group["params"])]
    return [each for each in dict.fromkeys(held) if not each.requires_grad]


def _bf16_words(part: Tensor) -> Tensor:
    return part.bfloat16().view(torch.int16)


def _first_place(tensor: Tensor, replica: Channel) -> int:
    """Gives the place of this process's first entry in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return 0
    return rows_of(len(tensor), replica.index, replica.size).start * tensor.shape[1:].numel()


def _dtype_in_file(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _tensors_of(param: TrainedParam) -> Iterator[tuple[Tensor, int, bool]]:
    """This process's part of each, the entries of the whole, and whether it is sharded."""
    for tensor in param.shared_tensors():
        yield tensor, param.shape.numel(), param.is_sharded
    for kind in marking_kinds(param):
        whole = state_shape(kind, param.shape, param.shape, param.shape, param.chunk)
        yield param.state[kind], math.prod(whole), param.is_sharded and not is_of_columns(kind)


def _placed(params: Sequence[TrainedParam], replica: Channel) -> Iterator[tuple[Tensor, int, bool]]:
    """Each with its offset, and whether this process is the one to write it."""
    parts = [part for param in params for part in _tensors_of(param)]
    earlier, start = replica.gather_numbers([tensor.numel() for tensor, _, _ in parts])[: replica.index], 0
    for number, (tensor, whole, sharded) in enumerate(parts):
        size = _dtype_in_file(tensor).itemsize
        if tensor.numel():
            before = sharded * sum(own[number] for own in earlier)
            yield tensor, start + before * size, sharded or not replica.index
        start += whole * size
