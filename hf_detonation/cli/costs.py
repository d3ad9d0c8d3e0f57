"""What a method costs on a cluster, from the shapes of a model: counted bytes and memory, and a model of time.

- Bytes are counted by the code that plans a real run's payloads.
- Memory is a process's shard of the trainable weights, their gradients and the optimizer's state, and the payloads in
  flight.
- Compression is timed on one core or the GPU, against fused AdamW. Merging is timed for up to 32 replicas, and
  extended in a straight line.
- The link carries the bytes with Ethernet's and TCP's headers, and takes a round trip for each two buckets. An
  all-reduce, or a gather of over 128 MB, goes round a ring, with round trips for every node.
- Buckets travel while others are compressed, and a delayed exchange is free until it outlasts its delay.

The model assumes that all nodes are equally fast, that each has the link's whole rate, and that TCP is up to speed.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..compression import wire
from ..compression.buckets import plan_spans
from ..compression.kernels.contract import Kernel, Shard
from ..compression.tiling import Ownership, Shape, marked_rows
from ..compression.update_rules import RULES, Rates
from ..config.settings import resolve, takes_local_steps
from ..distributed.channel import gather_bytes, goes_direct, sum_bytes
from ..optimizer.exchange import IN_FLIGHT
from ..optimizer.marks import notes_bytes
from ..optimizer.schedule import split_evenly
from ..optimizer.state_kinds import chunk_of, needs_marks, state_shape
from ..replicators import BucketReplicator, build_replicator

_FRAME = 1514 / 1448  # an Ethernet frame over the TCP data in it
_CONCURRENT = 2  # the collectives that a gloo group runs at once
_SEGMENT_BYTES = 1 << 20  # gloo's all-reduce moves pieces of this size, two at a time
_SAMPLED_REPLICAS = 32


@dataclass(frozen=True)
class Cluster:
    nodes: int
    shard_size: int
    step_seconds: float
    """Of one node alone, with AdamW."""
    bits_per_second: float
    round_trip_seconds: float


class Work(NamedTuple):
    """Seconds per entry of a shard."""

    exchange: float = 0.0
    """To encode, merge and update."""
    other: float = 0.0
    """What every step does beside that, less what AdamW would."""


class Cost(NamedTuple):
    bytes_per_step: float
    """Sent by a node."""
    memory_bytes: int
    """Of a process: its shard of the trainable weights, their gradients and the state, and the payloads in flight."""
    step_seconds: float


def cost_of(shapes: Sequence[Shape], given: Mapping[str, Any], cluster: Cluster, work: Work) -> Cost:
    settings, nodes, shard_size = resolve(given), cluster.nodes, cluster.shard_size
    replicator, delay, sync_every = build_replicator(settings), settings["delay"], settings["sync_every"]
    fragments = split_evenly([math.prod(shape) for shape in shapes], settings.get("fragments", 1))
    sends = sum_bytes if replicator.summed else gather_bytes
    entries = sum(map(math.prod, _segments(shapes, range(len(shapes)), 1, 0, shard_size).values()))
    step = cluster.step_seconds + max(entries * work.other, -cluster.step_seconds / 2)  # AdamW is never most of a step
    sent, seconds, buffers = 0, step * sync_every, 0
    for fragment in fragments:
        shards = [_segments(shapes, fragment, settings.get("chunk", 1), i, shard_size) for i in range(shard_size)]
        payloads = [[bucket.payload_bytes for bucket in replicator.plan(own, 1 << 18)] for own in shards]
        for index, own in enumerate(payloads):
            rows = sum(marked_rows(shape)[0] for shape in _segments(shapes, fragment, 1, index, shard_size).values())
            own[0] += notes_bytes(len(fragment) + rows * needs_marks(replicator, settings), replicator.summed)
        of_node = 0 if replicator.silent else sum(sends(size, nodes) for own in payloads for size in own)
        computing = work.exchange * max(sum(map(math.prod, own.values())) for own in shards)
        sending = 8 * _FRAME * of_node / cluster.bits_per_second
        trips = _round_trips(payloads[0], nodes, replicator.summed) if of_node else 0
        travelling = sending + trips * cluster.round_trip_seconds
        if delay and sync_every == 1:  # several exchanges may then be in flight, but they share the link
            seconds = max(step + computing, sending, (travelling + computing) / delay)
        elif delay:
            seconds += computing + max(0, travelling - delay * step)
        else:  # all buckets but one are compressed or merged while others travel
            seconds += max(computing, travelling + computing / len(payloads[0]))
        sent += of_node
        held = sum(payloads[0]) * max(1, delay // sync_every) if delay else sum(payloads[0][:IN_FLIGHT])
        copies = 1 + goes_direct(max(payloads[0]), nodes)
        buffers = max(buffers, held * (1 if replicator.summed else 1 + nodes * copies))
    owned = sum(map(math.prod, _segments(shapes, range(len(shapes)), settings.get("chunk", 1), 0, shard_size).values()))
    floats: float = 2 + len(RULES[settings["update"]].moments) + settings.get("look_ahead", False)
    buffers += int(
        4 * owned * (replicator.keeps_momentum + settings.get("grad_scaling", False) * 2 / chunk_of(settings))
    )
    if takes_local_steps(settings):  # the anchor, and its distance from the weights as a round closes
        floats += 1 + bool(settings["outer_momentum"]) + 1 / len(fragments)
    return Cost(sent / sync_every, int(4 * floats * entries) + buffers, seconds / sync_every)


def _segments(shapes: Sequence[Shape], numbers: range, chunk: int, index: int, shards: int) -> dict[int, Shape]:
    """What a process compresses, as in `optimizer/bands.py`."""
    found: dict[int, Shape] = {}
    for number in numbers:
        found[number] = shape = shapes[number]
        if shape:
            own = Ownership.of(shape, chunk, index, shards)
            found[number], found[~number] = ((len(rows), *shape[1:]) for rows in (own.inside, own.straddling))
    return found


def _round_trips(payloads: Sequence[int], nodes: int, summed: bool) -> float:
    """gloo sends a message only once its receiver has asked for it, so each costs a round trip."""
    if summed:
        trips = [(nodes - 1) * max(2, math.ceil(size / _SEGMENT_BYTES / nodes)) for size in payloads]
    else:
        trips = [1 if goes_direct(size, nodes) else nodes - 1 for size in payloads]
    return max(*trips, sum(trips) / _CONCURRENT)


def measure_work(given: Mapping[str, Any], nodes: int, kernel: Kernel, device: torch.device) -> Work:
    """Times this process's kernel on a matrix that is too large for a cache. Merging is linear in the replicas."""
    settings, shape = resolve(given), (2048, 2048) if device.type == "cpu" else (8192, 8192)
    replicator, rule = build_replicator(settings), RULES[settings["update"]]
    weight, gradient, momentum, *moments = (torch.rand(shape, device=device) - 0.5 * (i < 3) for i in range(5))
    rates, own_momentum = Rates(1e-3, 1.0, 0.9, 0.999, 1e-8), momentum.view(-1) if replicator.keeps_momentum else None
    inner = {0: Shard(weight, gradient, own_momentum, moments[: len(rule.moments)], rule, rates)}
    if settings.get("grad_scaling"):
        inner[0].scales = weight.new_zeros(state_shape("scales", shape, shape, shape, chunk_of(settings)))
    weight.grad = gradient
    other = _time(lambda: kernel.all_finite([gradient]), device)
    other -= _time(torch.optim.AdamW([weight], fused=True).step, device)
    outer = inner
    if takes_local_steps(settings):
        spans, outer = plan_spans({0: shape}), {0: Shard(weight, gradient, own_momentum, (), RULES["sgd"], rates)}
        for_each = [lambda bucket=bucket: kernel.descend(bucket, inner) for bucket in spans]
        other += sum(_time(descend, device) for descend in for_each)
    buckets = replicator.plan({0: shape}, kernel.piece_entries)
    exchange, alone = map(sum, zip(*(_time_bucket(replicator, kernel, b, outer, nodes) for b in buckets), strict=True))
    if settings.get("look_ahead"):  # a copy of the anchor, and an update for each exchange in flight
        other += _time(lambda: weight.copy_(moments[0]), device) + settings["delay"] * alone
    return Work(exchange / weight.numel(), other / weight.numel())


def _time_bucket(
    replicator: BucketReplicator, kernel: Kernel, bucket: Any, shards: dict[int, Shard], nodes: int
) -> tuple[float, float]:
    """The whole exchange, and the update from one payload alone."""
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
        return checksums + encoding + one, one
    many = _time(lambda: replicator.apply(kernel, bucket, shards, payloads, 0, nodes), device)
    return checksums * (nodes + 1) + encoding + one + max(0, many - one) * (nodes - 1) / (rows - 1), one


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
