"""Adds every node's figures to the training logs of an open run, so that one node's tracker shows the whole run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from .._upstream.patching import changed
from ..distributed.topology import Topology
from ..membership.figures import FIGURES, OF_NODE

_PREFIX = "nodes/"


class NodeLogs(TrainerCallback):
    """It must come before the callbacks that report."""

    def __init__(self, topology: Topology, names: list[str]) -> None:
        self._topology, self._names = topology, names
        self._everyone: Callable[[], Tensor] | None = None

    def start(self) -> None:
        """Ahead of a training log, on every process. The figures travel beside its losses."""
        self._everyone = self._topology.start_gather([FIGURES.latest.get(name, 0) for name in OF_NODE])

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if self._everyone is None or "loss" not in logs:
            return
        everyone, self._everyone = self._everyone().tolist(), None
        if (left := FIGURES.latest.get("seconds_left")) is not None:
            logs["seconds_left"] = left
        for node, ranks in zip(self._names, self._topology.replica_ranks, strict=True):
            own = dict(zip(OF_NODE, everyone[ranks[0]], strict=True)) | {"processes": len(ranks)}
            logs.update({f"{_PREFIX}{node}/{name}": value for name, value in own.items()})
        state.log_history[-1].update(logs)

    @contextmanager
    def unprinted(self, callbacks: list[Any]) -> Iterator[None]:
        """On the terminal they would drown the loss."""
        with ExitStack() as stack:
            for each in (each for each in callbacks if isinstance(each, PrinterCallback | ProgressCallback)):
                stack.enter_context(changed(each, "on_log", partial(_without_nodes, each.on_log)))
            yield


def _without_nodes(on_log: Callable[..., Any], *args: Any, logs: dict[str, float], **kwargs: Any) -> Any:
    return on_log(*args, logs={name: value for name, value in logs.items() if not name.startswith(_PREFIX)}, **kwargs)
