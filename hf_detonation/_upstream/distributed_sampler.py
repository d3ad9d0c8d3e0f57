"""torch's `DistributedSampler` divides the rows among the torch world, which in an open run is one node."""

import inspect
from collections.abc import Callable
from typing import Any

from ..elastic import open_run


def construct(original: Callable[..., None], sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    """Replace its constructor in an open run. A script that means all processes gets the run's, not torch's."""
    call, run = inspect.signature(original).bind(sampler, *args, **kwargs), open_run.joined()
    given = call.arguments
    if given.get("num_replicas") in (None, run.node_size) and given.get("rank") in (None, run.process):
        given["rank"], given["num_replicas"] = run.place
    original(*call.args, **call.kwargs)
