"""The largest micro-batch that the data will give, and how many tokens a batch has."""

import copy
import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..fitting.activations import Call
from ..fitting.shapes import Model
from .data_digests import OwnRandom, rows_ahead, twin_of

_READ_ROWS, _KEPT_ROWS, _ROWS_WITHOUT_TEXT = 256, 8, 2
# So many numbers of an image or a recording count as a token, where the model does not say.
_NUMBERS_IN_A_TOKEN = 64


def tokens_of(call: Call, model: Model) -> tuple[int, int]:
    """Give the tokens of a batch with its padding, and those of a row. For other inputs than text they are rough."""
    named = call.args[0] if call.args and isinstance(call.args[0], Mapping) else dict(enumerate(call.args))
    tensors = {str(name): each for name, each in {**named, **call.kwargs}.items() if isinstance(each, Tensor)}
    texts, others = [(0, 0)], [(0, 0)]
    for name, each in tensors.items():
        if each.is_nested or each.ndim < 2 or not each.numel():
            continue
        if not each.is_floating_point():
            texts.append((each.numel(), each.shape[-1]) if each.ndim == 2 else (0, 0))
        elif "mask" not in name:
            patch = "pixel" in name and model.patch_pixels and 3 * model.patch_pixels
            numbers = each.shape[-1] if "embeds" in name else patch or _NUMBERS_IN_A_TOKEN
            row = math.ceil(each.numel() / len(each) / numbers)
            others.append((len(each) * row, row))
    return max(texts)[0] + sum(tokens for tokens, _ in others), max(row for _, row in (*texts, *others))


def largest_batch(dataset: Any, collate: Callable[[Any], Any] | None, rows: int) -> Call | None:
    """Give a batch of so many `rows` that are like the longest of a sample. It changes no random state."""
    longest: list[Any] = []
    # The script's own code runs here, on rows that it has not chosen. If that fails, it does so again in training.
    with suppress(Exception), OwnRandom(0):
        longest = _longest_rows(dataset, min(rows, _KEPT_ROWS))
        batch = _apart(collate)([copy.deepcopy(each) for each in islice(cycle(longest), rows)])
        batch = batch[0] if isinstance(batch, list | tuple) else batch  # the labels follow
        is_guess = isinstance(dataset, Sized) and len(dataset) < rows
        if isinstance(batch, Tensor):
            return Call((batch,), {}, is_guess)
        if any(isinstance(each, Tensor) for each in batch.values()):
            return Call((), dict(batch), is_guess)
    with suppress(LookupError, TypeError):  # a Trainer drops the columns that its collator cannot take
        text = torch.ones((rows, len(longest[0]["input_ids"])), dtype=torch.int64)
        return Call((), {"input_ids": text}, is_guess=True)
    return None


def _longest_rows(dataset: Any, count: int) -> list[Any]:
    """Of a sample. No others are kept, since a row may hold a video."""
    rows: Iterator[Any]
    if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        places = np.random.default_rng(0).choice(len(dataset), min(len(dataset), _READ_ROWS), replace=False)
        rows = map(_apart(dataset).__getitem__, places.tolist())
    else:
        rows = rows_ahead(dataset)
    first = list(islice(rows, _ROWS_WITHOUT_TEXT))
    is_media = isinstance(first[0], Mapping) and not any(str(name).endswith(("ids", "text")) for name in first[0])
    return heapq.nlargest(count, chain(first, islice(rows, 0 if is_media else _READ_ROWS - len(first))), key=_length)


def _apart(reader: Any) -> Any:
    """Give a copy if there can be one, so that the original's own counters and generators stay as they are."""
    twin = twin_of(reader, 0)
    return reader if twin is None else twin


def _length(row: Any) -> int:
    """Rows are compared by their tokens, or if they have none by their letters."""
    cells = row if isinstance(row, Mapping) else dict(enumerate(row if isinstance(row, tuple) else [row]))
    lengths = {
        str(name): len(each)
        for name, each in cells.items()
        if isinstance(each, Sized) and getattr(each, "ndim", None) != 0
    }
    return sum(own for name, own in lengths.items() if name.endswith("ids")) or sum(lengths.values())
