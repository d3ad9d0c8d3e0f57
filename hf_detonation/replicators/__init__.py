"""The replicators, by name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..compression.kernels.positions import RANDOM, SLICING, STRIDING
from ..config.settings import REPLICATOR_SETTINGS, USERS_REPLICATOR_SETTINGS
from .contract import BucketReplicator, Replicator
from .custom import Custom
from .index_free import IndexFree
from .top_k import TopK

__all__ = ["BucketReplicator", "Replicator", "build_replicator"]

REPLICATORS: dict[str, Callable[..., BucketReplicator]] = {
    "demo": partial(TopK, dct=True),
    "topk": partial(TopK, dct=False),
    "random": partial(IndexFree, RANDOM),
    "striding": partial(IndexFree, STRIDING),
    "slicing": partial(IndexFree, SLICING),
    "full": partial(IndexFree, SLICING, rate=1.0),
    "none": partial(IndexFree, SLICING, rate=0.0),
}


def build_replicator(settings: Mapping[str, Any]) -> BucketReplicator:
    choice = settings["replicator"]
    if isinstance(choice, str):
        return REPLICATORS[choice](**{name: settings[name] for name in REPLICATOR_SETTINGS[choice] if name in settings})
    return Custom(choice, **{name: settings[name] for name in USERS_REPLICATOR_SETTINGS})
