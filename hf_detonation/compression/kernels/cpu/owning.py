"""The fused step of an owner, who merges records into its error memory and compresses that again."""

import numpy as np

from .formats import FP32
from .lanes import MASK_BITS, floats, round_up
from .merging import add_up
from .rows import clear
from .selection import NO_FLOOR, UNLISTED
from .sending import send_largest
from .tables import Array, scratch_row

_ZERO = np.float32(0)


def merge_blocks(
    pieces: Array,
    scratch: Array,
    shards: Array,
    payloads: int,
    replicas: int,
    gap: int,
    merge: int,
    result: int,
    decay: float,
    subtract: float,
) -> int:
    """Has the bits of `apply_blocks` and then `encode_blocks`, and brings each block from memory once.

    A row of `pieces` holds a piece as it was sent, and as it is in the result.
    """
    sums, floor = floats(scratch_row(scratch, 0)), NO_FLOOR
    for row in range(len(pieces)):
        sent, merged = pieces[row, 0], pieces[row, 1]
        memory, lr, entries = shards[sent.shard].momentum, shards[sent.shard].lr, sent.height * sent.width
        for block in range(sent.down):
            records = payloads + sent.at + block * sent.record_bytes, replicas, gap
            clear(sums, round_up(entries, MASK_BITS))
            well_formed, factor = add_up(sums, records, sent, merge, False, scratch)
            if not well_formed:
                return 1
            address = memory + FP32 * (sent.momentum + block * entries)
            errors = floats(address)
            for i in range(entries):
                errors[i] = decay * (errors[i] - lr * (sums[i] * factor + _ZERO))
            at = result + merged.at + block * merged.record_bytes
            following = address + FP32 * entries
            floor = send_largest(errors, merged, at, decay, subtract, scratch, (floor, UNLISTED), following)
    return 0
