"""Pointers and explicit vectors for Numba, whose own vectoriser cannot keep a DCT or a search in registers.

The vectors are LLVM's, so they compile to whatever the processor has. Nothing here lets LLVM reorder or fuse
arithmetic by itself: every processor computes the same bits.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_jitable, register_model

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 8
# Lanes do not mix, so this changes no bit. Without AVX-512, 16 of them would only overflow the registers.
WIDE = 16 if "+avx512f" in FEATURES else LANES
LINE = 16  # floats in a cache line
MASK_BITS = 64
MAGNITUDE_BITS = 0x7FFFFFFF

Pointer = Any
"""A typed address: `pointer[i]` reads and writes, with no bounds check."""

# `njit` would compile a function again for each constant that it is called with.
jit = register_jitable(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

I32, I64 = ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(ir.FloatType(), LANES)
LINE_OF_ZEROS = ir.Constant(ir.VectorType(ir.FloatType(), LINE), None)
FLOATS, INTS = types.CPointer(types.float32), types.CPointer(types.int32)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x8")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


_vector = _VectorType()


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)`, which writes LLVM instructions, into a function that jitted code can call."""

    def wrap(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if result is None else result

        # Numba reads the number of arguments from the typing function.
        typings: dict[int, Callable[..., Any]] = {
            1: lambda context, a: (signature, generate),
            2: lambda context, a, b: (signature, generate),
            3: lambda context, a, b, c: (signature, generate),
            4: lambda context, a, b, c, d: (signature, generate),
            5: lambda context, a, b, c, d, e: (signature, generate),
            6: lambda context, a, b, c, d, e, f: (signature, generate),
        }
        typing = typings[len(signature.args)]
        typing.__name__ = emit.__name__
        return intrinsic(typing)

    return wrap


def emit_load(builder: Any, pointer: Any, index: Any, lanes: int = LANES) -> Any:
    kind = ir.VectorType(ir.FloatType(), lanes)
    return builder.load(builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, index: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(builder.gep(pointer, [index]), vector.type.as_pointer()), align=4)


def emit_call(builder: Any, name: str, *vectors: Any) -> Any:
    """Call one of LLVM's own functions on floats."""
    kind = ir.FunctionType(vectors[0].type, [each.type for each in vectors])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{vectors[0].type.count}f32")
    return builder.call(function, vectors)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "fma", a, b, c)


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Rounds twice, where `emit_fma` rounds once."""
    return builder.fadd(builder.fmul(a, b), c)


def emit_shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined), value, I32(0))
    return emit_shuffle(builder, vector, vector, [0] * lanes)


def emit_magnitudes(builder: Any, vector: Any) -> Any:
    """The bits of floats without their signs. As integers they sort like the magnitudes, with NaN on top."""
    kind = ir.VectorType(I32, vector.type.count)
    return builder.and_(builder.bitcast(vector, kind), ir.Constant(kind, [MAGNITUDE_BITS] * kind.count))


def emit_either(builder: Any, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Branch on whether an integer is other than zero, and give the value of the side that was taken."""
    ends = []
    with builder.if_else(cgutils.is_true(builder, condition)) as sides:
        for side, emit in zip(sides, (then, otherwise), strict=True):
            with side:
                ends.append((emit(), builder.block))
    result = builder.phi(ends[0][0].type)
    for end in ends:
        result.add_incoming(*end)
    return result


def emit_runs(builder: Any, count: Any, longest: int = MASK_BITS) -> Iterator[tuple[Any, int]]:
    """Loop over `count` entries by ever shorter vectors. The caller writes each loop's body, for an index and lanes."""
    start = I64(0)
    for lanes in (longest, LANES, 1):
        stop = builder.and_(count, I64(-lanes))
        with cgutils.for_range_slice(builder, start, stop, I64(lanes)) as (index, _):
            yield index, lanes
        start = stop


def _pointer_to(element: Any, llvm_element: Any) -> Any:
    @primitive(types.CPointer(element)(types.int64))
    def pointer(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, llvm_element.as_pointer())

    return pointer


floats = _pointer_to(types.float32, ir.FloatType())
ints = _pointer_to(types.int32, I32)
octets = _pointer_to(types.uint8, ir.IntType(8))
load = primitive(_vector(FLOATS, types.int64))(emit_load)
store = primitive(types.void(FLOATS, types.int64, _vector))(emit_store)
multiply_add = primitive(_vector(_vector, _vector, _vector))(emit_multiply_add)


@primitive(FLOATS(FLOATS, types.int64))
def shifted(builder: Any, pointer: Any, entries: Any) -> Any:
    return builder.gep(pointer, [entries])


@primitive(_vector(types.float32))
def splat(builder: Any, value: Any) -> Any:
    return emit_splat(builder, value, LANES)


@primitive(types.int64(types.int64))
def read_word(builder: Any, address: Any) -> Any:
    """The 8 bytes at any address."""
    return builder.load(builder.inttoptr(address, I64.as_pointer()), align=1)


@primitive(types.void(types.int64, types.int64))
def write_half_word(builder: Any, address: Any, word: Any) -> None:
    """Write the low 4 bytes of `word` to any address."""
    builder.store(builder.trunc(word, I32), builder.inttoptr(address, I32.as_pointer()), align=1)


@primitive(types.int64(types.float32))
def bits_of(builder: Any, value: Any) -> Any:
    return builder.zext(builder.bitcast(value, I32), I64)


@primitive(types.float32(types.int64))
def from_bits(builder: Any, word: Any) -> Any:
    return builder.bitcast(builder.trunc(word, I32), ir.FloatType())


@primitive(types.float32(types.int64))
def read_float(builder: Any, address: Any) -> Any:
    """The float at any address."""
    return builder.load(builder.inttoptr(address, ir.FloatType().as_pointer()), align=1)


@primitive(types.int64(types.float32))
def magnitude(builder: Any, value: Any) -> Any:
    """The magnitude of a float as an integer that sorts the same way."""
    return builder.zext(builder.and_(builder.bitcast(value, I32), I32(MAGNITUDE_BITS)), I64)


@primitive(types.int64(FLOATS, types.int64, types.int64))
def mask_at_least(builder: Any, pointer: Any, index: Any, threshold: Any) -> Any:
    """A bit for each of the 64 floats from `index` on, set where its `magnitude` reaches `threshold`."""
    values = emit_load(builder, pointer, index, MASK_BITS)
    below = emit_splat(builder, builder.sub(builder.trunc(threshold, I32), I32(1)), MASK_BITS)
    return builder.bitcast(builder.icmp_signed(">", emit_magnitudes(builder, values), below), I64)


@primitive(types.int64(FLOATS, types.int64))
def mask_negative(builder: Any, pointer: Any, index: Any) -> Any:
    """A bit for each of the 8 floats from `index` on."""
    below = builder.fcmp_ordered("<", emit_load(builder, pointer, index), ir.Constant(VECTOR, None))
    return builder.zext(builder.bitcast(below, ir.IntType(LANES)), I64)


@primitive(types.int64(types.int64))
def count_bits(builder: Any, mask: Any) -> Any:
    return builder.ctpop(mask)


@primitive(types.int64(types.int64))
def lowest_bit(builder: Any, mask: Any) -> Any:
    """64 for a mask with none."""
    return builder.cttz(mask, ir.IntType(1)(0))


def emit_prefetch(builder: Any, pointer: Any, index: Any) -> None:
    """Start to fetch a cache line. Any address is safe."""
    address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, I32(0), I32(3), I32(1)])  # for reading, into L1, data


prefetch = primitive(types.void(FLOATS, types.int64))(emit_prefetch)


@jit
def fetch(address: int, nbytes: int) -> None:
    for at in range(0, nbytes, 4 * LINE):
        prefetch(floats(address + at), 0)


def emit_aligned_frame(builder: Any) -> None:
    """LLVM spills vectors to wherever the stack happens to end, unless the frame holds something that must be aligned.

    A spill that straddles a boundary of its own size makes a DCT more than half as slow again.
    """
    slot = cgutils.alloca_once(builder, ir.FloatType())
    slot.align = 64
    emit_prefetch(builder, slot, I32(0))  # or it would be optimised away


@jit
def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple
