"""Writes one record of `wire.py`, byte by byte: it may start anywhere, and its neighbours belong to other programs."""

import triton
import triton.language as tl

from .bits import LANES, write_fields
from .tables import Record

_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with it has no fraction bits, so it rounds to the nearest, and to even


@triton.jit
def multiples_of(codes: tl.tensor, bits: tl.tensor) -> tl.tensor:
    narrow = (1 - 2 * (codes & 1)) * (1 + (codes >> 1))
    return tl.where(bits >= 4, codes + 1 - (1 << (bits - 1)), narrow).to(tl.float32)


@triton.jit
def _to_bf16(value: tl.tensor) -> tl.tensor:
    """The nearest bf16, as the bits of an fp32. A NaN must not carry into the sign, and so become a zero."""
    word = value.to(tl.int32, bitcast=True)
    return tl.where(value == value, (word + 0x7FFF + ((word >> 16) & 1)) & -0x10000, 0x7FC00000)


@triton.jit
def _scale_of(momentum: tl.tensor, positions: tl.tensor, record: Record) -> tuple[tl.tensor, tl.tensor]:
    """The scale before rounding, and at 2 bits the magnitude above which it is doubled."""
    lane = tl.arange(0, LANES)
    scale, doubling = tl.full((), 0.0, tl.float32), tl.full((), float("inf"), tl.float32)
    # At 2 bits, a second fit: the nearer of once and twice the mean, and then the scale that suits those best.
    for fit in range(1 + (record.bits == 2).to(tl.int32)):
        doubling = tl.where(fit > 0, 1.5 * scale, doubling)
        totals, largest = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32)
        doubled = tl.zeros((LANES,), tl.int32)
        for first in range(0, record.keep, LANES):
            live = first + lane < record.keep
            sizes = tl.abs(tl.load(momentum + tl.load(positions + first + lane, live, 0), live, 0.0))
            totals += tl.where(sizes > doubling, 2 * sizes, sizes)
            doubled += (sizes > doubling).to(tl.int32)
            largest = tl.maximum(largest, sizes.to(tl.int32, bitcast=True))  # as bits, so that a NaN wins
        if record.bits >= 4:
            top, bottom = tl.max(largest).to(tl.float32, bitcast=True), (1 << (record.bits - 1)) - 1
        else:
            top, bottom = tl.sum(totals), record.keep
            if fit > 0:
                bottom += 3 * tl.sum(doubled)
        scale = tl.div_rn(top, bottom.to(tl.float32))
    return scale, doubling


@triton.jit
def clear_marks(payload: tl.tensor, record: Record) -> None:
    for first in range(0, record.mark_bytes, LANES):
        byte = first + tl.arange(0, LANES)
        tl.store(payload + record.marks_at + byte, 0, byte < record.mark_bytes)


@triton.jit
def _write_marks(marks: tl.tensor, positions: tl.tensor, index: tl.tensor, own: tl.tensor, record: Record) -> None:
    """Marks ascend, so the last one in a byte finds the others among the seven before it, and stores them all."""
    mark = (own >> record.low_bits) + record.spread * index
    live, byte = index < record.keep, 1 << (mark & 7)
    for back in range(1, 8):
        earlier = tl.load(positions + index - back, live & (index >= back), 0)
        earlier = (earlier >> record.low_bits) + record.spread * (index - back)
        byte |= tl.where((index >= back) & (earlier >> 3 == mark >> 3), 1 << (earlier & 7), 0)
    later = tl.load(positions + index + 1, index + 1 < record.keep, 0)
    later = (later >> record.low_bits) + record.spread * (index + 1)
    tl.store(marks + (mark >> 3), byte.to(tl.uint8), live & ((index + 1 == record.keep) | (later >> 3 != mark >> 3)))


@triton.jit
def write_scale(values_at: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Gives it as it will be read."""
    rounded = _to_bf16(scale)
    tl.store(values_at, (rounded >> 16).to(tl.uint8))
    tl.store(values_at + 1, (rounded >> 24).to(tl.uint8))
    return rounded.to(tl.float32, bitcast=True)


@triton.jit
def write_values(
    values_at: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    bits: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    doubling: tl.tensor,
) -> tl.tensor:
    """`LANES` of a record's `count` values, from the `first` on. Gives them as they will be read."""
    index = first + tl.arange(0, LANES)
    if bits >= 16:
        words = tl.where(bits == 32, values.to(tl.int32, bitcast=True), _to_bf16(values))
        for byte in range(bits // 8):
            octets = (words >> (32 - bits + 8 * byte)).to(tl.uint8)
            tl.store(values_at + index * (bits // 8) + byte, octets, index < count)
        sent = words.to(tl.float32, bitcast=True)
    else:
        if bits >= 4:
            most = ((1 << (bits - 1)) - 1).to(tl.float32)
            ratios = tl.div_rn(tl.where(scale > 0, values, 0.0), tl.where(scale > 0, scale, 1.0))
            codes = (tl.minimum(tl.maximum(ratios, -most), most) + _ROUNDER - _ROUNDER + most).to(tl.int32)
        else:
            codes = (values < 0).to(tl.int32) + 2 * (tl.abs(values) > doubling).to(tl.int32)
        write_fields(values_at + 2 + first // 8 * bits, codes, count - first, bits)
        sent = multiples_of(codes, bits) * scale
    return sent


@triton.jit
def write_record(
    payload: tl.tensor, record: Record, momentum: tl.tensor, positions: tl.tensor, subtract: tl.tensor
) -> None:
    """Also takes what is sent out of `momentum`. Needs a barrier after `clear_marks`."""
    bits, values_at = record.bits, payload + record.values_at
    scale, doubling = tl.full((), 0.0, tl.float32), tl.full((), 0.0, tl.float32)
    if bits < 16:
        scale, doubling = _scale_of(momentum, positions, record)
        scale = write_scale(values_at, scale)
    for first in range(0, record.keep, LANES):
        index = first + tl.arange(0, LANES)
        live = index < record.keep
        own = tl.load(positions + index, live, 0)
        values = tl.load(momentum + own, live, 0.0)
        sent = write_values(values_at, first, record.keep, bits, values, scale, doubling)
        # The compiler may load `values` once per layout, in different threads.
        tl.debug_barrier()
        tl.store(momentum + own, values - subtract * sent, live)
        write_fields(payload + record.low_at + first // 8 * record.low_bits, own, record.keep - first, record.low_bits)
        _write_marks(payload + record.marks_at, positions, index, own, record)
