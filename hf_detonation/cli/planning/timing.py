"""Times compression on this machine, against fused AdamW."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ...compression import inspection, stages, wire
from ...compression.buckets import Bucket, plan_spans
from ...compression.kernels import host_kernel
from ...compression.kernels.contract import Kernel, Shard
from ...compression.update_rules import RULES, Rates
from ...config.settings import resolve, takes_local_steps
from ...optimizer.state.state_kinds import chunk_of, state_shape
from ...optimizer.updates.muon import fastest_dtype
from ...replicators import BucketReplicator, build_replicator

_SAMPLED_REPLICAS = 32


class Work(NamedTuple):
    """Seconds per entry of a shard."""

    exchange: float = 0.0
    """To encode, merge and update."""
    in_stages: float = 0.0
    """The same, if the owners merge."""
    owning: float = 0.0
    """What that costs an owner's host, for its share of the entry."""
    other: float = 0.0
    """What every step does beside that, less what AdamW would."""
    muon: float | None = None
    """Per operation of its matrix products, if that is known."""


def measure_work(given: Mapping[str, Any], nodes: int, kernel: Kernel, device: torch.device) -> Work:
    """On a matrix that is too large for a cache. Merging is timed for up to 32 replicas, and is linear in them."""
    settings, shape = resolve(given), (2048, 2048) if device.type == "cpu" else (8192, 8192)
    replicator, rule = build_replicator(settings), RULES.get(settings["update"], RULES["adamw"])
    weight, gradient, momentum, *moments = (torch.rand(shape, device=device) - 0.5 * (i < 3) for i in range(5))
    rates, own_momentum = Rates(1e-3, 1.0, 0.9, 0.999, 1e-8), momentum.view(-1) if replicator.keeps_momentum else None
    inner = {0: Shard(weight, gradient, own_momentum, moments[: len(rule.moments)], rule, rates)}
    if settings.get("grad_scaling"):
        inner[0].scales = weight.new_zeros(state_shape("scales", shape, shape, shape, chunk_of(settings)))
    weight.grad = gradient
    other = _time(lambda: kernel.all_finite([gradient]), device)
    other -= _time(torch.optim.AdamW([weight], fused=True).step, device)
    outer, local = inner, takes_local_steps(settings)
    if local:
        spans, outer = plan_spans({0: shape}), {0: Shard(weight, gradient, own_momentum, (), RULES["sgd"], rates)}
        for_each = [lambda bucket=bucket: kernel.descend(bucket, inner) for bucket in spans]
        other += sum(_time(descend, device) for descend in for_each)
    timed = [
        _time_bucket(replicator, kernel, b, outer, nodes) for b in replicator.plan({0: shape}, kernel.piece_entries)
    ]
    *exchange, alone = map(sum, zip(*timed, strict=True))
    if settings.get("look_ahead") and local:  # a guess, and taking it back
        other += 2 * alone / settings["sync_every"]
    elif settings.get("look_ahead"):  # a copy of the anchor, and an update for each exchange in flight
        other += _time(lambda: weight.copy_(moments[0]), device) + settings["delay"] * alone
    muon = None
    if settings["update"] == "muon":
        square = weight[: len(weight) // 4, : len(weight) // 4].to(
            fastest_dtype(device.type) if local else weight.dtype
        )
        muon = _time(lambda: square @ square, device) / (2 * len(square) ** 3)
    direct, staged, owning, other = (each / weight.numel() for each in (*exchange, other))
    return Work(direct, staged, owning, other, muon)


def _time_bucket(
    replicator: BucketReplicator, kernel: Kernel, bucket: Any, shards: dict[int, Shard], nodes: int
) -> tuple[float, float, float, float]:
    """The first three of `Work`, and the update from one payload alone."""
    device, rows = shards[0].weight.device, 1 if replicator.summed else min(nodes, _SAMPLED_REPLICAS)
    payloads = torch.stack([wire.new_payload(bucket.payload_bytes, device) for _ in range(rows)])
    # What was sent has left the momentum, so each row has other positions.
    for exchange_index, payload in enumerate(payloads):
        replicator.encode(kernel, bucket, shards, payload, exchange_index)
    on_host = payloads.cpu()
    checksums = _time(lambda: wire.close(on_host[0].clone(), 0, 0, replicator.summed), device)
    encoding = _time(lambda: replicator.encode(kernel, bucket, shards, payloads[0], 0), device)
    one = _time(lambda: replicator.apply(kernel, bucket, shards, payloads[:1], 0, nodes), device)
    if rows == 1:
        return checksums + encoding + one, 0.0, 0.0, one
    many = _time(lambda: replicator.apply(kernel, bucket, shards, payloads, 0, nodes), device)
    direct = checksums * (nodes + 1) + encoding + one + max(0, many - one) * (nodes - 1) / (rows - 1)
    merged = Bucket(tuple(map(stages.as_merged, bucket.parts)))
    replicator.encode(kernel, merged, shards, payload := wire.new_payload(merged.payload_bytes, device), 0)
    staged = (
        6 * checksums + encoding + _time(lambda: replicator.apply(kernel, merged, shards, payload[None], 0, 1), device)
    )
    return direct, staged, _time_owner(replicator, bucket, on_host.numpy()), one


def _time_owner(replicator: BucketReplicator, bucket: Any, payloads: np.ndarray) -> float:
    """With more replicas, it decodes as many records, and has fewer blocks to compress again."""
    assert replicator.merge is not None
    runs = stages.runs_in(run for part in bucket.parts for run in inspection.runs_of(part))
    ranges, trailer = (
        stages.Ranges.of(runs, 0, stages.Seats.full(len(payloads))),
        np.zeros(wire.TRAILER_BYTES, np.uint8),
    )
    parts = np.stack([ranges.cut(own, own[:0], trailer)[: ranges.part_sizes[0]] for own in payloads])
    merger = stages.Merger(host_kernel(1), replicator.merge, {}, "")
    return _time(lambda: merger.merge(ranges, 0, parts), torch.device("cpu"))


def _time(work: Callable[[], Any], device: torch.device) -> float:
    """The median of a few calls."""
    seconds = []
    for _ in range(5):
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
    return sorted(seconds)[2]
