"""What the fused steps are told: a row per part, a row per shard, and zeroed scratch memory."""

from typing import Any

import numpy as np

from .. import contract
from .lanes import jit

Array = Any
FADED = np.float32(contract.FADED)


def _table(integers: str, numbers: str = "") -> np.dtype:
    columns = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in numbers.split()]
    return np.dtype(columns, align=True)


# `first` counts entries of the shard, and `at` bytes of the payload.
PIECE = _table(
    "shard at first stride down across height width keep bits momentum basis_down basis_along "
    "record_bytes low_bits spread mark_bytes first_block blocks_per_band"
)
SPAN = _table("shard at first entries keep bits key")
# Tensors are addresses, and 0 if absent.
SHARD = _table(
    "weight gradient momentum scales marks mean square scales_length row_entries signed nesterov adam",
    "lr shrink beta1 beta2 rest1 rest2 eps corrected_lr root_correction damping",
)


@jit
def scratch_row(scratch: Array, row: int) -> int:
    return scratch.ctypes.data + row * scratch.strides[0]
