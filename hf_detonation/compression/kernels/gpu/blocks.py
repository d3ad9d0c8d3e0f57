"""The two kernels on pieces. A program takes block after block, and reads and writes each once.

Threads hand data to each other through the program's own scratch memory, which stays in the cache. A barrier stands
between every such store and its load, and before the memory is used again. Triton's interpreter needs none of them,
so it cannot show that one is missing.
"""

import triton
import triton.language as tl

from ..contract import FADED, Merge
from .butterfly import SIDE, transform
from .products import transform_by_products
from .reading import add_record
from .rules import keeps_moments, update, updated_without_moments
from .scaling import scale
from .selection import select
from .tables import find_block, find_shard
from .writing import clear_marks, write_record

_TILE, _FADED = tl.constexpr(SIDE.value**2), tl.constexpr(FADED)
SCRATCH_ENTRIES = tl.constexpr(3 * _TILE.value)
_SENDERS, _AGREEMENT = tl.constexpr(int(Merge.SENDERS)), tl.constexpr(int(Merge.AGREEMENT))
_ROWS = tl.constexpr(8)
"""Of a block that is updated at once, if its rule keeps moments, its shard has marks, or it is cut short."""


@triton.jit
def _clear(floats: tl.tensor, count: tl.constexpr) -> None:
    tl.store(tl.multiple_of(floats + tl.arange(0, count), 16), 0.0)


@triton.jit
def _tile_at(corner: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return corner + tl.arange(0, SIDE)[None, :] + tl.arange(0, SIDE)[:, None] * stride


# Nothing is specialised on its value, so the self-check runs the very code that training will.
# Nor may the compiler know that `scratch` is aligned: it would give a thread four entries of a row, not a column.
@triton.jit(do_not_specialize=["count", "blocks", "scratch", "dct", "payload"])
def encode(
    pieces: tl.tensor,
    count: tl.int32,
    shards: tl.tensor,
    rules: tl.tensor,
    blocks: tl.int32,
    scratch: tl.tensor,
    bases: tl.tensor,
    dct: tl.int32,
    payload: tl.tensor,
    decay: tl.float32,
    subtract: tl.float32,
) -> None:
    scratch += tl.program_id(0) * SCRATCH_ENTRIES
    positions = scratch.to(tl.pointer_type(tl.int32))
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), disable_licm=True):
        place, record = find_block(pieces, count, block)
        shard = find_shard(shards, rules, place.shard)
        gradient, momentum = shard.gradient + place.corner, shard.momentum + place.momentum_start
        entries = place.height * place.width
        tile, present = tl.zeros((SIDE, SIDE), tl.float32), shard.gradient.to(tl.int64) != 0
        stride = place.stride
        if shard.scales.to(tl.int64) != 0:
            scale(
                scratch + 2 * _TILE,
                gradient,
                present,
                shard.scales + place.number * shard.scales_length,
                shard.rule,
                place,
            )
            gradient, stride = scratch + 2 * _TILE, tl.full((), SIDE, tl.int64)
        if entries == _TILE:
            if present:
                tile = transform(tl.load(_tile_at(gradient, stride), eviction_policy="evict_first"), dct, False)
            tile += decay * tl.load(_tile_at(momentum, SIDE))
            tl.store(_tile_at(momentum, SIDE), tile)
        else:
            inside = tl.arange(0, SIDE)[:, None] * SIDE < entries - tl.arange(0, SIDE)[None, :]
            if present:
                transform_by_products(scratch + _TILE, gradient, stride, scratch, bases, place)
                tile = tl.load(_tile_at(scratch + _TILE, SIDE), inside, 0.0)
            tile += decay * tl.load(_tile_at(momentum, SIDE), inside, 0.0)
            tl.store(_tile_at(momentum, SIDE), tile, inside)
        largest = tl.max(tl.abs(tile).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        select(tile, record.keep, positions)
        clear_marks(payload, record)
        tl.debug_barrier()
        write_record(payload, record, momentum, positions, subtract)
        tl.debug_barrier()
        if (largest > 0) & (largest < _FADED) & (decay < 1):
            for first in range(0, entries, SIDE):
                tl.store(momentum + first + tl.arange(0, SIDE), 0.0, first + tl.arange(0, SIDE) < entries)


@triton.jit(do_not_specialize=["count", "blocks", "scratch", "dct", "merge", "payloads", "replicas", "gap"])
def apply(
    pieces: tl.tensor,
    count: tl.int32,
    shards: tl.tensor,
    rules: tl.tensor,
    blocks: tl.int32,
    scratch: tl.tensor,
    bases: tl.tensor,
    dct: tl.int32,
    merge: tl.int32,
    payloads: tl.tensor,
    replicas: tl.int32,
    gap: tl.int64,
    shares: tl.tensor,
    malformed: tl.tensor,
) -> None:
    """Payloads lie `gap` bytes apart. `shares[n]` is the factor of a sum with n senders, if those count."""
    sums = scratch + tl.program_id(0) * SCRATCH_ENTRIES
    senders, counting = (sums + _TILE).to(tl.pointer_type(tl.uint16)), (merge == _SENDERS) & (replicas > 1)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), disable_licm=True):
        place, record = find_block(pieces, count, block)
        entries = place.height * place.width
        _clear(sums, _TILE)
        if counting:
            _clear(sums + _TILE, _TILE // 2)
        tl.debug_barrier()
        squares = tl.full((), 0.0, tl.float32)
        for replica in range(replicas):
            words = (payloads + replica * gap).to(tl.pointer_type(tl.uint32))
            squares += add_record(words, record, entries, sums, senders, tl.where(counting, replicas, 0), malformed)
        tile = tl.load(_tile_at(sums, SIDE))
        if counting:
            tile *= tl.load(shares + tl.load(_tile_at(senders, SIDE)).to(tl.int32))
        elif (merge == _AGREEMENT) & (replicas > 1):
            ratio = tl.div_rn(tl.sum(tl.sum(tile * tile, 0)), tl.maximum(squares, _FADED))
            tile *= tl.div_rn(1.0, tl.sqrt_rn(tl.maximum(ratio, 1.0) * replicas))
        else:
            tile *= tl.load(shares)
        tl.debug_barrier()

        shard = find_shard(shards, rules, place.shard)
        tile = transform(tile, tl.where(entries == _TILE, dct, 0), True)
        marked = shard.marks.to(tl.int64) != 0
        if (entries == _TILE) & ~keeps_moments(shard.rule) & ~marked:
            weight = tl.load(_tile_at(shard.weight + place.corner, place.stride), eviction_policy="evict_first")
            weight = updated_without_moments(weight, tile, shard.rule)
            # Looked up anew, or the compiler would keep each thread's 64 addresses from the load, and spill them.
            again = find_block(pieces, count, block)[0]
            tl.store(_tile_at(shard.weight + again.corner, again.stride), weight, eviction_policy="evict_first")
        else:
            tl.store(_tile_at(sums, SIDE), tile)
            tl.debug_barrier()
            if (entries != _TILE) & (dct != 0):
                transform_by_products(sums, sums, place.width, sums + _TILE, bases, place)
            for top in range(0, place.height, _ROWS):
                rows, column = top + tl.arange(0, _ROWS)[:, None], tl.arange(0, SIDE)[None, :]
                inside = (rows < place.height) & (column < place.width)
                direction = tl.load(sums + rows * place.width + column, inside, 0.0)
                index = place.corner + rows * place.stride + column
                if marked:
                    # With offsets of 64 bits, the compiler would spill registers.
                    mark = tl.where(shard.row_entries == 1, rows * place.stride.to(tl.int32) + column, rows)
                    moves = tl.load(shard.marks + place.corner // shard.row_entries + mark, inside, 0)
                    direction = tl.where(moves != 0, direction, 0.0)
                update(shard, index, inside, direction)
            tl.debug_barrier()
