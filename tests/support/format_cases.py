"""What every back end must do with tensors in bf16 and with `moves`. Each case takes a kernel.

A format changes no arithmetic. So each case also runs the kernel on fp32 copies, and the reference rounds that result.
"""

from dataclasses import replace

import numpy as np
import pytest
import reference
import torch
from triton_cases import ALL_RULES, RATES, Trial, plan

from hf_detonation.compression import streaming, wire
from hf_detonation.compression.buckets import Block, Bucket, plan_blocks, plan_spans
from hf_detonation.compression.kernels.contract import Merge, Sampling, Shard
from hf_detonation.compression.kernels.positions import RANDOM, SLICING, STRIDING
from hf_detonation.compression.rounding import Dither, take_back
from hf_detonation.compression.tiling import count_blocks
from hf_detonation.compression.update_rules import RULES

BF16, FP32 = torch.bfloat16, torch.float32


def stored(kernel, values, dtype):
    """On the device, aligned for one entry and no more."""
    values = torch.as_tensor(values)
    return torch.empty(values.numel() + 1, dtype=dtype, device=kernel.device)[1:].view(values.shape).copy_(values)


def exact(tensor):
    return tensor.cpu().double().numpy()


def same_bits(first, second):
    return first.dtype == second.dtype and torch.equal(
        *(each.cpu().flatten().view(torch.uint8) for each in (first, second))
    )


def to_encode(kernel, formats, scaled=False):
    """A shard for each shape and formats of gradient and momentum, of which either may be `None`."""
    random, shards = np.random.default_rng(0), {}
    for number, (shape, *dtypes) in enumerate(formats):
        drawn = random.normal(size=shape), random.normal(size=shape).flatten()
        tensors = (dtype and stored(kernel, each, dtype) for each, dtype in zip(drawn, dtypes, strict=True))
        weight = stored(kernel, np.zeros(shape), BF16 if number % 2 else FP32)
        shards[number] = Shard(weight, *tensors, (), RULES["sgd"], RATES, dither=Dither.of("momentum", number))
        if scaled:
            shards[number].scales = stored(kernel, np.zeros((count_blocks(shape, 64), 129)), FP32)
    return shards


def assert_encodes_as_in_fp32(kernel, bucket, shards, encode):
    wide = {}
    for number, shard in shards.items():
        own = {name: getattr(shard, name) for name in ("gradient", "momentum", "scales")}
        wide[number] = replace(shard, **{name: stored(kernel, t, FP32) for name, t in own.items() if t is not None})
    ours, expected = (wire.new_payload(bucket.payload_bytes, kernel.device) for _ in range(2))
    encode(shards, ours)
    encode(wide, expected)
    assert torch.equal(ours, expected)
    for shard, other in zip(shards.values(), wide.values(), strict=True):
        if shard.momentum is not None:
            momentum = exact(other.momentum)
            if shard.momentum.dtype == BF16:
                momentum = reference.at_random(momentum, reference.noise(*shard.dither, momentum.shape))
            np.testing.assert_array_equal(exact(shard.momentum), momentum)


def blocks_round_their_momentum_once(kernel):
    for dct, scaled, chunk, formats in [
        (True, True, 64, [((64, 67), BF16, BF16), ((5,), None, BF16)]),
        (True, False, 64, [((64, 64), BF16, FP32), ((19, 7), FP32, BF16), ((3, 70), BF16, BF16)]),
        (False, False, 128, [((3, 130), BF16, BF16)]),
    ]:
        shards = to_encode(kernel, formats, scaled)
        bucket = plan(kernel, shards, chunk, 2, 2)
        assert_encodes_as_in_fp32(
            kernel, bucket, shards, lambda *own, b=bucket, dct=dct: kernel.encode_blocks(b, *own, dct, 0.9, 0.7)
        )
    shards = to_encode(kernel, [((2, 64), None, BF16)])
    shards[0].momentum.fill_(2.0**-100)
    bucket = plan(kernel, shards, 64, 1, 32)
    kernel.encode_blocks(bucket, shards, wire.new_payload(bucket.payload_bytes, kernel.device), True, 0.5, 0.25)
    assert not shards[0].momentum.any()


def spans_round_their_momentum_once(kernel):
    for pattern, rate, bits in [(RANDOM, 0.3, 1), (STRIDING, 0.4, 16), (SLICING, 1.0, 4), (SLICING, 0.0, 32)]:
        formats = [((400,), BF16, BF16), ((9,), FP32, BF16), ((9,), BF16, FP32), ((9,), BF16, None), ((9,), None, BF16)]
        shards, sampling = to_encode(kernel, formats), Sampling(pattern, 3)
        (head,), (tail, *others) = (
            plan_spans(own, rate, bits)[0].parts for own in ({0: (301,)}, {0: (99,)} | dict.fromkeys(range(1, 5), (9,)))
        )
        bucket = Bucket((head, tail._replace(start=301), *others))
        assert_encodes_as_in_fp32(
            kernel, bucket, shards, lambda *own, b=bucket, s=sampling: kernel.encode_spans(b, *own, s, 0.9, 0.7)
        )


def assert_updates_as_in_fp32(kernel, trial, dtype, guesses):
    """Blocks, spans and a local step. Guesses add up over the three, and are then taken back."""
    shards, *rest = trial.inputs(kernel.device)
    for number, shard in shards.items():
        shard.weight, shard.gradient = stored(kernel, shard.weight, dtype), stored(kernel, shard.gradient, BF16)
        shard.dither = Dither.of("weight", trial.seed, number).after(trial.seed << 31)
        shard.moves = torch.zeros_like(shard.weight, dtype=torch.int8) if guesses else None
    first = [shard.weight.clone() for shard in shards.values()]
    for step in trial.steps(kernel, *rest):
        wide, before = {}, [(exact(own.weight), guesses and exact(own.moves)) for own in shards.values()]
        for number, shard in shards.items():
            weight, gradient, *moments = (t.to(FP32, copy=True) for t in (shard.weight, shard.gradient, *shard.moments))
            wide[number] = replace(shard, weight=weight, gradient=gradient, moments=moments, moves=None)
        step(shards)
        step(wide)
        for shard, other, (weight, moves) in zip(shards.values(), wide.values(), before, strict=True):
            noise = reference.noise(*shard.dither, weight.shape) if dtype == BF16 else 0.5
            if guesses:
                weight, moves = reference.moved(weight, exact(other.weight), moves, noise)
                np.testing.assert_array_equal(exact(shard.moves), moves, str(trial))
            else:
                weight = reference.at_random(exact(other.weight), noise)
            np.testing.assert_array_equal(exact(shard.weight), weight, str(trial))
            assert all(map(same_bits, shard.moments, other.moments)), trial
    kernel.check_applied()
    for shard, weight in zip(shards.values(), first, strict=True) if guesses else ():
        take_back(shard.weight, shard.moves)
        assert same_bits(shard.weight, weight), trial


def weights_are_rounded_or_moved_as_the_reference_says(kernel):
    for trial, dtype, guesses in [
        (Trial([(64, 64)], topk=8, replicas=1, rule=RULES["sign"], seed=1), BF16, False),
        (Trial([(64, 64)], topk=64, replicas=1, dct=False), FP32, True),
        (Trial([(3, 66), (9,)], replicas=1, merge=Merge.ALL, rule=RULES["adamw"], seed=3), BF16, True),
        (Trial([(5, 7)], 128, 4096, replicas=1, rule=ALL_RULES[-2], size=1e-38, seed=4), BF16, False),
    ]:
        assert_updates_as_in_fp32(kernel, trial, dtype, guesses)


def a_weight_that_takes_no_step_keeps_its_bits(kernel):
    """Every seventeenth bf16 number, among them subnormal ones, and then the largest, infinity and NaN."""
    halves = np.concatenate([np.arange(0, 1 << 16, 17), [0x7F7F, 0xFF7F, 0x7F80, 0xFF80, 0x7FC0]])
    weight = torch.from_numpy(halves.astype(np.int16)).view(BF16).to(kernel.device)
    shard = Shard(weight.clone(), None, None, (), RULES["sgd"], RATES, dither=Dither.of(0))
    shard.stay()
    kernel.descend(plan_spans({0: weight.shape})[0], {0: shard})
    numbers = ~weight.isnan()
    assert same_bits(shard.weight[numbers], weight[numbers]) and shard.weight[~numbers].isnan().all()


def one_bad_entry_is_found_in_either_format(kernel):
    gradients = [
        stored(kernel, np.full(size, -(2.0**46 - 2.0**38)), dtype) for size, dtype in [(3, FP32), (33_001, BF16)]
    ]
    assert kernel.all_finite(gradients)
    for position, bad in [(0, float("inf")), (32_767, -(2.0**46)), (-1, float("nan"))]:
        gradients[1][position] = bad
        assert not kernel.all_finite(gradients) and kernel.all_finite([gradients[1][1:32_767]])
        gradients[1][position] = 0


def a_streamed_momentum_gets_the_same_bits(kernel):
    """A stack's full and cut blocks alternate in its momentum, and go in different slices."""
    formats = [((2, 20, 16), BF16, BF16), ((33, 16), None, BF16), ((7,), FP32, FP32)]
    shapes = {number: own[0] for number, own in enumerate(formats)}
    (blocks,), (spans,) = plan_blocks(shapes, Block(16, 16, 3, 1), 3, 256), plan_spans(shapes | {0: (320,)}, 0.1, 1)
    spans = Bucket((*spans.parts, spans.parts[0]._replace(start=320)))
    for bucket, encode in [
        (blocks, lambda *own: kernel.encode_blocks(*own, False, 0.9, 0.7)),
        (spans, lambda *own: kernel.encode_spans(*own, Sampling(RANDOM, 1), 0.9, 0.7)),
    ]:
        ours, expected = (to_encode(kernel, formats) for _ in range(2))
        for shard in ours.values() if kernel.device.type == "cuda" else ():
            shard.momentum = shard.momentum.cpu().pin_memory()
        payloads = [wire.new_payload(bucket.payload_bytes, kernel.device) for _ in range(2)]
        encode(bucket, expected, payloads[0])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(streaming, "SLICE_ENTRIES", 600)
            streaming.encode_in_slices(encode, bucket, ours, payloads[1])
        assert same_bits(*payloads)
        assert all(same_bits(ours[number].momentum, expected[number].momentum) for number in shapes)


CASES = [
    blocks_round_their_momentum_once,
    spans_round_their_momentum_once,
    weights_are_rounded_or_moved_as_the_reference_says,
    a_weight_that_takes_no_step_keeps_its_bits,
    one_bad_entry_is_found_in_either_format,
    a_streamed_momentum_gets_the_same_bits,
]
