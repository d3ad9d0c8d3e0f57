"""Fields and single bits in 32-bit words. Triton's interpreter has no libdevice, so these are plain arithmetic."""

import triton
import triton.language as tl

LANES = tl.constexpr(128)
"""A record is handled in runs of this many values: no fewer than threads, so that no two threads hold the same one."""


@triton.jit
def count_ones(word: tl.tensor) -> tl.tensor:
    """Of a uint32. LLVM knows this idiom, and emits one instruction."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def nth_one(word: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The place of the set bit that has `n` set bits below it."""
    place = n * 0
    for level in tl.static_range(5):
        ones = count_ones((word >> place.to(tl.uint32)) & ((1 << (16 >> level)) - 1))
        place += tl.where(n >= ones, 16 >> level, 0)
        n -= tl.where(n >= ones, ones, 0)
    return place


@triton.jit
def read_field(words: tl.tensor, at: tl.tensor, width: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Up to 32 bits from bit `at` on, as a uint32, through aligned loads. The trailer covers the last one's excess."""
    word = words + (at >> 5)
    both = tl.load(word, wanted, 0).to(tl.uint64) | (tl.load(word + 1, wanted, 0).to(tl.uint64) << 32)
    return ((both >> (at & 31).to(tl.uint64)) & ((tl.full((), 1, tl.uint64) << width) - 1)).to(tl.uint32)


@triton.jit
def write_fields(octets: tl.tensor, fields: tl.tensor, count: tl.tensor, width: tl.tensor) -> None:
    """The first `count` of `LANES` fields, of up to 16 bits. Eight fields fill exactly `width` bytes."""
    fields = tl.where(tl.arange(0, LANES) < count, fields & ((1 << width) - 1), 0)
    fields = tl.reshape(fields, (LANES // 8, 8)).to(tl.int64)
    group, place = tl.arange(0, LANES // 8)[:, None], tl.arange(0, 8)[None, :]
    for first in range(0, width, 8):
        shift = place * width - 8 * first
        shifted = (fields << tl.minimum(tl.maximum(shift, 0), 63)) >> tl.minimum(tl.maximum(-shift, 0), 63)
        word = tl.sum(tl.where(shift < 64, shifted, 0), 1, keep_dims=True)
        byte = group * width + first + place
        tl.store(octets + byte, (word >> 8 * place).to(tl.uint8), (first + place < width) & (8 * byte < count * width))
