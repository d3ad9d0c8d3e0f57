"""The file that holds a snapshot's tensors. It is the same however a node is sharded."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ...distributed.channel import Channel, as_bytes
from ...optimizer.state.shared_state import SharedPart

_POLL_SECONDS = 0.01


def nbytes(parts: Sequence[SharedPart]) -> int:
    return sum(part.whole_entries * _dtype_in_file(part.tensor).itemsize for part in parts)


def start_writing(path: Path, parts: Sequence[SharedPart], replica: Channel) -> Callable[[], str]:
    """Copy the parts to host memory, and start a thread that moves them to the file. A collective of the node.

    One process must call the result, which waits for the threads of all, and gives an error's text if there was one.
    """
    copies = deque(
        (tensor.to("cpu", _dtype_in_file(tensor), copy=True), offset)
        for tensor, offset, own in _placed(parts, replica)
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


def read(path: Path, parts: Sequence[SharedPart], replica: Channel) -> None:
    """Fill the parts from the file. A collective of the node."""
    with path.open("rb") as file:
        for tensor, offset, _ in _placed(parts, replica):
            host = torch.empty(tensor.shape, dtype=_dtype_in_file(tensor), device="cpu")
            file.seek(offset)
            file.readinto(as_bytes(host).numpy().data)
            tensor.copy_(host)


def _dtype_in_file(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _placed(parts: Sequence[SharedPart], replica: Channel) -> Iterator[tuple[Tensor, int, bool]]:
    """Give each tensor with its offset in the file, and whether this process is the one to write it."""
    earlier, start = replica.gather_numbers([tensor.numel() for tensor, _, _ in parts])[: replica.index], 0
    for number, (tensor, whole, sharded) in enumerate(parts):
        size = _dtype_in_file(tensor).itemsize
        if tensor.numel():
            before = sharded * sum(own[number] for own in earlier)
            yield tensor, start + before * size, sharded or not replica.index
        start += whole * size
