"""What a script keeps beside its optimizer, and a node that joins must take over."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from ...distributed.channel import Channel
from ...distributed.sigterm import Sigterm


class ScriptState:
    """That of a plain loop. Its counters are out of reach, so a node that joins goes on from its own place in it."""

    is_whole = False
    """Whether a node that adopts it stands where the others do. Then the owner also calls `pass_boundary`."""
    rows: int | None = None
    """This node's, in the present step."""
    loaders: Any = None
    """The data that it trains on. Unless an owner sets its own, all loaders of this process, once it has made one."""

    def __init__(self, optimizer: Callable[[], Any]) -> None:
        self._optimizer, self.sigterm = optimizer, Sigterm()
        self.scaler: Any = None
        """That of the accelerator which has prepared the optimizer."""
        self._schedulers: list[Any] | None = None

    def knows_batches(self) -> bool:
        """Whether the present step's batches have come from a loader, whose rows can then be dealt among the nodes."""
        return self.is_whole or bool(self.loaders and self.loaders.are_read())

    def begin_step(self) -> None:
        if self.loaders and not self.is_whole:
            self.rows = self.loaders.begin_step()

    def wants_meeting(self, step: int) -> bool:
        """Whether the members are to call `meet` soon, though none has come or gone."""
        return bool(self.loaders and self.loaders.wants_meeting(step))

    def meet(self, everyone: Channel, step: int, untaken: Mapping[str, int]) -> None:
        """On every process of every member, between two steps. `untaken` are the steps that gone nodes never began."""
        if everyone.least(self.loaders is not None):  # a script may make a loader on its main process alone
            self.loaders.meet(everyone, step, untaken)

    def place(self) -> Any:
        """In the data. It goes with a snapshot."""
        return self.loaders and self.loaders.places()

    def draw_near(self, place: Any) -> None:
        """On every process of a node that has loaded a snapshot."""
        if self.loaders:
            self.loaders.draw_near(place)

    def pass_step(self) -> None:
        """It has replayed one."""
        if self.loaders:
            self.loaders.pass_step()

    def values(self) -> Any:
        """On every process of every member."""
        own = {"place": self.place(), "scaler": self.scaler and self.scaler.state_dict()}
        return own | {"schedulers": [each.state_dict() for each in self._found()]}

    def adopt(self, values: Any) -> None:
        """On every process of a node that is about to be a member."""
        for scheduler, state in zip(self._found(), values["schedulers"], strict=False):
            scheduler.load_state_dict(state)
        if self.loaders:
            self.loaders.go_to(values["place"])
        if self.scaler:
            self.scaler.load_state_dict(values["scaler"])

    def refusal(self) -> str | None:
        """Why no node can join."""
        return None

    def save(self) -> None:
        """Before the run stops or pauses. A plain loop saves only when it chooses to."""

    def _found(self) -> list[Any]:
        """Nothing leads from an optimizer to its schedulers, so this searches all objects."""
        if self._schedulers is None:
            found = [each for each in gc.get_objects() if issubclass(type(each), lr_scheduler.LRScheduler)]
            found = [each for each in found if _unwrapped(getattr(each, "optimizer", None)) is self._optimizer()]
            lists = (own for each in found for own in vars(each).values() if isinstance(own, list | tuple))
            parts = {id(part) for own in lists for part in own}  # whose state is in that of the whole
            self._schedulers = sorted((s for s in found if id(s) not in parts), key=lambda each: type(each).__name__)
        return self._schedulers


def _unwrapped(optimizer: Any) -> Optimizer | None:
    return getattr(optimizer, "optimizer", optimizer)
