"""Compares some of a data set's rows, since the nodes of an open run may each have fetched their own copy."""

import json
import os
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..checkpoint.random_state import get_random_state, set_random_state
from ..distributed import agreement
from ..distributed.channel import Channel

_ROWS = 64


def compare_rows(world: Channel, dataset: Any, name: str, lasting: bool = True) -> None:
    """Their number, and the texts and whole numbers of evenly spaced ones. Every process must call this.

    Fractions and pixels may depend on a node's libraries, and paths on its disk. A column that changes between two
    readings on any process, as under augmentation, is left out too.
    """
    rows = len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else None
    agreement.agree(world, {name: rows}, lasting)
    before = get_random_state()
    first, second = (_checksums(dataset, rows or 0) for _ in range(2))
    set_random_state(before)
    changing = {
        key for own in world.gather_json([key for key in first if first[key] != second.get(key)]) for key in own
    }
    facts = {f"the checksum of some {name}, in column {key}": own for key, own in first.items() if key not in changing}
    agreement.agree(world, facts, lasting)


def _checksums(dataset: Any, rows: int) -> dict[str, str]:
    columns: dict[str, list[Any]] = {}
    for place in np.unique(np.linspace(0, rows - 1, min(rows, _ROWS)).astype(int)).tolist():
        try:
            row = dataset[place]
        except (TypeError, LookupError):  # its sampler has keys of its own
            return {}
        for key, value in (
            row.items() if isinstance(row, Mapping) else enumerate(row if isinstance(row, tuple) else [row])
        ):
            columns.setdefault(str(key), []).append(_comparable(value))
    return {key: agreement.text_checksum(json.dumps(values)) for key, values in columns.items()}


def _comparable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biu":
        return None if value.dtype == np.uint8 else value.tolist()
    if isinstance(value, Tensor) and not value.is_floating_point():
        return None if value.dtype == torch.uint8 else value.tolist()
    if isinstance(value, Mapping):
        return sorted(([str(key), _comparable(item)] for key, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, str):
        return None if os.sep in value and os.path.exists(value) else value
    return value if isinstance(value, int) else None
