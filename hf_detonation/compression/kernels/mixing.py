"""Finds out whether the nodes' back ends give the same bits, by trying them on the same payloads."""

import warnings
from itertools import product

import numpy as np
import torch

from ...distributed.agreement import checksum
from .. import wire
from ..buckets import Block, plan_blocks, plan_spans
from ..update_rules import RULES, Rates, Rule
from .contract import Kernel, Merge, Sampling, Shard
from .portable import TorchKernel
from .portable.exact import ExactKernel
from .positions import SLICING

_SHAPES = {0: (70, 100), 1: (130,)}
_REPLICAS = 3
_RATES = Rates(0.3, 0.9, 0.8, 0.9, 1e-3, 2)


def signature(kernel: Kernel, device: torch.device) -> str:
    """Back ends with the same one give the same bits."""
    return f"{kernel.name} on {device.type}, {trial(kernel, device)}"


def exact_instead(kernel: Kernel, device: torch.device) -> Kernel:
    warnings.warn(
        f"The nodes' back ends round differently (here, {kernel.name} on {device.type}), so all merge and update with "
        "the exact one. The replicas stay identical, but the optimizer's step is slower.",
        stacklevel=2,
    )
    return ExactKernel(device, kernel)


def trial(kernel: Kernel, device: torch.device) -> int:
    """A checksum of what `kernel` makes of fixed payloads, under each merge and each rule."""
    chance, host = np.random.default_rng(0), TorchKernel(torch.device("cpu"))

    def drawn(rule: Rule, on: torch.device) -> dict[int, Shard]:
        """Small whole numbers, which every host encodes alike."""
        shards = {}
        for number, shape in _SHAPES.items():
            weight, gradient, *moments = torch.from_numpy(chance.integers(-99, 99, (4, *shape))).float().to(on)
            moments = [each.abs() for each in moments[: len(rule.moments)]]
            shards[number] = Shard(weight, gradient, weight.new_zeros(weight.numel()), moments, rule, _RATES)
        return shards

    (blocks,) = plan_blocks(_SHAPES, Block(64, 64, 120, 16), 640, kernel.piece_entries)
    (spans,), everything = plan_spans(_SHAPES), Sampling(SLICING, 0)
    of_blocks, of_spans = (
        torch.stack([wire.new_payload(bucket.payload_bytes, host.device) for _ in range(_REPLICAS)])
        for bucket in (blocks, spans)
    )
    for own_blocks, own_spans in zip(of_blocks, of_spans, strict=True):
        host.encode_blocks(blocks, drawn(Rule(), host.device), own_blocks, False, 0.0, 1.0)
        host.encode_spans(spans, drawn(Rule(), host.device), own_spans, everything, 0.0, 1.0)
    results = []
    for rule, merge in product((RULES["sgd"], RULES["adamw"], Rule(nesterov=True)), Merge):
        shards = drawn(rule, device)
        kernel.apply_blocks(blocks, shards, of_blocks.to(device), True, merge)
        kernel.apply_spans(spans, shards, of_spans.to(device), everything, _REPLICAS)
        kernel.descend(spans, shards)
        results += [shard.weight.flatten() for shard in shards.values()]
    return checksum(torch.cat(results))
