"""Keeps weights without a gradient where they are. Compression would spread their neighbours' steps over them.

A row is marked once any replica has had a gradient in it that was not zero. Until then its direction counts as zero.
A tensor is idle in an exchange if no replica had a gradient for it, and then takes no step at all, as in torch.

Each replica's notes ride in the first payload of an exchange: a bit per tensor, and one for each row that is not marked
yet. So the rows cost nothing once they are marked. Where the link adds payloads up, the values are exact and zeros stay
zero, so the notes are only a float per tensor.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compression.kernels.contract import Shards
from ..compression.tiling import marked_rows
from ..distributed.parameters import local
from .trained_params import TrainedParam

Rows = Mapping[int, np.ndarray]
"""By the number of their parameter, the indices of some rows of its shard."""


class News(NamedTuple):
    """What the notes of all replicas say together."""

    idle: list[int]
    marked: Rows


class Marks:
    def __init__(self, params: Mapping[int, TrainedParam], summed: bool) -> None:
        self._params, self._summed = params, summed
        self.unmarked: Rows = {}
        """Equal on all replicas. It is replaced and never changed, so an exchange can keep the one it began with."""
        self._find_unmarked([number for number, param in params.items() if "marks" in param.state])

    def write(self, present: Collection[int], gradients: Mapping[int, Tensor | None]) -> np.ndarray:
        """This replica's notes, as bytes."""
        flags = np.array([number in present for number in self._params])
        if self._summed:
            return flags.astype(np.float32).view(np.uint8)
        found = [flags]
        rows = [self.nonzero_rows(number, gradients[number]) for number in self.unmarked]
        if rows:
            on_host = torch.cat(rows).cpu().split([len(own) for own in rows])
            found += [own.numpy()[indices] for own, indices in zip(on_host, self.unmarked.values(), strict=True)]
        notes = np.packbits(np.concatenate(found), bitorder="little")
        return np.pad(notes, (0, -len(notes) % 4))

    def read(self, notes: np.ndarray, asked: Rows) -> News:
        """`notes` has a row per replica, or is their sum. `asked` is `unmarked` as it was when they were written."""
        bits = (
            notes[0].view(np.float32) if self._summed else np.unpackbits(np.bitwise_or.reduce(notes), bitorder="little")
        )
        flags, *rows = np.split(bits != 0, np.cumsum([len(self._params), *map(len, asked.values())]))
        marked = {
            number: indices[own] for (number, indices), own in zip(asked.items(), rows, strict=False) if own.any()
        }
        return News([number for number, flag in zip(self._params, flags, strict=True) if not flag], marked)

    def take(self, news: News, shards: Shards) -> None:
        """Mark the new rows, and tell `shards` what stays put."""
        for number, rows in news.marked.items():
            self._params[number].state["marks"][torch.from_numpy(rows)] = 1
        self._find_unmarked(news.marked)
        self.show(shards)
        for number in news.idle:
            shards[number].stay()

    def show(self, shards: Shards) -> None:
        for number in self.unmarked:
            shards[number].marks = self._params[number].state["marks"]

    def nonzero_rows(self, number: int, gradient: Tensor | None) -> Tensor:
        marks = self._params[number].state["marks"]
        if gradient is None:
            return torch.zeros_like(marks, dtype=torch.bool)
        least, most = gradient.view(len(marks), -1).aminmax(dim=1)
        return (least != 0) | (most != 0)

    def _find_unmarked(self, numbers: Collection[int]) -> None:
        unmarked = dict(self.unmarked)
        for number in numbers:
            param = self._params[number]
            has_entries = marked_rows(local(param.tensor).shape)[1] > 0
            unmarked[number] = np.flatnonzero((param.state["marks"].cpu().numpy() == 0) & has_entries)
        self.unmarked = {number: rows for number, rows in sorted(unmarked.items()) if len(rows)}


def notes_bytes(tensors: int, summed: bool) -> int:
    """Once all rows are marked."""
    return 4 * (tensors if summed else -(-tensors // 32))
