"""Hands a few numbers to the device without waiting for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(device: torch.device, rows: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """From pinned memory, a copy does not wait for the device; torch keeps that memory until the copy is done."""
    return torch.tensor(rows, dtype=dtype, device="cpu", pin_memory=device.type == "cuda").to(device, non_blocking=True)
