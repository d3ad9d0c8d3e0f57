"""Carries an exchange of an open run through several rounds, in which what a node sends follows from what it got."""

import threading
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from ..protocol.rounds import Round

MERGED = "merged by"
"""In place of its senders, such an exchange has one name that starts with this."""


class Turn(NamedTuple):
    """This node's share in a round. Both are by node, and leave out the empty messages."""

    bodies: Mapping[str, np.ndarray]
    expected: Mapping[str, int]


class Merged(NamedTuple):
    name: str
    """The same on all nodes."""
    message: np.ndarray
    faults: Mapping[str, str]
    """By node, what was wrong with its messages."""


Stages = Generator[Turn, dict[str, np.ndarray], Merged]
"""Gets the other nodes' committed messages for each turn. All members must take equally many turns."""


class _Passage(NamedTuple):
    stages: Stages
    first: Round
    outcome: "Future[Merged | None]"


class StagedRounds:
    """The n-th rounds of all exchanges have a lane and a thread of their own, so that the exchanges overlap."""

    def __init__(self, start: Callable[[Round, Mapping[str, np.ndarray]], None]) -> None:
        self._start = start
        self._queues: list[SimpleQueue[tuple[_Passage, Round] | None]] = []
        self._threads: list[threading.Thread] = []

    def begin(self, stages: Stages, first: Round) -> "Future[Merged | None]":
        """The result is `None` if this node was put out meanwhile."""
        passage = _Passage(stages, first, Future())
        self._take_turn(passage, next(stages), 0)
        return passage.outcome

    def close(self) -> None:
        for queue, thread in zip(self._queues, self._threads, strict=False):
            queue.put(None)
            thread.join(2)

    def _take_turn(self, passage: _Passage, turn: Turn, number: int) -> None:
        if number == len(self._queues):
            self._queues.append(SimpleQueue())
            # A daemon: a process that fails must not wait for the other nodes as it ends.
            thread = threading.Thread(target=self._keep_going, args=[number], name="hf_detonation stage", daemon=True)
            self._threads.append(thread)
            thread.start()
        round = replace(passage.first, expected=turn.expected, outcome=Future())
        if number:
            round.lane, round.began = f"{round.lane} {number}", time.monotonic()
        self._start(round, turn.bodies)
        self._queues[number].put((passage, round))

    def _keep_going(self, number: int) -> None:
        while waiting := self._queues[number].get():
            self._go_on(*waiting, number)
            del waiting

    def _go_on(self, passage: _Passage, round: Round, number: int) -> None:
        try:
            if (arrived := round.outcome.result()) is None:
                passage.outcome.set_result(None)
            else:
                self._take_turn(passage, passage.stages.send(arrived), number + 1)
        except StopIteration as end:
            passage.outcome.set_result(end.value)
        except Exception as error:
            passage.outcome.set_exception(error)


def is_merged(senders: Mapping[str, object] | list[str]) -> bool:
    return any(each.startswith(MERGED) for each in senders)
