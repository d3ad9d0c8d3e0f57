"""Writes and reads the positions in a record of `wire.py`. `at` is an address.

Eight positions have a whole number of bytes of low bits. If those fit in a word, the eight are one vector.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from .bit_lists import list_bits
from .lanes import (
    I32,
    INTS,
    LANES,
    Pointer,
    count_bits,
    emit_shuffle,
    emit_splat,
    ints,
    jit,
    octets,
    primitive,
    read_word,
    write_half_word,
)
from .records import read_field, whole_bytes, write_fields

_I64, _EIGHT = ir.IntType(64), ir.VectorType(I32, LANES)
_MOST_LOW_BITS = 8
_BYTES_TO_BITS = 0x0102040810204080  # a product with this has each byte's lowest bit in its top byte


def _eight_at(builder: Any, positions: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(positions, [index]), _EIGHT.as_pointer())


def _low_mask(builder: Any, widths: Any) -> Any:
    ones = ir.Constant(widths.type, [1] * LANES)
    return builder.sub(builder.shl(ones, widths), ones)


@primitive(types.int64(INTS, types.int64, types.int64))
def _pack_eight(builder: Any, positions: Any, index: Any, low_bits: Any) -> Any:
    widths = emit_splat(builder, low_bits, LANES)
    own = builder.zext(builder.load(_eight_at(builder, positions, index), align=4), widths.type)
    shifts = builder.mul(widths, ir.Constant(widths.type, list(range(LANES))))
    fields = builder.shl(builder.and_(own, _low_mask(builder, widths)), shifts)
    while half := fields.type.count // 2:
        fields = builder.or_(*(emit_shuffle(builder, fields, fields, [*range(at, at + half)]) for at in (0, half)))
    return builder.extract_element(fields, I32(0))


@primitive(types.void(INTS, types.int64, types.int64, types.int64, types.int64))
def _complete_eight(builder: Any, positions: Any, index: Any, word: Any, low_bits: Any, spread: Any) -> None:
    """From the places of their marks, and a word that starts with their low bits."""
    first, widths, spreads = (emit_splat(builder, builder.trunc(x, I32), LANES) for x in (index, low_bits, spread))
    words = word, builder.lshr(word, builder.mul(low_bits, _I64(4)))
    halves = [emit_splat(builder, builder.trunc(each, I32), LANES // 2) for each in words]
    lows = emit_shuffle(builder, halves[0], halves[1], list(range(LANES)))
    lows = builder.lshr(lows, builder.mul(widths, ir.Constant(_EIGHT, [0, 1, 2, 3] * 2)))
    numbers, at = builder.add(first, ir.Constant(_EIGHT, list(range(LANES)))), _eight_at(builder, positions, index)
    highs = builder.sub(builder.load(at, align=4), builder.and_(numbers, builder.neg(spreads)))
    builder.store(builder.or_(builder.shl(highs, widths), builder.and_(lows, _low_mask(builder, widths))), at, align=4)


@jit
def write_positions(at: int, address: int, piece: Any, spare: int) -> None:
    """Of the positions at `address`. `spare` is the address of scratch memory, with a byte for each mark."""
    keep, low_bits, spread, positions = piece.keep, piece.low_bits, piece.spread, ints(address)
    # A whole word is written each time. What it has too many falls into the marks, which are written later.
    done = keep - keep % LANES if 0 < low_bits <= _MOST_LOW_BITS and piece.mark_bytes >= LANES else 0
    for i in range(0, done, LANES):
        word = _pack_eight(positions, i, low_bits)
        write_half_word(at, word)
        write_half_word(at + 4, word >> 32)
        at += low_bits
    marks, flags = octets(write_fields(at, ints(address + 4 * done), keep - done, low_bits)), octets(spare)
    mark_bytes = piece.mark_bytes
    for mark in range(8 * mark_bytes):
        flags[mark] = 0
    for i in range(keep):
        flags[(positions[i] >> low_bits) + i * spread] = 1
    for byte in range(mark_bytes):
        marks[byte] = read_word(spare + 8 * byte) * _BYTES_TO_BITS >> 56


@jit
def read_positions(at: int, positions: Pointer, piece: Any) -> bool:
    """Whether the record holds as many positions as it should, ascending inside the block. Needs room for 64 more."""
    keep, low_bits, spread, mark_bytes = piece.keep, piece.low_bits, piece.spread, piece.mark_bytes
    marks, found = at + whole_bytes(keep * low_bits), 0
    for byte in range(0, mark_bytes, 8):
        word = read_word(marks + byte) & np.int64(~np.uint64(0) >> np.uint64(8 * max(0, byte + 8 - mark_bytes)))
        if found + count_bits(word) > keep:
            return False
        found = list_bits(positions, found, word, 8 * byte)
    if found < keep:
        return False
    if low_bits <= _MOST_LOW_BITS:
        for i in range(0, keep, LANES):
            _complete_eight(positions, i, read_word(at + i // LANES * low_bits), low_bits, spread)
    else:
        for i in range(keep):
            positions[i] = positions[i] - i * spread << low_bits | read_field(at, i, low_bits)
    least: Any = np.int32(1)
    for i in range(1, keep):
        least = min(least, np.int32(positions[i] - positions[i - 1]))
    return least > 0 and positions[keep - 1] < piece.height * piece.width
