"""What a method costs on a cluster, from the shapes of a model: counted bytes and memory, and a model of time.

- Bytes are counted by the code that plans a real run's payloads.
- Memory is a process's shard of the trainable weights, their gradients and the optimizer's state, and the payloads in
  flight.
- Two buckets travel at a time, while others are compressed. A delayed exchange is free until it outlasts its delay.

The model assumes that all nodes are equally fast, that each has the link's whole rate, and that TCP is up to speed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ...compression import stages, wire
from ...compression.tiling import Ownership, Shape, marked_rows
from ...compression.update_rules import RULES
from ...config.settings import resolve, takes_local_steps
from ...optimizer.exchange.exchange import IN_FLIGHT
from ...optimizer.exchange.notes import notes_bytes
from ...optimizer.schedules.schedule import split_evenly
from ...optimizer.state.state_kinds import chunk_of, needs_marks, state_shape
from ...replicators import BucketReplicator, build_replicator
from . import transfers
from .shapes import Model
from .timing import Work

_CONCURRENT = 2  # the collectives that a gloo group runs at once
# A node that others copy from lets its payloads go first, but for no more than half of the time.
_LEAST_FOR_JOINING = 0.5
# TCP shares a link unevenly among a node's connections, and an exchange waits for the last. Fitted on 4 to 16 nodes.
_STRAGGLING = 0.15


@dataclass(frozen=True)
class Cluster:
    nodes: int
    shard_size: int
    step_seconds: float
    """Of one node alone, with AdamW."""
    bits_per_second: float
    round_trip_seconds: float


class Cost(NamedTuple):
    bytes_per_step: float
    """Sent by a node, as the log counts them."""
    link_bytes_per_step: float
    """As its network interface does."""
    memory_bytes: int
    """Of a process: its shard of the trainable weights, their gradients and the state, and the payloads in flight."""
    step_seconds: float
    disk_bytes: int
    """Of one checkpoint on one node."""
    join_seconds: float
    """For a new node of an open run to copy the shared state and catch up. Infinite if it never would."""
    in_stages: bool


class _Exchange(NamedTuple):
    """Of one fragment."""

    traffic: list[list[transfers.Traffic]]
    """By process and bucket."""
    entries: int
    """That the busiest process compresses."""
    payload_bytes: list[int]
    """Of the first process's buckets."""
    history_bytes: int
    """What a node that is catching up must get."""
    in_stages: bool


def cost_of(model: Model, given: Mapping[str, Any], cluster: Cluster, work: Work) -> Cost:
    settings, shapes = resolve(given), model.shapes
    delay, sync_every = settings["delay"], settings["sync_every"]
    fragments = split_evenly([math.prod(shape) for shape in shapes], settings.get("fragments", 1))
    exchanges = [_exchange_of(shapes, fragment, settings, cluster) for fragment in fragments]
    entries = _entries(_segments(shapes, range(len(shapes)), 1, 0, cluster.shard_size))
    step = cluster.step_seconds + max(entries * work.other, -cluster.step_seconds / 2)  # AdamW is never most of a step
    if settings["update"] == "muon":
        step += model.muon_operations / cluster.shard_size * (work.muon or 0.0)
    seconds, on_link = step * sync_every, 0.0
    for exchange in exchanges:
        on_link += (link_bytes := sum(each.link_bytes for own in exchange.traffic for each in own))
        sending, buckets = 8 * link_bytes / cluster.bits_per_second, len(exchange.payload_bytes)
        computing = exchange.entries * (work.in_stages if exchange.in_stages else work.exchange)
        owning = exchange.entries * work.owning * exchange.in_stages
        trips = [each.round_trips for each in exchange.traffic[0]]
        # While one bucket waits for an answer, the next one uses the link.
        waiting = (
            max(*trips, sum(trips) / (IN_FLIGHT if exchange.in_stages else _CONCURRENT)) * cluster.round_trip_seconds
        )
        # Owners pass their ranges on at different times, so the link stays busy during the second stage's trip.
        first = (trips[0] - exchange.in_stages) * cluster.round_trip_seconds + owning / buckets
        straggling = _STRAGGLING * sending * (cluster.nodes > 2)
        travelling = max(sending + max(first, straggling), waiting + sending / _CONCURRENT, owning)
        if delay and sync_every == 1:  # several exchanges may then be in flight, but they share the link
            seconds = max(step + computing, sending, owning, (travelling + computing) / delay)
        elif delay:
            seconds += computing + max(0, travelling - delay * step)
        else:  # all buckets but one are compressed or merged while others travel
            seconds += max(computing, travelling + computing / buckets)
    sent = sum(each.payload_bytes for exchange in exchanges for own in exchange.traffic for each in own)
    memory, disk, shared = _sizes(model, settings, cluster, exchanges)
    rate = cluster.bits_per_second / 8
    spare = max(rate - on_link / seconds, _LEAST_FOR_JOINING * rate) - sum(e.history_bytes for e in exchanges) / seconds
    joining, staged = shared / spare if spare > 0 else math.inf, any(each.in_stages for each in exchanges)
    return Cost(sent / sync_every, on_link / sync_every, memory, seconds / sync_every, disk, joining, staged)


def _exchange_of(shapes: Sequence[Shape], fragment: range, settings: Mapping[str, Any], cluster: Cluster) -> _Exchange:
    replicator, nodes, shards = build_replicator(settings), cluster.nodes, cluster.shard_size
    whole = [sum(sizes) for sizes in zip(*_record_bytes(replicator, tuple(shapes[n] for n in fragment)), strict=True)]
    can_stage = replicator.merge is not None and not replicator.summed
    staged = can_stage and stages.stages_pay(whole[0], whole[1], nodes, settings["merge_in_stages"])
    marked = needs_marks(replicator, settings)
    columns = [marked_rows(shapes[n])[1] for n in fragment if marked and len(shapes[n]) > 1]
    traffic, entries, payloads = [], 0, list[int]()
    for index in range(shards):
        own = _segments(shapes, fragment, settings.get("chunk", 1), index, shards)
        rows = sum(marked_rows(shape)[0] for shape in _segments(shapes, fragment, 1, index, shards).values())
        notes = notes_bytes(len(fragment), rows * marked, columns, index, shards, replicator.summed)
        sizes = [
            [wire.payload_bytes(each) + notes * (not bucket) for each in both]
            for bucket, both in enumerate(_record_bytes(replicator, tuple(own.values())))
        ]
        travel = transfers.summed if replicator.summed else transfers.gathered
        traffic.append([transfers.in_stages(a, b, nodes) if staged else travel(a, nodes) for a, b in sizes])
        entries, payloads = max(entries, _entries(own)), payloads or [size for size, _ in sizes]
    if replicator.silent:
        traffic = [[transfers.Traffic(0, 0, 0)]]
    # An open run has no all-reduce, and uses stages in its place.
    merged = stages.stages_pay(whole[0], whole[1], nodes, settings["merge_in_stages"])
    return _Exchange(traffic, entries, payloads, whole[1] if merged else whole[0] * nodes, staged)


@lru_cache(maxsize=8)
def _record_bytes(replicator: BucketReplicator, shapes: tuple[Shape, ...]) -> list[tuple[int, int]]:
    """For each bucket: as it is sent, and merged in stages."""
    return [stages.bytes_of(bucket.parts) for bucket in replicator.plan(dict(enumerate(shapes)), 1 << 18)]


def _sizes(model: Model, settings: Mapping[str, Any], cluster: Cluster, exchanges: Sequence[_Exchange]) -> list[int]:
    """A process's memory, a node's checkpoint, and the state that all replicas share."""
    replicator, delay, nodes = build_replicator(settings), settings["delay"], cluster.nodes
    local, muon, numbers = takes_local_steps(settings), settings["update"] == "muon", range(len(model.shapes))
    # In floats per weight. Muon keeps a velocity for a hidden matrix, and with local steps AdamW's two for the rest.
    hidden = model.hidden_share
    moments = (
        (2 - hidden if local else settings["replicator"] == "full") if muon else len(RULES[settings["update"]].moments)
    )
    shared = 1 + (bool(settings["outer_momentum"]) if local else moments)
    private = moments * local + (local or settings.get("look_ahead", False))
    passing = 1 + max(
        local / len(exchanges), muon * hidden
    )  # the gradient; the distance from the anchor, or Muon's input
    buffers = 0
    for each in exchanges:
        held = (
            sum(each.payload_bytes) * max(1, delay // settings["sync_every"])
            if delay
            else sum(each.payload_bytes[:IN_FLIGHT])
        )
        copies = 5 if each.in_stages else 1 + nodes
        buffers = max(buffers, held * (1 if replicator.summed else copies))
    entries = _entries(_segments(model.shapes, numbers, 1, 0, cluster.shard_size))
    owned = _segments(model.shapes, numbers, settings.get("chunk", 1), 0, cluster.shard_size)
    scales = [state_shape("scales", model.shapes[max(n, ~n)], own, own, chunk_of(settings)) for n, own in owned.items()]
    compressing = _entries(owned) * replicator.keeps_momentum + sum(map(math.prod, scales)) * settings.get(
        "grad_scaling", 0
    )
    marks = sum(marked_rows(shape)[0] for shape in model.shapes) / cluster.shard_size * (1 + local)
    memory = 4 * (entries * (shared + private + passing) + compressing + marks) + buffers
    errors = ("chunk" in settings) * exchanges[0].in_stages / nodes
    in_flight = math.ceil(delay * len(exchanges) / settings["sync_every"]) / len(exchanges)
    pending = in_flight + (in_flight if local else max(delay - 1, 0)) * settings.get("look_ahead", False)
    weights = 4 * sum(map(math.prod, model.shapes))
    return [
        int(memory),
        int(weights * (shared + private + compressing / _entries(owned) + errors + pending)),
        int(weights * shared),
    ]


def _entries(segments: Mapping[int, Shape]) -> int:
    return sum(map(math.prod, segments.values()))


def _segments(shapes: Sequence[Shape], numbers: range, chunk: int, index: int, shards: int) -> dict[int, Shape]:
    """What a process compresses, as in `exchange/bands.py`."""
    found: dict[int, Shape] = {}
    for number in numbers:
        found[number] = shape = shapes[number]
        if shape:
            own = Ownership.of(shape, chunk, index, shards)
            found[number], found[~number] = ((len(rows), *shape[1:]) for rows in (own.inside, own.straddling))
    return found
