"""Keeps copies of offloaded shards in the device's spare memory, so that most passes need not upload them.

A copy is made amid the optimizer's step, as soon as the kernel has updated its shard, or else by a pass. Two rules
keep it from going stale, whoever writes. It is dropped when anything takes its shard's rows, and it counts only once
it is confirmed that nothing holds them from before. The processes of a node need not agree on any of this.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._upstream import dtensor_internals, torch_internals
from .._upstream.classes import wrap_function
from .._upstream.fsdp_internals import OffloadedParam
from ..distributed.parameters import UPLOADS
from ..optimizer.memory import spare_bytes
from .whole.tensors import Sharded, up_to_date

SHARE_OF_SPARE = 0.5
"""Of the memory that is free at the process's peak, the copies take this much."""
_PIECE_ENTRIES = 1 << 24
_ALL: "weakref.WeakSet[Uploads]" = weakref.WeakSet()


class Uploads:
    """One for a model. Its room follows from measured peaks, and what the process has not done yet runs without any."""

    def __init__(self, device: torch.device, limit: float) -> None:
        """The process may fill `limit` bytes of the device in all."""
        self.device, self._limit = device, limit
        self.driver: Any = torch.get_device_module(device)
        self.stream = self.driver.Stream()
        self.held_bytes, self._room, self._spare = 0, 0.0, math.inf
        self._uploads: list[Upload] = []
        self._seen: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        """For each kind of work, the largest inputs so far: their entries, and their longest side."""
        _ALL.add(self)
        _install()
        torch_internals.before_every_step(self._before_step)

    def follow(self, params: Iterable[OffloadedParam]) -> None:
        """Begin anew with these."""
        self.give_up()
        self._seen.clear()
        self._uploads = [Upload(self, param) for param in params]

    def before_pass(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        with dtensor_internals.unwatched():
            trained = sum(each.shard.requires_grad for each in self._uploads)
            shapes = [each.shape for each in torch_internals.tensors_in((args, kwargs))]
        size = sum(map(math.prod, shapes)), max((side for shape in shapes for side in shape), default=0)
        self._expect((id(module), module.training, torch.is_grad_enabled(), trained, *kwargs), size)
        self.look()

    def look(self) -> None:
        """Around each pass, since a script may reset torch's peak, and another process may take memory."""
        spare = min(spare_bytes(self.device), self._limit - self.driver.max_memory_allocated(self.device))
        self._spare = min(self._spare, spare)
        if _held_bytes() > self._spare:  # it is not known how many of them were there at the peak
            give_up_all()

    def after_backward(self) -> None:
        self.look()
        self._room = SHARE_OF_SPARE * (self._spare + _held_bytes())

    def has_room(self, nbytes: int) -> bool:
        return 0 < nbytes <= self._room - _held_bytes()

    def give_up(self) -> None:
        """Keep nothing until a backward pass has ended."""
        self._room = 0.0
        for each in self._uploads if self.held_bytes else ():
            each.drop()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._expect(id(optimizer), (0, 0))  # that of another model makes its state on the device

    def _expect(self, kind: Hashable, size: tuple[int, int]) -> None:
        if not any(size[0] <= entries and size[1] <= side for entries, side in self._seen[kind]):
            self._seen[kind].append(size)
            give_up_all()


class Upload:
    """One shard's copy, in the type that the passes gather."""

    def __init__(self, owner: Uploads, param: OffloadedParam) -> None:
        self._owner, self._param, self.shard = owner, param, param.sharded_param
        self._copy: Tensor | None = None
        self._arrival: Any = None
        self._is_confirmed = False
        param.kept = UPLOADS[id(self.shard)] = self

    def rows(self) -> Tensor:
        with dtensor_internals.unwatched():
            return dtensor_internals.unseen_rows(up_to_date(self.shard)).detach()

    def start(self, rows: Tensor) -> None:
        self.drop()
        owner, source, dtype = self._owner, self._param.flat, self._param.gathered_dtype
        if not (dtensor_internals.share_memory(rows, source) and self._fits()):
            return
        with owner.driver.stream(owner.stream), torch_internals.outside_inference_mode():
            copy = torch.empty(len(source), dtype=dtype, device=owner.device)
            for piece, values in zip(copy.split(_PIECE_ENTRIES), source.split(_PIECE_ENTRIES), strict=True):
                piece.copy_(values.to(owner.device, non_blocking=True))  # in one call, the host would narrow it
        self._copy, self._arrival = copy, owner.stream.record_event()
        owner.held_bytes += copy.nbytes

    def confirm(self) -> None:
        self._is_confirmed = self._copy is not None and self._is_private()
        if not self._is_confirmed:
            self.drop()

    def drop(self) -> None:
        copy, self._copy, self._is_confirmed = self._copy, None, False
        self._owner.held_bytes -= 0 if copy is None else copy.nbytes

    def give_up(self) -> None:
        self._owner.give_up()

    def fill(self) -> None:
        if not self.is_ready():
            self.drop()
            if self._fits() and self._is_private():
                self.start(self._param.flat)
                self.confirm()

    def is_ready(self) -> bool:
        copy, param = self._copy, self._param
        is_for_param = copy is not None and copy.dtype == param.gathered_dtype and param.sharded_param is self.shard
        return is_for_param and self._is_confirmed

    def take(self) -> Tensor | None:
        if (copy := self._copy) is None or not self.is_ready():
            return None
        stream = self._owner.driver.current_stream()
        stream.wait_event(self._arrival)
        if copy.is_cuda:  # it may be dropped before this stream has read it
            copy.record_stream(stream)
        return copy

    def _fits(self) -> bool:
        return self._owner.has_room(len(self._param.flat) * self._param.gathered_dtype.itemsize)

    def _is_private(self) -> bool:
        return isinstance(self.shard, Sharded) and self._param.is_private()


def give_up_all() -> None:
    """Ahead of work that may need any amount of the device's memory."""
    for each in _ALL:
        each.give_up()


def _held_bytes() -> int:
    return sum(each.held_bytes for each in _ALL)


def _on_rows_taken(shard: Tensor) -> None:
    if upload := UPLOADS.get(id(shard)):
        upload.drop()


def _empty_cache(original: Callable[[], None]) -> None:
    give_up_all()
    original()


@cache
def _install() -> None:
    dtensor_internals.watch_rows(Sharded, _on_rows_taken)
    wrap_function("torch.cuda", "empty_cache", _empty_cache)
    wrap_function("torch.accelerator", "empty_cache", _empty_cache)
