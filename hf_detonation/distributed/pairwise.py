"""Messages between pairs of a gloo group, which use a link in both directions at once.

gloo sends a message only once its receiver has asked for it. Its collectives send first and ask afterwards, so the last
member to arrive queues its requests behind its own data, and the others wait for those. Here all requests go first.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_TAG, _UNUSED_TAG = 1, 0
_GLANCE_SECONDS = 0.05
# A group's later messages would wait for ever behind one that was freed on its way, as when a script loads a state.
_UNFINISHED: WeakKeyDictionary[Any, deque["Pairwise"]] = WeakKeyDictionary()
_TIMEOUTS: WeakKeyDictionary[Any, timedelta] = WeakKeyDictionary()
_LOCK = threading.Lock()


def set_timeout(group: Any, seconds: float) -> None:
    """gloo changes it for collectives alone: a single message would keep the one that the group was made with."""
    _TIMEOUTS[group] = timedelta(seconds=seconds)
    group.set_timeout(_TIMEOUTS[group])


class Pairwise:
    """Stands where a `torch.distributed.Work` would. All members must start these in the same order."""

    def __init__(self, group: Any, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Both have a tensor on the host for each member."""
        own, size = group.rank(), group.size()
        incoming[own].copy_(outgoing[own])
        self._works = [
            posted(operation, tensors[peer], peer, _TAG)
            for operation, tensors, direction in ((group.recv, incoming, -1), (group.send, outgoing, 1))
            for peer in ((own + direction * gap) % size for gap in range(1, size))
        ]
        self._works.sort(key=lambda work: not isinstance(work, _Failed))
        self._error: RuntimeError | None = None
        self._lock = threading.Lock()
        self._watcher: threading.Thread | None = None
        self._timeout = [_TIMEOUTS[group]] if group in _TIMEOUTS else []
        with _LOCK:
            self._unfinished = _UNFINISHED.setdefault(group, deque())
            self._unfinished.append(self)

    def is_completed(self) -> bool:
        """gloo tells that of a single message only to one who waits for it."""
        if self._works and self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, name="hf_detonation arrival", daemon=True)
            self._watcher.start()
            self._watcher.join(_GLANCE_SECONDS)
        return not self._works or self._error is not None

    def wait(self) -> None:
        with self._lock:
            while self._works and self._error is None:
                try:
                    self._works[0].wait(*self._timeout)
                    del self._works[0]
                except RuntimeError as error:
                    self._error = error
        with _LOCK:  # messages keep their order, so the earlier ones have ended too
            while self in self._unfinished:
                self._unfinished.popleft()
        if self._error is not None:
            raise self._error

    def _watch(self) -> None:
        with suppress(RuntimeError):
            self.wait()


class _Failed:
    def __init__(self, error: RuntimeError) -> None:
        self._error = error

    def wait(self, *timeout: timedelta) -> None:
        raise self._error


def posted(operation: Callable[..., Any], tensor: Tensor, peer: int, tag: int) -> Any:
    """On a closed connection gloo fails at once. The error is wanted where the message is waited for."""
    try:
        return operation([tensor], peer, tag)
    except RuntimeError as error:
        return _Failed(error)


def break_off(group: Any) -> None:
    """Wake every thread that waits in `group`. gloo has no abort, but a timeout closes all of its connections."""
    for peer in range(group.size()):
        with suppress(RuntimeError):
            if peer != group.rank():
                unsent = torch.empty(1, dtype=torch.uint8, device="cpu")
                group.recv([unsent], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
