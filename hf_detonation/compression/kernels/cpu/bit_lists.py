"""Lists the set bits of a mask. A loop over the bits would mostly guess its end wrong."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .lanes import FEATURES, I32, I64, INTS, LANES, LINE, MASK_BITS, emit_shuffle, emit_splat, emit_store, primitive

_ROW, _NAME = ir.VectorType(I32, LANES), "set_bits_of_bytes"


def _table(builder: Any) -> Any:
    if _NAME not in builder.module.globals:
        listed = ([bit for bit in range(LANES) if byte >> bit & 1] for byte in range(1 << LANES))
        rows = [ir.Constant(_ROW, bits + [0] * (LANES - len(bits))) for bits in listed]
        cgutils.global_constant(builder, _NAME, ir.Constant(ir.ArrayType(_ROW, len(rows)), rows))
    return builder.module.globals[_NAME]


def _by_table(builder: Any, places: Any, found: Any, mask: Any, start: Any) -> Any:
    starts = emit_splat(builder, builder.trunc(start, I32), LANES)
    for first in range(0, MASK_BITS, LANES):
        byte = builder.and_(builder.lshr(mask, I64(first)), I64(255))
        bits = builder.load(builder.gep(_table(builder), [I64(0), byte]))
        emit_store(builder, places, found, builder.add(bits, builder.add(starts, ir.Constant(_ROW, [first] * LANES))))
        found = builder.add(found, builder.ctpop(byte))
    return found


def _by_compressing(builder: Any, places: Any, found: Any, mask: Any, start: Any) -> Any:
    """One instruction moves the numbers of the set bits together, as bytes."""
    numbers = ir.VectorType(ir.IntType(8), MASK_BITS)(list(range(MASK_BITS)))
    arguments = numbers, numbers, builder.bitcast(mask, ir.VectorType(ir.IntType(1), MASK_BITS))
    kind = ir.FunctionType(numbers.type, [each.type for each in arguments])
    compress = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512.mask.compress.v64i8")
    bits, count = builder.call(compress, arguments), builder.ctpop(mask)

    def write(first: int, stop: int) -> None:
        own = emit_shuffle(builder, bits, bits, [*range(first, stop)])
        starts = emit_splat(builder, builder.trunc(start, I32), stop - first)
        emit_store(builder, places, builder.add(found, I64(first)), builder.add(builder.zext(own, starts.type), starts))

    write(0, LINE)
    with builder.if_then(builder.icmp_signed(">", count, I64(LINE))):
        write(LINE, MASK_BITS)
    return builder.add(found, count)


@primitive(types.int64(INTS, types.int64, types.int64, types.int64))
def list_bits(builder: Any, places: Any, found: Any, mask: Any, start: Any) -> Any:
    """Append `start` plus the place of each set bit to the `found` places, and give their new number.

    It may spoil a mask's worth of entries after them.
    """
    return (_by_compressing if "+avx512vbmi2" in FEATURES else _by_table)(builder, places, found, mask, start)
