"""What a method keeps for the trainable weights, in memory and on disk."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..compression.tiling import marked_rows
from ..compression.update_rules import RULES
from ..config.memory_choices import MEMORY_CHOICES, MemoryChoice
from ..config.settings import is_adapter, takes_local_steps
from ..optimizer.state.state_kinds import chunk_of, state_shape
from ..replicators import build_replicator
from .payloads import Layout, entries_in, payloads_of, segments
from .shapes import Model


class Sizes(NamedTuple):
    """Of one process. The formats of its gradient and momentum are still open, so those are counted in entries."""

    entries: int
    """Of its shard of the trainable weights, and so of their gradient."""
    momentum_entries: int
    weight_bytes: int
    state_bytes: int
    """Of the rest of the optimizer's state."""
    step_bytes: int
    """What a step holds for a moment, beside the weights."""
    payload_bytes: int
    """Those in flight, which lie on the host."""
    merging_bytes: int
    """Its share of the error memory that its node keeps on the host, if payloads are merged in stages."""
    guess_bytes: tuple[int, int]
    """What looking ahead keeps to take its guess back: if the passes run in fp32, and if they run in bf16."""
    saved_bytes: int
    """One checkpoint of its node, without the momentum and the guess."""
    saved_guess_bytes: tuple[int, int]
    saved_momentum_entries: int
    shared_bytes: int
    """The state that all replicas share, which a joiner copies."""

    def held_bytes(self, choice: MemoryChoice = MEMORY_CHOICES["fp32"]) -> int:
        """Give what it holds in every step, wherever that lies."""
        return self.weight_bytes + self.gradient_bytes(choice) + self.momentum_bytes(choice) + self.state_bytes

    def total_bytes(self, choice: MemoryChoice = MEMORY_CHOICES["fp32"], is_narrow: bool = False) -> int:
        """Give what it holds amid a step. `is_narrow` says whether the passes run in bf16."""
        return self.held_bytes(choice) + self.guess_bytes[is_narrow] + self.step_bytes + self.payload_bytes

    def gradient_bytes(self, choice: MemoryChoice) -> int:
        return self.entries * _width(choice)

    def momentum_bytes(self, choice: MemoryChoice) -> int:
        return self.momentum_entries * _width(choice)

    def disk_bytes(self, choice: MemoryChoice = MEMORY_CHOICES["fp32"], is_narrow: bool = False) -> int:
        return self.saved_bytes + self.saved_guess_bytes[is_narrow] + self.saved_momentum_entries * _width(choice)


NO_SIZES = Sizes(0, 0, 0, 0, 0, 0, 0, (0, 0), 0, (0, 0), 0, 0)


def _width(choice: MemoryChoice) -> int:
    return 2 if choice.is_narrow else 4


def sizes_under(model: Model, settings: Mapping[str, Any], layout: Layout) -> Sizes:
    """Give them for resolved `settings`."""
    if not model.trained:
        return NO_SIZES
    replicator, delay, (nodes, shards, *_) = build_replicator(settings), settings["delay"], layout
    local, muon, numbers = takes_local_steps(settings), settings["update"] == "muon", range(len(model.shapes))
    exchanges, width = payloads_of(model.shapes, settings, layout), settings["weight_bits"] // 8
    # In bytes per weight. Muon keeps a velocity for a hidden matrix, and with local steps AdamW's two for the rest.
    hidden, looks_ahead = model.hidden_share, settings.get("look_ahead", False)
    moments = 4 * (
        (2 - hidden if local else settings["replicator"] == "full") if muon else len(RULES[settings["update"]].moments)
    )
    shared = width + (4 * bool(settings["outer_momentum"]) if local else moments)
    private = (moments + width) * local
    guess = (0, 0)
    if looks_ahead and not local:
        guess = (width, width) if is_adapter(model.shapes) else (1 if width == 2 else width, 1)
    # The distance from the anchor, or Muon's input.
    passing = 4 * max(local / len(exchanges), muon * hidden)
    buffers = 0
    for each in exchanges:
        travelling = 1 + delay // settings["sync_every"]  # the next has left before the oldest is applied
        held = sum(each.sent_bytes) * travelling if delay else sum(each.sent_bytes[: each.in_flight])
        buffers = max(buffers, held * (1 if each.summed else 5 if each.in_stages else 1 + nodes))
    entries = entries_in(segments(model.shapes, numbers, 1, 0, shards))
    owned = segments(model.shapes, numbers, settings.get("chunk", 1), 0, shards)
    scales = [state_shape("scales", model.shapes[max(n, ~n)], own, own, chunk_of(settings)) for n, own in owned.items()]
    scale_bytes = 4 * sum(map(math.prod, scales)) * settings.get("grad_scaling", 0)
    marks = 4 * sum(marked_rows(shape)[0] for shape in model.shapes) / shards * (1 + local)
    errors = ("chunk" in settings) * exchanges[0].in_stages / nodes
    in_flight = math.ceil(delay * len(exchanges) / settings["sync_every"]) / len(exchanges)
    pending = in_flight + (in_flight if local else max(delay - 1, 0)) * looks_ahead
    saved = shared + private + scale_bytes / max(entries_in(owned), 1) + 4 * (errors + pending)
    return Sizes(
        entries,
        entries_in(owned) * replicator.keeps_momentum,
        entries * width,
        int(entries * (shared - width + private) + scale_bytes + marks),
        int(entries * passing),
        buffers,
        int(4 * entries * errors),
        (entries * guess[0], entries * guess[1]),
        int(model.trained * saved),
        (model.trained * guess[0], model.trained * guess[1]),
        model.trained * replicator.keeps_momentum,
        int(model.trained * shared),
    )
