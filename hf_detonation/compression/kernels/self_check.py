"""Compares a back end's kernels with the torch back end, on the device that they are about to train on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import wire
from ..buckets import Block, plan_blocks, plan_spans
from ..tiling import count_blocks
from ..update_rules import RULES, Rates, Rule
from .contract import Kernel, Merge, Sampling, Shard
from .portable import TorchKernel
from .positions import RANDOM, SLICING, STRIDING

# Entries are about 1, where fp32's spacing is 1e-7, and a transform rounds a few dozen times. TF32 errs by 1e-3.
_TOLERANCE = 5e-5
_RATES = Rates(0.5, 0.9, 0.8, 0.9, 0.1, 2)


class _Case(NamedTuple):
    dct: bool
    topk: int
    bits: int
    rule: Rule
    merge: Merge
    """The case that merges by agreement also scales, and has rows that are not marked."""


# Rounding noise must not decide anything. So `sign` and 2-bit values come without the DCT, on whole
# numbers, which also tie.
_CASES = (
    _Case(True, 32, 32, RULES["sgd"], Merge.SENDERS),
    _Case(True, 128, 1, RULES["adamw"], Merge.SENDERS),
    _Case(True, 32, 32, RULES["sgd"], Merge.AGREEMENT),
    _Case(False, 256, 2, Rule(signed=True, nesterov=True), Merge.ALL),
)
# The pattern, the rate and the bits.
_SPAN_CASES = ((RANDOM, 0.375, 2), (STRIDING, 0.4, 4), (SLICING, 1.0, 32))


def self_check(kernel: Kernel, device: torch.device) -> None:
    """Raises at a difference. It compiles every kernel, and leaves the global random generators alone."""
    for check in CHECKS.values():
        check(kernel, device)


def _blocks(kernel: Kernel, device: torch.device) -> float:
    # Twice, more blocks than programs: races show only on a busy device, and when scratch memory is used again.
    busy = getattr(kernel, "programs", 2) + 1
    return max(_check_blocks(kernel, device, case, busy if case.topk == 32 else 1) for case in _CASES)


def _spans(kernel: Kernel, device: torch.device) -> float:
    return max(_check_spans(kernel, device, Sampling(pattern, 5), rate, bits) for pattern, rate, bits in _SPAN_CASES)


def _local_step(kernel: Kernel, device: torch.device) -> float:
    ours, theirs = (_shard(_random((3, 500), 0, device), RULES["adamw"]) for _ in range(2))
    (bucket,) = plan_spans({0: ours.weight.shape})
    kernel.descend(bucket, {0: ours})
    TorchKernel(device).descend(bucket, {0: theirs})
    return _compare("a local step", [ours.weight, *ours.moments], [theirs.weight, *theirs.moments])


def _finite_gradients(kernel: Kernel, device: torch.device) -> float:
    good, bad = (_random((3, 500), 0, device) for _ in range(2))
    bad[-1, -1] = float("nan")
    if not kernel.all_finite([good]) or kernel.all_finite([good, bad]):
        raise RuntimeError("The self-check found a wrong answer about finite gradients")
    return 0.0


# By the kernels that it runs, a check that gives the largest difference, or raises if that is too large.
CHECKS: dict[str, Callable[[Kernel, torch.device], float]] = {
    "encode, apply": _blocks,
    "accumulate, send, receive": _spans,
    "descend": _local_step,
    "scan": _finite_gradients,
}


def _check_blocks(kernel: Kernel, device: torch.device, case: _Case, copies: int) -> float:
    reference = TorchKernel(device)
    # Copies of one block, since among many different ones some would be within rounding of a tie.
    gradients = [_random((64, 64), 1, device).repeat(1, copies), _random((19, 37), 2, device)]
    if not case.dct:
        gradients = [(3 * gradient).round() for gradient in gradients]
    shapes = {number: gradient.shape for number, gradient in enumerate(gradients)}
    (bucket,) = plan_blocks(shapes, Block(64, 64, case.topk, case.bits), case.topk, kernel.piece_entries)
    results = []
    for each in (kernel, reference):
        shards = {number: _shard(gradient, case.rule) for number, gradient in enumerate(gradients)}
        for shard in shards.values() if case.merge == Merge.AGREEMENT else ():
            shard.scales = shard.weight.new_zeros((count_blocks(shard.weight.shape, 64), 129))
            shard.marks = (shard.weight if shard is shards[0] else shard.weight[:, 0]) > 0
        payloads = [wire.new_payload(bucket.payload_bytes, device) for _ in range(2)]
        each.encode_blocks(bucket, shards, payloads[0], case.dct, 0.5, 0.25)
        # A second replica, with some positions in common. Torch writes it, so each back end must read torch's bytes.
        reference.encode_blocks(bucket, shards, payloads[1], case.dct, 0.5, 0.25)
        each.apply_blocks(bucket, shards, torch.stack(payloads), case.dct, case.merge)
        each.check_applied()
        results.append([tensor for own in shards.values() for tensor in (own.weight, own.momentum, *own.moments)])
    return _compare(str(case), *results)


def _check_spans(kernel: Kernel, device: torch.device, sampling: Sampling, rate: float, bits: int) -> float:
    reference = TorchKernel(device)
    # On a GPU, two spans. Whole numbers add up alike in any order, and the 2-bit groups are full, so means are exact.
    gradient = (3 * _random((3 if device.type == "cpu" else 1024, 384), 3, device)).round()
    results = []
    for each in (kernel, reference):
        shards = {0: _shard(gradient, RULES["adamw"])}
        shards[0].marks = gradient[:, 0] > -4
        for bucket in plan_spans({0: gradient.shape}, rate, bits):
            payloads = [wire.new_payload(bucket.payload_bytes, device) for _ in range(2)]
            reference.encode_spans(bucket, {0: _shard(-2 * gradient, Rule())}, payloads[1], sampling, 0.5, 0.25)
            each.encode_spans(bucket, shards, payloads[0], sampling, 0.5, 0.25)
            each.apply_spans(bucket, shards, torch.stack(payloads), sampling, 3)
        each.check_applied()
        results.append([shards[0].weight, shards[0].momentum, *shards[0].moments])
    return _compare(f"spans of {bits} bits", *results)


def _random(shape: tuple[int, int], seed: int, device: torch.device) -> Tensor:
    """From `rand`, whose bits are the same on every processor."""
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    return (4 * uniform - 2).to(device)


def _shard(gradient: Tensor, rule: Rule) -> Shard:
    moments = [torch.ones_like(gradient) for _ in rule.moments]
    return Shard(gradient.clone(), gradient, torch.ones_like(gradient).view(-1), moments, rule, _RATES)


def _compare(what: str, ours: Sequence[Tensor | None], theirs: Sequence[Tensor | None]) -> float:
    largest = 0.0
    for own, expected in zip(ours, theirs, strict=True):
        assert own is not None and expected is not None
        if not (error := (own - expected).abs().max().item()) <= _TOLERANCE:
            raise RuntimeError(f"The self-check found a difference of {error:.2g} from the torch back end in {what}")
        largest = max(largest, error)
    return largest
