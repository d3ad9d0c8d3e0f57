"""The schedule with an exchange in every step."""

import math
import warnings
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...compression.kernels.contract import Shard
from ...compression.rounding import take_back
from ...compression.update_rules import Rates, Rule
from ...config.delay_cost import MOST_REPLICAS_WITH_DELAY, MOST_UNDAMPED_REPLICAS
from ...distributed.parameters import for_kernels, local
from ..model.guess_in_place import GuessInPlace
from ..state.state_kinds import MOVES
from ..trained_params import TrainedParam
from ..updates.updater import Gradients
from . import leading_directions, look_ahead
from .progress import Pending
from .schedule import Outgoing, Schedule

_TOO_MANY_FOR_DELAY = (
    "Among more than {} replicas, this delay may cost much loss: it has not been measured to be cheap there. Leave "
    "delay out, or let `hf-detonation plan` choose settings that hide the link."
)


class EveryStep(Schedule):
    """The gradient goes into the momentum, and the update acts on what the replicas exchange.

    While a replica looks ahead, the model holds its guess of the shared weights' next values. In bf16 training the
    guess is made in place, and lasts only for the passes. Otherwise the shared weights wait as anchors. Under a named
    delay they wait from one step to the next. Under an automatic one they wait only for the passes, so that a script
    which has not asked for a delay finds the shared weights between steps.
    """

    in_place: GuessInPlace
    """The engine sets it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._ahead = [number for number, param in enumerate(self.params) if param.looks_ahead and self.delay]
        self._guessed_at: list[float] | None = None
        """The learning rates behind the guess, if this schedule has made one."""
        self._spare: dict[int, Tensor] = {}
        """The memory of the anchors or moves while there are none. On a CPU, new memory costs several times a copy."""
        self._are_passes_announced = self._owes_guess = False
        is_damped = self._ahead and leading_directions.covers(self.params)
        self._most_replicas = MOST_REPLICAS_WITH_DELAY if is_damped else MOST_UNDAMPED_REPLICAS

    def _accumulate(self, gradients: Gradients, dropped: bool) -> Outgoing:
        present = {number for number, gradient in enumerate(gradients) if gradient is not None}
        self._keep_edits(bool(present and self.progress.pending and not self.progress.automatic_delay))
        if present:
            self._are_passes_announced, self.in_place.is_announced = self.in_place.is_announced, False
        usable = [None if dropped else gradient for gradient in gradients]
        self._observe(0, usable, sends=True)
        leading_directions.damp(self.params, usable, self.weights.replicas, self.replica)
        shards = {number: param.to_encode(usable[number], self.weights) for number, param in enumerate(self.params)}
        for shard in shards.values() if self.weights.rests else ():
            if shard.momentum is not None:  # it would be stale when the node works again
                shard.momentum.zero_()
        return Outgoing(0, shards, present, self.weights)

    def _put_off(self, pending: Pending) -> None:
        if self.link.size > self._most_replicas and not self.progress.automatic_delay:
            warnings.warn(_TOO_MANY_FOR_DELAY.format(self._most_replicas), stacklevel=1)
        super()._put_off(pending)

    def apply(self, sent: Pending | None) -> None:
        super().apply(sent)
        if self._ahead and not self.progress.automatic_delay:
            # A guess that is made as the passes begin need not be taken back first.
            self._owes_guess = self._are_passes_announced and len(self._moving()) == len(self._ahead)
            if self._owes_guess:
                self._drop_guess()
            else:
                self._guess_between_steps()
        self._confirm_uploads()

    def begin_passes(self) -> None:
        """Make the guess that the last step has left for now. A collective of the node."""
        if self._owes_guess:
            self.in_place.reshard()
            self.look_ahead()

    def look_ahead(self) -> None:
        """Put the guess into the model. A collective of the node."""
        self._make_guess(for_passes=True)
        self._note_guesses(self._ahead)
        self._confirm_uploads()

    def take_back_guess(self) -> bool:
        """Put the shared weights into the model, and tell whether it was edited meanwhile. A collective of the node."""
        was_edited = self._keep_edits()
        self._drop_guess()
        return was_edited

    def go_back(self) -> None:
        super().go_back()
        self._guessed_at, self._owes_guess = None, False  # it may rest on an exchange that is given up
        self.in_place.hide()
        for param in self.params:
            param.state.pop(MOVES, None)

    def finish(self) -> None:
        self._keep_edits()
        self._guessed_at, self._owes_guess = None, False
        if self.progress.automatic_delay:  # the script expects what it has frozen to stay
            both = zip(self.progress.lrs, self.params, strict=False)
            self.progress.lrs = [lr * param.tensor.requires_grad for lr, param in both]
        super().finish()
        self._drop_guess()
        self._spare = {}

    def prepare_to_save(self) -> None:
        """A resumed run could not make the guess again, so the state must hold it."""
        self._keep_edits()
        if self._owes_guess:
            self._guess_between_steps()

    def _confirm_uploads(self) -> None:
        for upload in filter(None, (param.upload for param in self.params)):
            upload.confirm()

    def _moving(self) -> set[int]:
        """Give the parameters whose guess is to be made in place."""
        chosen = self.in_place.chosen([self.params[number].tensor for number in self._ahead])
        return set(compress(self._ahead, chosen))

    def _guess_between_steps(self) -> None:
        moved = self._make_guess()
        self._take_back(moved)
        self._note_guesses(number for number in self._ahead if number not in moved)

    def _make_guess(self, for_passes: bool = False) -> set[int]:
        """Give the parameters that it has moved in place. A collective of the node."""
        moving, self._owes_guess = self._moving(), False
        for number in self._ahead:
            param, spare = self.params[number], self._spare.pop(number, None)
            weight, state = local(param.tensor), param.state
            spare = state.pop(MOVES, spare)
            if spare is not None and (spare.dtype == torch.int8) != (number in moving):
                spare = None
            if "anchor" in state:
                weight.copy_(state.pop("anchor") if number in moving else state["anchor"])
            if number in moving:
                state.pop(look_ahead.SUM, None)
                state[MOVES] = param.new_state(MOVES) if spare is None else spare.zero_()
            elif spare is not None and "anchor" not in state:
                state["anchor"] = spare.copy_(weight)
            else:
                param.keep_anchor()
        self._guessed_at = [
            lr * (1.0 if p.rule.signed else self._reach(p, self.weights.replicas)) / self._guess_weight(p)
            for p, lr in zip(self.params, self.progress.lrs, strict=True)
        ]
        try:
            targets = {number: local(self.params[number].tensor) for number in self._ahead}
            self._guess(targets, self._guessed_at, is_last=for_passes or not moving)
        except BaseException:  # the shared weights may still be saved
            self._take_back(moving)
            raise
        self.updater.note_change()
        return moving

    def _take_back(self, numbers: Iterable[int]) -> None:
        for param in (self.params[number] for number in numbers):
            take_back(local(param.tensor), param.state[MOVES])

    def _drop_guess(self) -> None:
        """No weight may hold its moves."""
        self._guessed_at = None
        for number, param in enumerate(self.params):
            param.state.pop(look_ahead.SUM, None)
            if "anchor" in param.state:
                self._spare[number] = param.state.pop("anchor")
                local(param.tensor).copy_(self._spare[number])
            if MOVES in param.state:
                self._spare[number] = param.state.pop(MOVES)
        if self._ahead:
            self.updater.note_change()

    def _apply(self, pending: Pending) -> None:
        # In `finish`, these are the last step's rates: a scheduler may have gone on to zero since.
        with self.updater.updating_shared(self.kernel, self.progress.lrs) as shards:
            self._receive(pending, shards, is_last=not self._ahead)
        self._repair_if_drifted(0)

    def _guess(self, targets: Mapping[int, Tensor], lrs: list[float], is_last: bool = False) -> None:
        """Move `targets` on from the shared weights, as if all replicas had sent alike. A collective of the node."""
        shards, index = {}, max((pending.exchange_index for pending in self.progress.pending), default=0)
        for number, (param, lr) in enumerate(zip(self.params, lrs, strict=True)):
            weight = for_kernels(targets.get(number, local(param.tensor)))
            shard = shards[number] = Shard(weight, None, None, (), Rule(), Rates(0.0, 1.0))
            if number in targets:
                shard.rule, shard.rates, shard.moves = param.rule, Rates(lr * param.gain, 1.0), param.state.get(MOVES)
                shard.dither = param.dither(weight, "guess", index, number)
        for pending in self.progress.pending:
            self._follow_own(pending, shards, is_last and pending is self.progress.pending[-1])
        for number, target in targets.items():
            if shards[number].weight is not target:
                target.copy_(shards[number].weight)

    def _guess_weight(self, param: TrainedParam) -> float:
        """Give the size of this replica's payloads over that of an average one's. Under `sign`, nothing shows it."""
        planned = 1.0 if param.rule.signed else self.weights.planned
        return math.sqrt(planned) if "scales" in param.state else planned

    def _keep_edits(self, must_have_seen_passes: bool = False) -> bool:
        """Let the shared weights take in a script's edits, and tell whether it made any. A collective of the node."""
        if not self._ahead:
            return False
        self.in_place.hide()
        weights = [self.params[number].tensor for number in self._ahead]
        was_edited = self.in_place.agree(weights, self.replica, must_have_seen_passes) | self._keep_edits_in_anchors()
        if was_edited and not self.progress.automatic_delay:  # which ends instead
            look_ahead.warn_of_edits()
        return was_edited

    def _keep_edits_in_anchors(self) -> bool:
        """A script may clamp, prune or load weights. The anchors take the entries that it has set."""
        anchored = [number for number in self._ahead if "anchor" in self.params[number].state]
        if self._guessed_at is None or not anchored:
            return False
        edited = list(compress(anchored, look_ahead.edited([self.params[n] for n in anchored], self.replica)))
        if not edited:
            return False
        guessed = {number: self.params[number].state["anchor"].clone() for number in edited}
        self._guess(guessed, self._guessed_at)
        for number in edited:
            anchor = self.params[number].state["anchor"]
            weight = local(self.params[number].tensor).to(anchor.dtype)
            torch.where(weight == guessed[number], anchor, weight, out=anchor)
        self._note_guesses(edited)
        return True

    def _note_guesses(self, numbers: Iterable[int]) -> None:
        look_ahead.note({self.params[number].tensor: self.params[number].state for number in numbers})
