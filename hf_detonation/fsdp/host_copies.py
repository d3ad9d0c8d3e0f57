"""Copies of whole weights for `save_pretrained`, which wants all at once. The large ones wait on disk."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.tensor_file import host_parts

LEAST_BYTES = 1 << 20


@contextmanager
def host_copies(folder: Any, total_bytes: int) -> Iterator[Callable[[Tensor], Tensor]]:
    """Gives a function that copies a tensor. The copies outlive the context, and free their room when they go.

    They stay in memory if the disk of `folder` has no room for them beside the model that is to be written.
    """
    with ExitStack() as stack:
        scratch = None
        with suppress(OSError):
            if total_bytes >= LEAST_BYTES:
                os.makedirs(folder, exist_ok=True)
                if shutil.disk_usage(folder).free > 2.1 * total_bytes:
                    # An upload of the folder leaves out names that start so.
                    made = tempfile.TemporaryDirectory(prefix="_saving-", dir=folder, ignore_cleanup_errors=True)
                    scratch = Path(stack.enter_context(made))
        yield partial(_copy, scratch)


def _copy(scratch: Path | None, tensor: Tensor) -> Tensor:
    if scratch is not None and type(tensor) is Tensor and tensor.nbytes >= LEAST_BYTES:
        # The node's other processes are gathering the next tensor, so a disk that fails must not stop this one.
        with suppress(OSError, RuntimeError), tempfile.NamedTemporaryFile(dir=scratch) as file:
            file.writelines(host_parts(tensor))
            file.flush()
            return torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
    return tensor.to("cpu", copy=True)
