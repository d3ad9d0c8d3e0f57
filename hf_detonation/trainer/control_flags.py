"""Makes all processes act when a callback asks only some of them to log, evaluate, save or stop."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl

from ..distributed.topology import Topology

LOG, EVALUATE, SAVE = "should_log", "should_evaluate", "should_save"
STOP_EPOCH, STOP = "should_epoch_stop", "should_training_stop"
_FLAGS = (LOG, EVALUATE, SAVE, STOP_EPOCH, STOP)
# The steps that an answer gets to travel behind.
_LAG = 2


class _Poll(NamedTuple):
    step: int
    epoch: int
    expected: set[str]
    answers: Callable[[], Tensor]


class ControlFlags(TrainerCallback):
    """Wherever Trainer is about to read its flags, every process sends its own to the others, and goes on.

    Only a process whose flags are not the expected ones waits for the answers. If all have the same, they hold at
    once, as in a plain Trainer. Otherwise the expected ones hold, and what some asked for follows `_LAG` steps later.
    It must come after the callbacks that set flags.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._polls: deque[_Poll] = deque()
        self._epochs = 0
        self._held: set[str] = set()
        self._agreed: set[str] = set()
        """Set on all processes at the last poll, and not yet acted on."""

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Nothing is sent between two micro-batches, so a stop waits for the end of the step."""
        self._held |= _flags_of(control) & {STOP, STOP_EPOCH}
        _set(control, _flags_of(control) - self._held)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scheduled = DefaultFlowCallback().on_step_end(args, state, TrainerControl())
        self._agree(control, _flags_of(scheduled), state, catch_up=True)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scheduled = DefaultFlowCallback().on_epoch_end(args, state, TrainerControl())
        self._agree(control, _flags_of(scheduled) | self._agreed, state, catch_up=True)
        self._agreed.discard(STOP_EPOCH)
        self._epochs += 1

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if LOG in self._agreed and "loss" in kwargs["logs"]:  # any other log may be one process's own
            self._agree(control, self._agreed - {LOG}, state)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._agree(control, self._agreed - {LOG, EVALUATE}, state)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._agree(control, self._agreed - {SAVE}, state)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        while self._polls:
            self._polls.popleft().answers()

    def state_dict(self) -> dict[str, Any]:
        """Between two steps, for a node that joins. It waits for the answers that are still travelling."""
        polls = [[*poll[:3], poll.answers()] for poll in self._polls]
        return {"polls": polls, "epochs": self._epochs, "agreed": self._agreed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._polls = deque(_Poll(step, epoch, expected, rows.clone) for step, epoch, expected, rows in state["polls"])
        self._epochs, self._agreed, self._held = state["epochs"], state["agreed"], set()

    def _agree(self, control: Any, expected: set[str], state: Any, catch_up: bool = False) -> None:
        """`expected` must be the same on all processes. With `catch_up`, the earlier wishes that are due come true."""
        own, self._held = _flags_of(control) | self._held, set()
        answers = self._topology.start_gather([name in own for name in _FLAGS])
        self._polls.append(_Poll(state.global_step, self._epochs, expected, answers))
        flags = set(expected)
        if own != expected:
            somewhere, everywhere = _count(self._polls[-1])
            flags = everywhere | (somewhere & expected)
        while catch_up and self._polls and (self._polls[0].step + _LAG <= state.global_step or STOP in flags):
            poll = self._polls.popleft()
            somewhere, everywhere = _count(poll)
            outdated = {STOP_EPOCH} if poll.epoch != self._epochs else set()
            flags |= somewhere - everywhere - poll.expected - outdated
        self._agreed = flags
        _set(control, flags)


def _flags_of(control: Any) -> set[str]:
    return {name for name in _FLAGS if getattr(control, name)}


def _set(control: Any, flags: set[str]) -> None:
    for name in _FLAGS:
        setattr(control, name, name in flags)


def _count(poll: _Poll) -> tuple[set[str], set[str]]:
    """The flags that any process has set, and those that all have."""
    columns = dict(zip(_FLAGS, poll.answers().T.tolist(), strict=True))
    return {name for name in _FLAGS if any(columns[name])}, {name for name in _FLAGS if all(columns[name])}
