"""Finds a process of a plain loop that has skipped a step, before the others wait for it in vain.

Ahead of a collective, each process says where it stands. A replica hears its own processes at once. What the other
replicas say travels ahead of the payloads, and is read only when the link is waited for anyway.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .channel import Transfer
from .topology import Topology


class Place(IntEnum):
    """From `STEP` on, the other replicas take part."""

    FORWARD = 0
    BACKWARD = 1
    CLIPPING = 2
    STEP = 3
    FINISH = 4
    SAVE = 5
    MEETING = 6


_WHERE = (
    *("starts a forward pass", "starts a backward pass", "clips gradients", "starts a step", "calls finish()"),
    *("calls save_state()", "calls the accelerator's gather, reduce or wait_for_everyone"),
)


class Answer(NamedTuple):
    rank: int
    place: int
    steps: int
    loader: int
    """The prepared loader that gave the last batch, counted from 1; 0 if none has."""
    batch: int
    """That batch's number in its epoch."""
    batches: int
    """All that this loader has given."""
    drawn: int
    backward_passes: int
    """With the batches `drawn`, since the last step."""
    discards: int
    """How often, since the last step, `zero_grad` has thrown away what those computed."""

    def fits(self, other: "Answer") -> bool:
        """Replicas may accumulate over unequal numbers of backward passes, and may step with an emptied gradient."""
        if (self.place, self.steps) != (other.place, other.steps):
            return False
        left_out = self.drawn - self.backward_passes != other.drawn - other.backward_passes
        other_batch = self.loader == other.loader and self.batch != other.batch and left_out
        discarded = self.discards != other.discards and self.backward_passes != other.backward_passes
        return self.place != Place.STEP or not (other_batch or discarded)

    def __str__(self) -> str:
        counts = [f"{self.steps} steps", *[f"{self.batches} batches"] * bool(self.loader)]
        lost = f", and has thrown away {self.discards} gradients since the last step" * bool(self.discards)
        return f"rank {self.rank} {_WHERE[self.place]} after {' and '.join(counts)}{lost}"


class RollCall:
    """`topology` must have groups of its own. `before_call` serves the peers that still need this process's shards."""

    def __init__(self, topology: Topology, steps: int = 0, before_call: Callable[[], object] = lambda: None) -> None:
        self._topology, self._steps, self._before_call = topology, steps, before_call
        self._drawn = self._backward_passes = self._discards = 0
        self._has_gradient = False
        self._finish: Transfer | None = None
        self._batch = 0, 0, 0
        self._travelling: deque[Transfer] = deque()
        self.finishes_alone = False
        """Whether this node of an open run has called `finish` while others go on."""

    def note_batch(self, loader: int, batch: int, batches: int) -> None:
        self._batch, self._drawn = (loader, batch, batches), self._drawn + 1

    def note_backward(self) -> None:
        self._backward_passes, self._has_gradient = self._backward_passes + 1, True

    def note_zero_grad(self) -> None:
        self._discards, self._has_gradient = self._discards + self._has_gradient, False

    def call(self, place: Place) -> None:
        """Waits for this replica alone."""
        self._before_call()
        world, replica = self._topology.world, self._topology.replica
        own = Answer(world.index, place, self._steps, *self._batch, self._drawn, self._backward_passes, self._discards)
        rows = replica.gather_numbers([*own, self._has_bad_news()])
        if any(row[-1] for row in rows):  # it reaches a replica's processes at different times, and all must stop
            self.settle()
        answers = [Answer(*row[:-1]) for row in rows]
        odd = _misfits(answers)
        if odd or place >= Place.STEP:
            told = torch.tensor(odd or answers[:1] * 2, dtype=torch.int64, device="cpu")
            self._travelling.append(self._topology.link.start_gather(told.flatten()))
            self._finish = self._travelling[-1] if place == Place.FINISH else None
        if odd:
            with suppress(RuntimeError):  # the cause is known, whatever has become of the other replicas
                self.settle()
            raise _out_of_step(*odd)
        if place == Place.STEP:
            self._steps, self._has_gradient = self._steps + 1, False
            self._drawn = self._backward_passes = self._discards = 0

    def settle(self, leave: int = 0) -> None:
        """Wait for the other replicas' answers to all calls but the last `leave`."""
        while len(self._travelling) > leave:
            if odd := self._misfits_in(self._travelling.popleft()):
                raise _out_of_step(*odd)

    def _has_bad_news(self) -> bool:
        while self._travelling and self._travelling[0].has_arrived():
            if self._misfits_in(self._travelling[0]):
                return True
            self._travelling.popleft()
        return False

    def _misfits_in(self, transfer: Transfer) -> list[Answer]:
        """Each replica sends two answers, which differ if its own processes do."""
        rows = transfer.wait().view(-1, 2, len(Answer.__annotations__)).tolist()
        pairs = [[Answer(*row) for row in pair] for pair in rows]
        firsts = [first for first, _ in pairs]
        if not self._topology.link.is_fixed and (others := [each for each in firsts if each.place != Place.FINISH]):
            firsts, self.finishes_alone = others, transfer is self._finish
        return next(filter(None, map(_misfits, pairs)), None) or _misfits(firsts)


OF_MODEL: WeakKeyDictionary[nn.Module, RollCall | None] = WeakKeyDictionary()
"""For each prepared model, the roll call that its optimizers join. `None` under a Trainer, which skips no step."""


def _misfits(answers: Sequence[Answer]) -> list[Answer]:
    return next(([answers[0], other] for other in answers if not answers[0].fits(other)), [])


def _out_of_step(*pair: Answer) -> ValueError:
    def lag(each: Answer) -> tuple[int, ...]:
        """The one that has skipped is further on in its data, or has left the step that the other is still in."""
        return -each.steps, not Place.BACKWARD <= each.place <= Place.STEP, each.discards, each.batches

    other, skipper = sorted(pair, key=lag)
    return ValueError(
        f"The processes are out of step, as if rank {skipper.rank} had skipped one: {skipper}, while {other}. Every "
        "process must run each forward pass, backward pass and optimizer.step(). To leave out a bad batch on one, "
        "call optimizer.zero_grad() between its backward pass and its step."
    )
