"""The fused steps on runs of a flattened shard."""

from typing import Any

import numpy as np

from ...wire import GROUP
from .. import positions
from .formats import in_fp32, keep_momentum
from .lanes import Pointer, floats, ints, jit, shifted
from .records import all_finite, read_values, write_values
from .rows import accumulate, clear
from .rules import clear_unmarked, update
from .tables import Array, scratch_row

_phase_of, _position = jit(positions.phase_of), jit(positions.position)
_ONE = np.float32(1)
_CACHED = 2048  # a gradient is widened in runs that stay in the first-level cache
SCRATCH_ROWS = 4


@jit
def _gradient_of(shard: Any, first: int, count: int, scratch: Array) -> Pointer:
    if not shard.gradient:
        return floats(scratch_row(scratch, 0))
    return in_fp32(shard.gradient, shard.gradient_size, first, count, floats(scratch_row(scratch, 2)))


def encode_spans(
    spans: Array,
    scratch: Array,
    shards: Array,
    payload: int,
    pattern: int,
    exchange_index: int,
    decay: float,
    subtract: float,
) -> int:
    values, widened = floats(scratch_row(scratch, 1)), floats(scratch_row(scratch, 3))
    codes, places = ints(scratch_row(scratch, 1) + 4 * GROUP), ints(scratch_row(scratch, 1) + 8 * GROUP)
    for span in spans:
        shard, entries, at = shards[span.shard], span.entries, payload + span.at
        if shard.momentum:
            source = in_fp32(shard.momentum, shard.momentum_size, span.first, entries, widened)
            for first in range(0, entries, _CACHED):
                count = min(_CACHED, entries - first)
                accumulate(
                    shifted(source, first), decay, _gradient_of(shard, span.first + first, count, scratch), count
                )
        else:
            source = _gradient_of(shard, span.first, entries, scratch)
        gap, offset, salt = _phase_of(pattern, entries, max(span.keep, 1), span.key, exchange_index)
        for first in range(0, span.keep, GROUP):
            count = min(GROUP, span.keep - first)
            if span.keep == entries:
                for i in range(count):
                    places[i], values[i] = first + i, source[first + i]
            else:
                for i in range(count):
                    places[i] = _position(pattern, first + i, entries, gap, offset, salt)
                    values[i] = source[places[i]]
            at = write_values(at, values, count, span.bits, codes)
            for i in range(count if shard.momentum else 0):
                source[places[i]] -= subtract * values[i]
        keep_momentum(shard, span.first, source, entries)
    return 0


def apply_spans(
    spans: Array,
    scratch: Array,
    shards: Array,
    payloads: int,
    rows: int,
    gap: int,
    pattern: int,
    exchange_index: int,
    divisor: int,
) -> int:
    """Payloads lie `gap` bytes apart. Returns 1, and stops, at a value that is not finite."""
    direction, values = floats(scratch_row(scratch, 0)), floats(scratch_row(scratch, 1))
    sums, replicas = shifted(values, GROUP), np.float32(divisor)
    for span in spans:
        shard, entries, at, whole = shards[span.shard], span.entries, payloads + span.at, span.keep == span.entries
        if not whole:
            clear(direction, entries)
        mean_gap, offset, salt = _phase_of(pattern, entries, max(span.keep, 1), span.key, exchange_index)
        for first in range(0, span.keep, GROUP):
            count = min(GROUP, span.keep - first)
            after = read_values(at, sums, count, span.bits)
            for row in range(1, rows):
                read_values(at + row * gap, values, count, span.bits)
                for i in range(count):
                    sums[i] += values[i]
            at = after
            if not all_finite(sums, count):
                return 1
            for i in range(count):
                sums[i] /= replicas
            if whole:
                clear_unmarked(shard, span.first + first, 0, sums, 0, 1, count)
                update(shard, span.first + first, 0, sums, 0, 1, count, _ONE, False)
            else:
                for i in range(count):
                    direction[_position(pattern, first + i, entries, mean_gap, offset, salt)] = sums[i]
        if not whole:
            clear_unmarked(shard, span.first, 0, direction, 0, 1, entries)
            update(shard, span.first, 0, direction, 0, 1, entries, _ONE, False)
    return 0


def descend(spans: Array, scratch: Array, shards: Array) -> int:
    for span in spans:
        shard = shards[span.shard]
        for first in range(span.first, span.first + span.entries, _CACHED):
            count = min(_CACHED, span.first + span.entries - first)
            update(shard, first, 0, _gradient_of(shard, first, count, scratch), 0, 1, count, _ONE, False)
    return 0
