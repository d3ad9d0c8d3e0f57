"""Keeps weights without a gradient where they are. Compression would spread their neighbours' steps over them.

A row is marked once any replica has had a gradient in it that was not zero. Until then its direction counts as zero.
A tensor is idle in an exchange if no replica had a gradient for it, and then takes no step at all, as in torch.

Each replica's notes ride in the first payload of an exchange: a bit per tensor, and then one per row. Where the link
adds payloads up, each bit is a float.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compression.kernels.contract import Shards
from ..distributed.parameters import local
from .trained_params import TrainedParam


class News(NamedTuple):
    """What the notes of all replicas say together."""

    idle: list[int]
    marks: Mapping[int, Tensor]
    """For the parameters that still had unmarked rows."""


class Marks:
    def __init__(self, params: Mapping[int, TrainedParam], summed: bool) -> None:
        self._params, self._summed, self._places, self._bits = params, summed, {}, len(params)
        for number, param in params.items():
            if "marks" in param.state:
                self._places[number] = slice(self._bits, self._bits + len(param.state["marks"]))
                self._bits = self._places[number].stop
        self.nbytes = notes_bytes(self._bits, summed)
        self.unmarked = [
            number
            for number in self._places
            if local(params[number].tensor).numel() and not params[number].state["marks"].all()
        ]
        """The parameters that have such rows. The others cost no work."""

    def write(self, present: Collection[int], gradients: Mapping[int, Tensor | None]) -> np.ndarray:
        """This replica's notes, as bytes."""
        bits = np.ones(self._bits, dtype=bool)
        bits[: len(self._params)] = [number in present for number in self._params]
        if rows := [self.seen(number, gradients[number]) for number in self.unmarked]:
            for number, own in zip(self.unmarked, torch.cat(rows).cpu().split(list(map(len, rows))), strict=True):
                bits[self._places[number]] = own.numpy()
        notes = bits.astype(np.float32).view(np.uint8) if self._summed else np.packbits(bits, bitorder="little")
        return np.pad(notes, (0, self.nbytes - len(notes)))

    def read(self, notes: np.ndarray) -> News:
        """`notes` has a row per replica, or is their sum."""
        if self._summed:
            bits = notes[0].view(np.float32) != 0
        else:
            bits = np.unpackbits(np.bitwise_or.reduce(notes), bitorder="little") != 0
        idle = [number for number, flag in zip(self._params, bits, strict=False) if not flag]
        return News(idle, {number: torch.from_numpy(bits[self._places[number]]) for number in self.unmarked})

    def take(self, news: News, shards: Shards) -> None:
        """Mark the new rows, and tell `shards` what stays put."""
        for number in self.unmarked:
            marks = self._params[number].state["marks"]
            marks.logical_or_(news.marks[number].to(marks.device, non_blocking=True))
        self.unmarked = [number for number in self.unmarked if not news.marks[number].all()]
        self.show(shards)
        for number in news.idle:
            shards[number].stay()

    def show(self, shards: Shards) -> None:
        for number in self.unmarked:
            shards[number].marks = self._params[number].state["marks"]

    def seen(self, number: int, gradient: Tensor | None) -> Tensor:
        """For each row, whether it is marked or has a gradient that is not zero."""
        marked = self._params[number].state["marks"] != 0
        if gradient is None:
            return marked
        least, most = gradient.view(len(marked), -1).aminmax(dim=1)
        return marked | (least != 0) | (most != 0)


def notes_bytes(bits: int, summed: bool) -> int:
    return 4 * (bits if summed else -(-bits // 32))
