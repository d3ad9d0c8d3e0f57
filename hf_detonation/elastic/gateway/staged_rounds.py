"""Carries a bucket that is merged in stages through an open run: each of its turns is a round that is committed."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from ...distributed.link import Merged, Turn, Turns
from ..protocol.rounds import Round


class _Passage(NamedTuple):
    """One bucket on its way through the turns."""

    turns: Turns
    first: Round
    outcome: "Future[Merged | None]"


class StagedRounds:
    """Takes the turns of all buckets. Each turn has a lane and a thread of its own, so that the buckets overlap."""

    def __init__(self, start: Callable[[Round, Mapping[str, np.ndarray]], None]) -> None:
        self._start = start
        self._queues: list[SimpleQueue[tuple[_Passage, Round] | None]] = []
        self._threads: list[threading.Thread] = []

    def begin(self, turns: Turns, first: Round) -> "Future[Merged | None]":
        """Take the first turn in place of the round `first`. The result is `None` if this node is put out meanwhile."""
        passage = _Passage(turns, first, Future())
        self._take_turn(passage, next(turns), 0)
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
        nodes = passage.first.members
        expected = {nodes[member]: nbytes for member, nbytes in turn.expected_bytes.items()}
        round = replace(passage.first, expected=expected, outcome=Future())
        if number:
            round.lane = f"{round.lane} {number}"
        self._start(round, {nodes[member]: body for member, body in turn.bodies.items()})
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
                by_index = {index: arrived[node] for index, node in enumerate(round.members) if node in arrived}
                self._take_turn(passage, passage.turns.send(by_index), number + 1)
        except StopIteration as end:
            passage.outcome.set_result(end.value)
        except Exception as error:
            passage.outcome.set_exception(error)
