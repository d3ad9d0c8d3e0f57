"""The DCT of a block of any size up to 64 x 64, as two matrix products whose loops end where the block does."""

import triton
import triton.language as tl

from .butterfly import SIDE
from .tables import Place

STRIP = tl.constexpr(16)


@triton.jit
def _multiply(result: tl.tensor, left: tl.tuple, right: tl.tuple, inner: tl.tensor, place: Place) -> None:
    """A factor is a pointer and the stride of its rows. The result has the block's size, and lies flat."""
    column = tl.arange(0, SIDE)[None, :]
    for top in range(0, place.height, STRIP):
        row = top + tl.arange(0, STRIP)[:, None]
        total = tl.zeros((STRIP, SIDE), tl.float32)
        for first in tl.range(0, inner, STRIP, num_stages=1):
            k = first + tl.arange(0, STRIP)
            along, down = k[None, :], k[:, None]
            a = tl.load(left[0] + row * left[1] + along, (row < place.height) & (along < inner), 0.0)
            b = tl.load(right[0] + down * right[1] + column, (down < inner) & (column < place.width), 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
        tl.store(result + row * place.width + column, total, (row < place.height) & (column < place.width))
    tl.debug_barrier()


@triton.jit
def transform_by_products(
    result: tl.tensor, source: tl.tensor, stride: tl.tensor, halfway: tl.tensor, bases: tl.tensor, place: Place
) -> None:
    """`result = left @ source @ right`, which may overwrite `source`. Ends with a barrier.

    `bases[n - 1]` holds `left` and `right` for a side of n, each padded to 64 x 64.
    """
    left, right = bases + (2 * place.height - 2) * SIDE * SIDE, bases + (2 * place.width - 1) * SIDE * SIDE
    target, a, b, inner = halfway, (source, stride.to(tl.int64)), (right, tl.full((), SIDE, tl.int32)), place.width
    for _ in range(2):  # half the code of two calls
        _multiply(target, a, b, inner, place)
        target, a, b, inner = result, (left, tl.full((), SIDE, tl.int64)), (halfway, place.width), place.height
