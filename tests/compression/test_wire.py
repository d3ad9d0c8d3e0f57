"""Seeded property tests of packing. Each back end must write what an independent reader, and the other, reads back."""

import itertools

import numpy as np
import pytest
import reference
import torch
from back_ends import CPU, KERNELS, SGD, compress

from hf_detonation.compression import wire
from hf_detonation.compression.buckets import plan_spans
from hf_detonation.compression.kernels.contract import Merge, Sampling, Shard
from hf_detonation.compression.kernels.positions import RANDOM, SLICING, STRIDING
from hf_detonation.config.settings import VALUE_BITS

PAIRS = list(itertools.permutations(KERNELS))


def exact_values(random, count, bits):
    """Values that `bits` can carry with no rounding, with their largest among them."""
    if bits >= 16:
        values = torch.from_numpy(random.normal(size=count) * 10.0 ** random.integers(-20, 12, count))
        return values.to(torch.float32 if bits == 32 else torch.bfloat16).float().numpy()
    most = 2 ** (bits - 1) - 1 if bits >= 4 else bits
    multiples = np.ones(count) if bits <= 2 else random.integers(1, most + 1, count)
    multiples[: count // 4 if bits == 2 else 1] = most
    scale = random.integers(128, 256) * 2.0 ** random.integers(-60, 20)
    return (random.permutation(multiples) * random.choice([-1, 1], count) * scale).astype(np.float32)


@pytest.mark.quick
@pytest.mark.parametrize(("writer", "reader"), PAIRS)
@pytest.mark.parametrize("bits", VALUE_BITS)
def test_any_blocks_come_back_exactly(writer, reader, bits):
    random, writer, reader = np.random.default_rng(bits), KERNELS[writer](), KERNELS[reader]()
    for _ in range(60):
        chunk = int(random.choice([1, 3, 8, 20, 64, 100, 256]))
        topk = int(np.exp(random.uniform(0, np.log(chunk**2 + 0.99))))
        shape = tuple(random.integers(1, 2 * chunk + 2, random.integers(3)).tolist())
        matrix, records = reference.as_matrix(np.zeros(shape)), []
        for index, keep in reference.blocks(shape, chunk, topk, dct=False):
            block = matrix[index]
            crowded = [np.arange(keep), block.size - keep + np.arange(keep)]
            places = [*crowded, *[np.sort(random.choice(block.size, keep, replace=False))] * 3][random.integers(5)]
            block.flat[places] = values = exact_values(random, keep, bits)
            records.append(((*block.shape, keep), places, values))
        gradient = torch.from_numpy(matrix).float().view(shape)
        bucket, shard, payload = compress(
            writer, shape, gradient=gradient, chunk=chunk, topk=topk, bits=bits, dct=False
        )
        assert not shard.momentum.any()

        raw = payload.numpy().tobytes()
        for (height, width, keep), places, values in sorted(records, key=lambda record: record[0]):
            size = wire.block_record(keep, bits, height * width).nbytes
            np.testing.assert_equal(reference.parse_record(raw[:size], keep, bits, height * width), (values, places))
            raw = raw[size:]
        assert not any(raw) and wire.TRAILER_BYTES <= len(raw) < wire.TRAILER_BYTES + 4
        reader.apply_blocks(bucket, {0: shard}, torch.stack([payload, payload]), False, Merge.ALL)
        assert torch.equal(shard.weight, -gradient)


@pytest.mark.quick
@pytest.mark.parametrize(("writer", "reader"), PAIRS)
@pytest.mark.parametrize("bits", VALUE_BITS)
def test_any_spans_come_back_as_they_were_rounded(writer, reader, bits):
    random, writer, reader = np.random.default_rng(bits), KERNELS[writer](), KERNELS[reader]()
    for _ in range(30):
        entries, rate = int(np.exp(random.uniform(0, 13))), min(1.0, np.exp(random.uniform(-5, 1)))
        sampling = Sampling(int(random.choice([RANDOM, SLICING, STRIDING])), int(random.integers(1 << 40)))
        gradient = torch.from_numpy(random.normal(size=entries)).float()
        shard = Shard(torch.zeros(entries), gradient, torch.zeros(entries), [], *SGD)
        (bucket,) = plan_spans({0: (entries,)}, rate, bits, seed=3)
        payload = wire.new_payload(bucket.payload_bytes, CPU)
        writer.encode_spans(bucket, {0: shard}, payload, sampling, 1.0, 1.0)
        reader.apply_spans(bucket, {0: shard}, torch.stack([payload, payload]), sampling, 2)
        assert shard.weight.any() and torch.equal(gradient + shard.weight, shard.momentum)
        assert shard.momentum.norm() < gradient.norm()


def test_a_coefficient_costs_at_most_11_bits():
    bucket, _, payload = compress(KERNELS["cpu"](), (640, 640), gradient=torch.randn(640, 640), topk=32, bits=1)
    assert 8 * bucket.parts[0].block.record.nbytes / 32 == 10.5
    assert 8 * payload.nbytes / (100 * 32) <= 11


@pytest.mark.quick
@pytest.mark.parametrize("kernel", KERNELS)
def test_damaged_payloads_never_reach_outside_their_block(kernel):
    random, kernel, refused = np.random.default_rng(0), KERNELS[kernel](), 0
    for trial in range(200):
        shape, dct = (50, 37), trial % 2 == 0
        bucket, shard, payload = compress(kernel, shape, gradient=torch.randn(shape), bits=1, dct=dct)
        fenced = torch.zeros(3, *shape)
        shard.weight = fenced[1]
        payload[2 : bucket.parts[0].nbytes] = torch.from_numpy(random.integers(0, 256, bucket.parts[0].nbytes - 2))
        try:
            kernel.apply_blocks(bucket, {0: shard}, payload[None], dct, Merge(dct))
        except RuntimeError:
            refused += 1
        assert not fenced[::2].any()
    assert refused > 0
