import math
import random

import numpy as np
import pytest
import reference

from hf_detonation.compression import buckets, wire
from hf_detonation.config.settings import resolve
from hf_detonation.replicators import build_replicator


def plan_demo(shapes, chunk=64, topk=32, piece_entries=1 << 18):
    return build_replicator(resolve({"chunk": chunk, "topk": topk})).plan(dict(enumerate(shapes)), piece_entries)


def coefficients_in(plan):
    return sum(piece.blocks * piece.block.keep for bucket in plan for piece in bucket.parts)


@pytest.mark.quick
def test_pieces_cover_each_shard_and_its_momentum_once():
    chance = random.Random(0)
    for _ in range(200):
        shape = [chance.choice([0, 1, 2, 7, 64, 65, 131]) for _ in range(chance.randrange(3))]
        shape += [3] * (len(shape) == 2 and chance.random() < 0.3)
        chunk = chance.choice([2, 5, 64])
        topk = chance.randint(1, chunk**2)
        plan = plan_demo([shape], chunk, topk, chance.choice([1, 300, 1 << 18]))
        entries, momentum = np.zeros(buckets.fold(shape)), np.zeros(math.prod(shape))
        for piece in (piece for bucket in plan for piece in bucket.parts):
            rows, columns = piece.down * piece.block.height, piece.across * piece.block.width
            entries[piece.row : piece.row + rows, piece.column : piece.column + columns] += 1
            momentum[piece.momentum_start : piece.momentum_start + piece.entries] += 1
        assert (entries == 1).all() and (momentum == 1).all()
        assert coefficients_in(plan) == sum(keep for _, keep in reference.blocks(shape, chunk, topk))


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(1009, 1013), (50257, 769), (257, 3, 17, 17), (1, 197, 768), (4099, 7)])
def test_awkward_sizes_send_close_to_the_advertised_share(shape):
    sent = coefficients_in(plan_demo([shape]))
    rounded_up_on_thin_blocks = 2 if min(buckets.fold(shape)) < 8 else 1.01
    assert 1 <= sent / (math.prod(shape) * 32 / 4096) <= rounded_up_on_thin_blocks


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(256000, 1024), (4, 50_000_000), (80_000_000,)])
def test_one_huge_tensor_is_spread_over_bounded_buckets(shape):
    for bucket in plan_demo([shape]):
        assert sum(piece.entries for piece in bucket.parts) <= buckets.BUCKET_ENTRIES
        assert bucket.payload_bytes <= wire.payload_bytes(buckets.BUCKET_BYTES)
    for bucket in buckets.plan_spans({0: shape}):
        assert bucket.payload_bytes <= wire.payload_bytes(buckets.BUCKET_BYTES)


@pytest.mark.quick
def test_many_small_tensors_share_one_bucket():
    assert len(plan_demo([(8, 768), (768, 8), (768,)] * 300)) == 1
