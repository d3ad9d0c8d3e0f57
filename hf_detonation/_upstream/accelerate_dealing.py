"""Accelerate deals a loader's batches to the processes as it prepares it. In an open run those change later."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from accelerate import PartialState
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, IterableDatasetShard
from accelerate.utils import send_to_device
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

_PLAIN_ITER = DataLoader.__iter__
WORKER_OPTIONS = ("num_workers", "prefetch_factor", "multiprocessing_context", "timeout", "worker_init_fn")
Passes = Callable[[Any, Callable[[], Iterator[Any]]], Iterator[Any]]


@cache
def take_over_passes(kind: type, passes: Passes) -> None:
    """For a class of loaders. `passes` gets a loader, and a function that starts the pass which it would make."""
    original = vars(kind)["__iter__"]
    kind.__iter__ = wraps(original)(lambda loader: passes(loader, lambda: original(loader)))  # type: ignore[attr-defined]


def iterate_plainly(loader: DataLoader[Any]) -> Iterator[Any]:
    return _PLAIN_ITER(loader)


def is_prepared(loader: Any) -> bool:
    return isinstance(loader, DataLoaderShard)


def is_plain(loader: Any) -> bool:
    """Whether its batches are those that its data set, its sampler and its collator make."""
    return is_prepared(loader) or (isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__)


def remember_stream(loader: Any, whole: Any) -> None:
    """Of a stream, a prepared `loader` has only the files or the rows of its process."""
    if isinstance(whole, IterableDataset) and is_prepared(loader) and not hasattr(loader, "detonation_whole_stream"):
        loader.detonation_whole_stream = whole


def undivided(loader: Any) -> tuple[Any, Any]:
    """The data set, and the sampler of its batches, as one process would have them."""
    base = getattr(loader, "base_dataloader", loader)
    if isinstance(base.dataset, IterableDataset):
        return getattr(loader, "detonation_whole_stream", base.dataset), None
    sampler = base.sampler if base.batch_sampler is None else base.batch_sampler
    sampler = sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler
    if _is_distributed(sampler):
        whole = copy.copy(sampler.sampler)
        whole.num_replicas, whole.rank, whole.num_samples = 1, 0, len(whole.dataset)
        whole.total_size = whole.num_samples
        sampler = BatchSampler(whole, sampler.batch_size, sampler.drop_last)
    return base.dataset, sampler


def with_sampler(loader: Any, sampler: Any) -> DataLoader[Any]:
    base = copy.copy(getattr(loader, "base_dataloader", loader))
    vars(base).pop("__iter__", None)
    vars(base)["sampler" if base.batch_sampler is None else "batch_sampler"] = sampler
    return base


def divisors(loader: Any) -> int:
    """Among how many processes `undivided` has found the rows divided."""
    base = getattr(loader, "base_dataloader", loader)
    if _is_distributed(base.batch_sampler):
        return base.batch_sampler.sampler.num_replicas
    return getattr(_shard_of(loader), "num_processes", 1)


def own_rows(loader: Any, batch_size: int) -> int:
    """With `split_batches`, a process gets only a part of each batch."""
    shard = _shard_of(loader)
    return batch_size // shard.num_processes if shard is not None and shard.split_batches else batch_size


def processes() -> int:
    """As Accelerate has been told, if the script uses it."""
    return PartialState._shared_state.get("num_processes", 1)


def set_epoch(stream: Any, epoch: int) -> None:
    """As Accelerate does it at the start of a pass."""
    for each in (stream, getattr(stream, "sampler", None), getattr(stream, "batch_sampler", None)):
        if each is not None and hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
            return
    if isinstance(generator := getattr(stream, "generator", None), torch.Generator):
        generator.manual_seed(epoch)


def deal(loader: Any, rank: int, size: int) -> None:
    """For a pass that Accelerate makes itself. A stream of `datasets` that was divided by its files stays as it is."""
    if not is_prepared(loader):
        return
    base = loader.base_dataloader
    if (shard := _shard_of(loader)) is not None:
        shard.process_index, shard.num_processes = rank, size
    elif size > 1 and base.batch_sampler is not None and not isinstance(base.dataset, IterableDataset):
        set_batch_sampler(loader, BatchSamplerShard(base.batch_sampler, size, rank))


def set_batch_sampler(prepared: Any, batch_sampler: Any) -> None:
    """torch refuses to assign one once a loader is built."""
    vars(prepared.base_dataloader)["batch_sampler"] = batch_sampler


@contextmanager
def passing(loader: Any) -> Iterator[Callable[[Any, bool, int], Any]]:
    """Around a pass that we make in a loader's place. Gives a function that readies each batch as the loader would.

    That takes the batch, whether it is the last, and how many rows of all processes' last batches are real.
    """

    def ready(batch: Any, is_last: bool, remainder: int) -> Any:
        if not is_prepared(loader):
            return batch
        loader.end_of_dataloader, loader.remainder = is_last, remainder if is_last else -1
        return batch if loader.device is None else send_to_device(batch, loader.device)

    if is_prepared(loader):
        loader.begin()
    try:
        yield ready
    finally:
        end_pass(loader)


def end_pass(loader: Any) -> None:
    if is_prepared(loader):
        loader.end()


def _is_distributed(batch_sampler: Any) -> bool:
    return type(batch_sampler) is BatchSampler and type(batch_sampler.sampler).__iter__ is DistributedSampler.__iter__


def _shard_of(loader: Any) -> Any:
    base = getattr(loader, "base_dataloader", loader)
    kinds = BatchSamplerShard | IterableDatasetShard
    return next((each for each in (base.batch_sampler, base.sampler, base.dataset) if isinstance(each, kinds)), None)
