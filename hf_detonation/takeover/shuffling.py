"""`datasets` shuffles by chance if it gets no seed. One machine's processes may share that in a cache; nodes cannot."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from .._upstream.classes import wrap_function
from .decision import DECISION

_calls: Counter[int | None] = Counter()
"""By the number of rows, so that a process which shuffles some other data set alone stays in step."""


def install() -> None:
    wrap_function("datasets.arrow_dataset", "Dataset.shuffle", _with_seed)
    wrap_function("datasets.arrow_dataset", "Dataset.train_test_split", _with_seed)
    wrap_function("datasets.iterable_dataset", "IterableDataset.shuffle", _with_seed)


def _with_seed(original: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(original).bind(dataset, *args, **kwargs)
    given = bound.arguments
    if DECISION.is_taken is False or given.get("seed") is not None or given.get("generator") is not None:
        return original(dataset, *args, **kwargs)
    _calls[rows := getattr(dataset, "num_rows", None)] += 1
    DECISION.translate("a shuffle with no seed to one that all nodes share")
    given["seed"] = _calls[rows]
    return original(*bound.args, **bound.kwargs)
