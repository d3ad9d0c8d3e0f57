"""A checksum of some of a data set's rows, since the nodes of an open run may each have fetched their own copy."""

import json
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..checkpoint.random_state import get_random_state, set_random_state
from ..distributed.agreement import text_checksum

_ROWS = 64


def sample_checksum(dataset: Any) -> str | None:
    """Of the whole numbers in evenly spaced rows: tokens and labels.

    Texts may be a node's own paths, and fractions may depend on its libraries. Numbers that change between two
    readings, as under augmentation, are left out too.
    """
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not len(dataset):
        return None
    places, before = np.unique(np.linspace(0, len(dataset) - 1, _ROWS).astype(int)).tolist(), get_random_state()
    first, second = ([_numbers(dataset[place]) for place in places] for _ in range(2))  # type: ignore[index]
    set_random_state(before)
    changing = {key for one, other in zip(first, second, strict=True) for key in one if one[key] != other.get(key)}
    return text_checksum(json.dumps([{key: own[key] for key in sorted(own.keys() - changing)} for own in first]))


def _numbers(row: Any) -> dict[str, Any]:
    columns = row.items() if isinstance(row, Mapping) else enumerate(row) if isinstance(row, tuple) else [("", row)]
    return {str(key): _whole(value) for key, value in columns}


def _whole(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biu":
        return None if value.dtype == np.uint8 else value.tolist()
    if isinstance(value, Tensor) and not value.is_floating_point():
        return None if value.dtype == torch.uint8 else value.tolist()  # those are pixels
    if isinstance(value, list):
        return list(map(_whole, value))
    return value if isinstance(value, int) else None
