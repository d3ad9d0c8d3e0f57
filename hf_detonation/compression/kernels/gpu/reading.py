"""Reads and checks records of `wire.py`, and adds them up in a program's scratch memory."""

import triton
import triton.language as tl

from .bits import LANES, count_ones, nth_one, read_field
from .tables import Record
from .writing import multiples_of


@triton.jit
def read_values(
    words: tl.tensor, at: tl.tensor, bits: tl.tensor, index: tl.tensor, live: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Of the record that starts at bit `at`, if that `exists`. Both may differ from lane to lane."""
    fields = read_field(words, at + tl.where(bits < 16, 16, 0) + index * bits, bits, live)
    if bits >= 16:
        values = (fields << (32 - bits).to(tl.uint32)).to(tl.float32, bitcast=True)
    else:
        scale = (read_field(words, at, 16, exists) << 16).to(tl.float32, bitcast=True)
        values = multiples_of(fields.to(tl.int32), bits) * scale
    return values


@triton.jit
def _read_marks(words: tl.tensor, record: Record, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The place of each `index`-th mark, whether the bit before it is a mark too, and the number of marks."""
    seen, before = tl.full((), 0, tl.int32), tl.full((), 0, tl.uint32)
    own_word, own_start, rank = tl.zeros((LANES,), tl.uint32), tl.zeros((LANES,), tl.int32), index
    own_before = own_word
    for first in range(0, 8 * record.mark_bytes, 32):
        word = read_field(words, 8 * record.marks_at + first, tl.minimum(8 * record.mark_bytes - first, 32), True)
        reached = index >= seen
        own_word, own_start = tl.where(reached, word, own_word), tl.where(reached, first, own_start)
        own_before, rank = tl.where(reached, before, own_before), tl.where(reached, index - seen, rank)
        seen, before = seen + count_ones(word), word >> 31
    place = nth_one(own_word, rank)
    return own_start + place, ((((own_word << 1) | own_before) >> place.to(tl.uint32)) & 1) != 0, seen


@triton.jit
def add_record(
    words: tl.tensor,
    record: Record,
    entries: tl.tensor,
    sums: tl.tensor,
    senders: tl.tensor,
    most_senders: tl.tensor,
    malformed: tl.tensor,
) -> tl.tensor:
    """Gives the sum of its squares. Sets `malformed` at a fault, and never indexes with it. Ends with a barrier.

    One record's positions are distinct, so no two additions race. In a malformed one they may repeat, and
    `most_senders` then keeps the counts, which index a table, in range. If it is 0, nothing is counted.
    """
    squares = tl.zeros((LANES,), tl.float32)
    for first in range(0, record.keep, LANES):
        index = first + tl.arange(0, LANES)
        live, low_at = index < record.keep, 8 * record.low_at + index * record.low_bits
        values = read_values(words, 8 * record.values_at, record.bits, index, live, True)
        # A low part together with the one before it, which has the same high part just if their marks are neighbours.
        lows = read_field(words, low_at - record.low_bits, 2 * record.low_bits, live).to(tl.int32)
        low, previous = lows >> record.low_bits, lows & ((1 << record.low_bits) - 1)
        mark, neighbour, marks = _read_marks(words, record, index)
        position = ((mark - record.spread * index) << record.low_bits) | low
        ascends = (record.spread == 0) | ~neighbour | (low > previous)
        good = (marks == record.keep) & ascends & (position < entries) & (tl.abs(values) < float("inf"))
        tl.store(malformed + 0 * index, 1, live & ~good)
        sent = live & good & (values != 0)
        squares += tl.where(sent, values * values, 0.0)
        counted = sent & (most_senders > 0)
        total, count = tl.load(sums + position, sent, 0.0), tl.load(senders + position, counted, 0)
        tl.store(sums + position, total + values, sent)
        tl.store(senders + position, tl.minimum(count + 1, most_senders).to(tl.uint16), counted)
    tl.debug_barrier()
    return tl.sum(squares)
