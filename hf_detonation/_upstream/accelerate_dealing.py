"""Accelerate deals a loader's batches to the processes as it prepares it. In an open run those change later."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import wrapt
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, IterableDatasetShard
from torch.utils.data import IterableDataset

from .patching import replace_method

_GOLDEN, _EPOCHS_APART = 0.618034, 1 << 20


class _Turned(wrapt.ObjectProxy):
    """A batch sampler that starts some way into the epoch, and wraps around."""

    turn = 0  # wrapt keeps an attribute that the class has on the proxy

    def __init__(self, sampler: Any, turn: int) -> None:
        super().__init__(sampler)
        self.turn = turn

    def __iter__(self) -> Iterator[Any]:
        batches = list(self.__wrapped__)
        start = round(self.turn * _GOLDEN % 1 * len(batches))
        return iter(batches[start:] + batches[:start])


def remember_stream(loader: Any, whole: Any) -> None:
    """Of a stream of `datasets` with enough files, a prepared `loader` has only those of its process."""
    own = getattr(loader, "dataset", None)
    if isinstance(own, IterableDataset) and own is not whole and type(own) is type(whole):
        loader.detonation_whole_stream = whole


def deal(loader: Any, rank: int, processes: int) -> None:
    """A stream of `datasets` that was divided by its files stays as it is."""
    if not isinstance(loader, DataLoaderShard):
        return
    base = loader.base_dataloader
    kinds = BatchSamplerShard | IterableDatasetShard
    shard = next((each for each in (base.batch_sampler, base.sampler, base.dataset) if isinstance(each, kinds)), None)
    if shard is not None:
        shard.process_index, shard.num_processes = rank, processes
    elif processes > 1 and base.batch_sampler is not None and _has_length(base):
        vars(base)["batch_sampler"] = BatchSamplerShard(base.batch_sampler, processes, rank)


def deal_slot(loader: Any, slot: int, slots: int) -> None:
    """A process beyond the `slots` takes the batches of another, but in another order. The epoch keeps its length."""
    turn, rank = divmod(slot, slots)
    if (whole := getattr(loader, "detonation_whole_stream", None)) is not None:
        vars(loader.base_dataloader)["dataset"] = whole.shard(num_shards=slots, index=rank)
    elif isinstance(getattr(loader, "dataset", None), IterableDatasetShard):
        loader.dataset.process_index = rank
    if isinstance(dataset := getattr(loader, "dataset", None), IterableDataset) and hasattr(dataset, "set_epoch"):
        replace_method(dataset, "set_epoch", partial(_set_other_epoch, dataset, turn))  # which orders a stream's files
    if isinstance(loader, DataLoaderShard) and _has_length(base := loader.base_dataloader):
        name = "sampler" if base.batch_sampler is None else "batch_sampler"
        sampler = getattr(base, name)
        sampler = sampler.__wrapped__ if isinstance(sampler, _Turned) else sampler
        if getattr(sampler, "num_processes", None) == slots:
            sampler.process_index = rank
        vars(base)[name] = _Turned(sampler, turn) if turn else sampler


def _set_other_epoch(dataset: Any, turn: int, epoch: int) -> None:
    type(dataset).set_epoch(dataset, epoch + turn * _EPOCHS_APART)


def _has_length(loader: Any) -> bool:
    return not isinstance(loader.dataset, IterableDataset)
