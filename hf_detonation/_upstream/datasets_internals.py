"""The private names of the tables and streams of `datasets`."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from .function_copies import shallow_copy, with_own_state
from .patching import changed

MADE_FOR_PROCESSES = "It has a shard for each process."
"""As its description, this marks a stream of the recipes."""
_ROW_BY_ROW = (
    "Mapped",
    "Filtered",
    "Formatted",
    "SelectColumns",
    "RebatchedArrow",
    "BufferShuffled",
    "InterleavedShards",
)


def fingerprint(dataset: Any) -> str:
    """Changes with every transformation of the rows."""
    return dataset._fingerprint


def is_table(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def place_of(stream: Any) -> tuple[int, int] | None:
    """The rank and the world size that `split_dataset_by_node` was given."""
    return (
        (stream._distributed.rank, stream._distributed.world_size)
        if is_stream(stream) and stream._distributed
        else None
    )


def is_cut(stream: Any) -> bool:
    """Whether it has a `skip` or `take` that a division by files would spread over those, and so change its rows."""
    return any(getattr(each, "split_when_sharding", False) for each in _stages(stream._ex_iterable))


def is_made_for_processes(stream: Any) -> bool:
    return (
        is_stream(stream)
        and stream.description == MADE_FOR_PROCESSES
        and not place_of(stream)
        and _keeps_files_apart(stream)
    )


def may_be_read_by_files(stream: Any) -> bool:
    """Whether the script or a recipe has asked for that."""
    return is_made_for_processes(stream) or (place_of(stream) is not None and _keeps_files_apart(stream))


def sources_of(stream: Any) -> list[Any]:
    """Its files, or whatever else its shards are."""
    arguments = (value for each in _stages(stream._ex_iterable) for value in getattr(each, "kwargs", {}).values())
    return [source for value in arguments if isinstance(value, list) for source in value]


def seeds_of(stream: Any) -> list[str]:
    return [
        repr(each.generator.bit_generator.state) for each in _stages(stream._ex_iterable) if hasattr(each, "generator")
    ]


def copy_of(stream: Any) -> Any:
    """It has its own epoch, and its functions have their own state, such as the leftover tokens of packing."""

    def copied(stage: Any) -> Any:
        stage = copy.copy(stage)
        if hasattr(stage, "ex_iterable"):
            stage.ex_iterable = copied(stage.ex_iterable)
        if getattr(stage, "ex_iterables", None):
            stage.ex_iterables = list(map(copied, stage.ex_iterables))
        if hasattr(stage, "function"):
            stage.function = with_own_state(stage.function)
        return stage

    return shallow_copy(stream, _ex_iterable=copied(stream._ex_iterable), _epoch=stream.epoch)


def files_of(stream: Any) -> int:
    """A stream counts as one if it repeats itself, or if `take` or `skip` would count anew in each of its files."""
    if not is_stream(stream) or _counts_per_part(stream):
        return 1
    return 1 if any(hasattr(each, "num_times") for each in _stages(stream._ex_iterable)) else stream.n_shards


def unsplit(stream: Any) -> Any:
    """As it was before `split_dataset_by_node`."""
    if not is_stream(stream) or stream._distributed is None or _counts_per_part(stream):
        return stream
    return shallow_copy(stream, _distributed=None)


def files_read_together(stream: Any) -> int:
    """`shuffle` mixes several files."""
    stages = _stages(stream._ex_iterable) if is_stream(stream) else ()
    return max((getattr(each, "max_input_shards", 1) for each in stages), default=1)


def _keeps_files_apart(stream: Any) -> bool:
    """Whether its files, each read by itself, give the rows of the whole. A stage that we do not know may not."""
    inner = (each for each in _stages(stream._ex_iterable) if not hasattr(each, "kwargs"))
    return all(type(each).__name__.startswith(_ROW_BY_ROW) for each in inner)


def _counts_per_part(stream: Any) -> bool:
    return not all(getattr(each, "split_when_sharding", True) for each in _stages(stream._ex_iterable))


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    for inner in getattr(stage, "ex_iterables", None) or filter(None, [getattr(stage, "ex_iterable", None)]):
        yield from _stages(inner)


def choosing_cache_file(dataset: Any, choose: Callable[[str], str]) -> AbstractContextManager[None]:
    """`choose` gets the first path at which the data set would cache a result, and gives the one to use."""
    original, choices = type(dataset)._get_cache_file_path, [choose]

    def cache_file(own: Any, fingerprint: str) -> str:
        path = original(own, fingerprint)
        return choices.pop()(path) if choices and own is dataset else path

    return changed(type(dataset), "_get_cache_file_path", cache_file)  # an object's own attributes get deep copies
