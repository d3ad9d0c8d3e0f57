"""A delay of one step that a run takes by itself. Between steps, the model holds the shared weights all the same."""

from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..distributed.parameters import common_device, local, reshard
from .engine import Engine
from .memory import spare_bytes
from .schedules import leading_directions
from .schedules.every_step import EveryStep
from .schedules.look_ahead import bit_sums

# A quarter is added to the anchors or the moves, for the payloads in flight and as a margin.
_MARGIN = 1.25


class Vote(IntEnum):
    """What one process thinks of an automatic delay. The least vote of all counts."""

    AGAINST = 0
    CONTENT = 1
    FOR = 2


class AutomaticDelay:
    """A Trainer reaches this through `controls`. The run's hooks start and end the delay."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._guessing: EveryStep | None = None
        self._sums: dict[Tensor, int] = {}

    @property
    def is_on(self) -> bool:
        return self._engine.progress.automatic_delay

    @property
    def suits_settings(self) -> bool:
        return self._engine.settings.leave_delay_open

    @property
    def is_damped(self) -> bool:
        """Whether a delay would damp the leading directions, and so suit many replicas. Before a plan, it may."""
        return self._engine.schedule is None or leading_directions.covers(self._engine.schedule.params)

    @property
    def would_split_buffers(self) -> bool:
        """Whether buffers travel beside the payloads, so that under a delay each node would see its own."""
        return self._engine.buffers.are_travelling

    def has_room(self) -> bool:
        """Tell whether what a guess keeps fits beside the passes that this process has run so far."""
        trained, replica = self._engine.trained, self._engine.topology and self._engine.topology.replica
        device = common_device(trained)
        sharing = replica.size if replica and device.type == "cpu" else 1
        both = zip(map(local, trained), self._engine.shared_weights.guess.chosen(trained), strict=True)
        kept = sum(each.numel() if moves else each.nbytes for each, moves in both)
        return _MARGIN * sharing * kept <= spare_bytes(device)

    @torch.no_grad()
    def look_ahead(self) -> None:
        """Put the guess into the model until `end_passes`. A collective of the node."""
        engine, schedule = self._engine, self._engine.schedule
        pending = engine.progress.pending  # a loaded exchange lacks this replica's own payload
        if pending and pending[0].sending and isinstance(schedule, EveryStep) and engine.is_planned:
            self._reshard()
            schedule.look_ahead()
            self._guessing = schedule
            self.watch()

    @torch.no_grad()
    def watch(self) -> None:
        """Have `end_passes` look for edits of the weights that hold no guess."""
        self._sums = self._sum_weights() if self._engine.is_planned else {}

    @torch.no_grad()
    def end_passes(self) -> bool:
        """Put the shared weights back, and tell whether the passes have edited any. A collective of the node."""
        before, after = self._sums, self._sum_weights() if self._sums else {}
        was_edited = any(own != before.get(weight, own) for weight, own in after.items())
        guessing, self._guessing, self._sums = self._guessing, None, {}
        if guessing is not None and guessing is self._engine.schedule:  # passes may fail, and a state be loaded
            self._reshard()
            was_edited |= guessing.take_back_guess()
        return was_edited

    def forgo_late_update(self) -> None:
        """Have `finish` leave the weights as the script has last seen or set them."""
        if self.is_on:
            self._engine.progress.lrs = [0.0] * len(self._engine.progress.lrs)

    def _sum_weights(self) -> dict[Tensor, int]:
        """Frozen ones count too: a teacher that follows the trained weights would follow each node's own guess."""
        model, trained = self._engine.model, self._engine.trained
        device = common_device(trained)
        frozen = [
            each
            for each in (model.parameters() if model is not None else ())
            if not each.requires_grad and (isinstance(each, DTensor) or type(each) is nn.Parameter)
            if each.is_floating_point() and each.device == device
        ]
        weights = frozen if self._guessing else trained + frozen
        return dict(zip(weights, bit_sums(weights), strict=True))

    def _reshard(self) -> None:
        if self._engine.model is not None:
            reshard(self._engine.model)  # a gathered copy would keep the other weights
