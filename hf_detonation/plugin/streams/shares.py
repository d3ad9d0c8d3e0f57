"""Every process reads the whole stream, and keeps its own rows of each step.

Dividing the files instead would change the rows: `skip`, `take`, `shuffle` and a packing `map` look across files.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence, Sized
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..._upstream import accelerate_dealing, datasets_internals
from ...distributed import agreement
from ...distributed.channel import Channel
from ..data_digests import OwnRandom, column_digests, digest_of, twin_of
from ..data_samples import compare_rows
from .sharers import FIRST_ROWS, Sharers, find_sharers
from .unequal_batches import Share, least_rows


class Plan(NamedTuple):
    epoch: int
    seed: int
    """Of the global generators, while the stream draws from them."""
    place: int
    sharers: int
    """With `place`, this process among those that read the same rows."""
    by_files: bool = False
    is_as_accelerate: bool = False
    """Whether a checkpoint has begun this epoch with Accelerate's division."""
    least_rows: int = 1


class SeededStream(IterableDataset[Any]):
    """Lists of so many `rows`. What the stream draws from the global generators is the same on every process."""

    def __init__(self, stream: Any, rows: int, seed: int, epoch: int) -> None:
        self._stream, self._rows, self._occasion = stream, rows, (seed, epoch)

    def __iter__(self) -> Iterator[Any]:
        return _in_lists(_seeded(self._stream, self._rows, *self._occasion), self._rows)


class ListedStream(list[Any]):
    """All rows of a stream for evaluation, in the same order on every process unless the script's own seeds differ."""

    @classmethod
    def of(cls, stream: Any, world: Channel) -> "ListedStream":
        if world.size == 1:
            return cls(iter(stream))
        is_split = (datasets_internals.place_of(stream) or (0, 1))[1] in (world.size, dist.get_world_size())
        return cls(_seeded(datasets_internals.unsplit(stream) if is_split else stream, FIRST_ROWS, 0, 0))

    def compare(self, world: Channel) -> None:
        """Every process must call this."""
        try:
            compare_rows(world, self, "evaluation rows", lasting=False)
        except ValueError as error:
            raise ValueError(f"{error} Give each the whole stream for evaluation, and any shuffle one seed.") from None


class StreamShare(IterableDatasetShard):
    """The data set of a prepared loader. Accelerate's own class fills the last batches with earlier rows."""

    def __init__(self, loader: DataLoaderShard, stream: Any, world: Channel) -> None:
        super().__init__(stream, loader.batch_size or 1, loader.drop_last, world.size, world.index)
        self._is_split = datasets_internals.place_of(stream) == (world.index, world.size)
        if self._is_split and datasets_internals.is_cut(stream):
            self.dataset, self._is_split = datasets_internals.unsplit(stream), False
        self._by_files = datasets_internals.is_made_for_processes(stream) and stream.n_shards >= world.size
        # Persistent workers keep their copy of this object, and see only what changes in shared memory.
        self._plan = torch.tensor(Plan(0, 0, 0, 1)).share_memory_()
        self.sharers = Sharers.alone(world) if self._is_split or self._by_files else Sharers.everyone(world)
        self._is_compared, self._begun = self._by_files, list[tuple[int, Iterator[Any]]]()
        self._epoch_as_accelerate: int | None = None
        self.seed = self.epoch = 0
        self._models: Callable[[], Sequence[nn.Module]] = list
        self.latest: Share | None = None
        """Without its batch, the share that a loader has given last."""
        self.before_pass: Callable[[Any], None] | None = None
        self.after_draw: Callable[[Share], None] | None = None
        self._write_plan()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_begun": [], "before_pass": None, "after_draw": None, "_models": list}

    def __len__(self) -> int:
        batches = len(self.dataset) / (self.batch_size * len(self.sharers.ranks))
        return (math.floor if self.drop_last else math.ceil)(batches) * self.batch_size

    @property
    def total_dataset_length(self) -> int:
        """Accelerate would cut the gathers of the last batch by this length, to drop rows that fill it."""
        return 0

    def begin_training(self, world: Channel, loader: Any, models: Callable[[], Sequence[nn.Module]]) -> None:
        """Every process must call this, before it can `compare`. There may be no `models` until a pass starts."""
        self.seed, self._models = world.gather_numbers([torch.initial_seed() % 2**32])[0][0], models
        if isinstance(self.dataset, Sized):  # the loader's length depends on the answer
            self.compare(world, loader, ahead_of_pass=True)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._write_plan()

    def resume(self, epoch: int, seed: int | None) -> None:
        """A checkpoint without a `seed` has counted in Accelerate's division, so its epoch ends with that."""
        self.seed, self._epoch_as_accelerate = (self.seed, epoch) if seed is None else (seed, None)
        self._write_plan()

    def compare(self, world: Channel, loader: Any, ahead_of_pass: bool = False) -> None:
        """Find out, once, whether the script has divided the stream. Every process must call this.

        A `map` may have a state, so the rows that are compared as a pass starts are that pass's own.
        """
        plan = self._write_plan()
        if self._is_compared or plan.is_as_accelerate:
            return
        if not self._is_split:
            agreement.agree(world, {"the number of workers that read a stream": loader.num_workers}, lasting=False)
        twin = self._twin(loader)  # before the stream's generators move
        if loader.num_workers or ahead_of_pass:
            first = self._read_aside(loader, self._twin(loader))
        else:
            rows = _seeded(self.dataset, self.batch_size, self.seed, self.epoch)
            begun = list(islice(rows, FIRST_ROWS))
            first, self._begun = _digests(begun), [(self.epoch, chain(begun, rows))]
        self.sharers = find_sharers(world, self.dataset, first, lambda: self._read_aside(loader, twin))
        self._is_compared = True
        self._write_plan()

    def checksum(self, shares: list[Share]) -> int:
        """It is equal among the `sharers`, and fits a float."""
        samples = [each.sample for each in shares if each.sample is not None and self._is_compared]
        return int(digest_of([[each.get(key) for key in ("", *self.sharers.columns)] for each in samples])[:12], 16)

    def __iter__(self) -> Iterator[Any]:
        plan, width = Plan(*self._plan.tolist()), self.batch_size
        for rows in _in_lists(self._rows(plan), width * plan.sharers):
            if self.drop_last and len(rows) < width * plan.sharers:
                return
            counts = tuple(len(rows) // plan.sharers + (at < len(rows) % plan.sharers) for at in range(plan.sharers))
            own = rows[sum(counts[: plan.place]) :][: counts[plan.place]]
            given = own or rows[:1]
            given *= min(plan.least_rows, width) if len(given) == 1 else 1
            sample = column_digests(rows[-1]) | {"": str(len(rows))} if plan.sharers > 1 else None
            everyone = counts if plan.sharers == self.num_processes else ()
            is_in_doubt = not (everyone or plan.by_files or self._is_split)
            total = sum(int(digest_of(each)[:8], 16) for each in _digests(own)) if is_in_doubt else 0
            yield from repeat(Share(given, len(own), everyone, sample, total), width)  # a loader's batch has so many

    def _twin(self, loader: Any) -> Any:
        """Workers get a copy anyway."""
        return self.dataset if loader.num_workers else twin_of(self.dataset, self.epoch)

    def _read_aside(self, loader: Any, stream: Any) -> list[dict[str, str]]:
        """The digests of the first rows."""
        if stream is None:
            return []
        options = {name: getattr(loader, name) for name in accelerate_dealing.WORKER_OPTIONS}
        first = SeededStream(stream, FIRST_ROWS, self.seed, self.epoch)
        lists = DataLoader(first, None, collate_fn=_digests, generator=torch.Generator(), **options)
        return next(accelerate_dealing.iterate_plainly(lists), [])

    def _rows(self, plan: Plan) -> Iterator[Any]:
        stream, (begun, self._begun) = self.dataset, (self._begun, [])
        if begun and begun[0][0] == plan.epoch:
            return begun[0][1]
        if plan.by_files:
            stream = stream.shard(num_shards=self.num_processes, index=self.process_index)
        if plan.by_files or plan.is_as_accelerate:
            accelerate_dealing.set_epoch(stream, plan.epoch)
            return iter(stream)
        return _seeded(stream, self.batch_size, plan.seed, plan.epoch)

    def _write_plan(self) -> Plan:
        ranks = self.sharers.ranks
        plan = Plan(self.epoch, self.seed, ranks.index(self.process_index), len(ranks), self._by_files)
        if self.epoch == self._epoch_as_accelerate and not self._is_split:
            by_files = datasets_internals.is_stream(self.dataset) and self.dataset.n_shards >= self.num_processes
            place, sharers = (0, 1) if by_files else (self.process_index, self.num_processes)
            plan = Plan(self.epoch, self.seed, place, sharers, by_files, is_as_accelerate=True)
        self._plan.copy_(torch.tensor(plan._replace(least_rows=least_rows(self._models()))))
        return plan


class _Collator:
    def __init__(self, collate: Callable[[Any], Any], takes_lists: bool) -> None:
        self._collate, self._takes_lists = collate, takes_lists

    def __call__(self, rows: Any) -> Any:
        share = rows[0] if self._takes_lists else rows
        if not isinstance(share, Share):
            return self._collate(rows)
        return share._replace(batch=self._collate(share.batch if self._takes_lists else share.batch[0]))


def share_stream(loader: DataLoaderShard, stream: Any, world: Channel) -> None:
    """Replace Accelerate's division in a prepared `loader`. What `skip_first_batches` makes of it keeps ours."""
    share = StreamShare(loader, stream, world)
    collate = _Collator(loader.collate_fn, loader.batch_size is not None)
    vars(loader.base_dataloader).update(dataset=share, collate_fn=collate, in_order=True)
    accelerate_dealing.take_over_passes(DataLoaderShard, _unwrapped)


def share_of(loader: Any) -> StreamShare | None:
    dataset = getattr(loader, "dataset", None)
    return dataset if isinstance(dataset, StreamShare) else None


def _unwrapped(loader: Any, stock: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    return stock() if (stream := share_of(loader)) is None else _batches_of(stream, loader, stock)


def _batches_of(stream: StreamShare, loader: Any, stock: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    stream.set_epoch(loader.iteration)
    if stream.before_pass is not None:
        stream.before_pass(loader)
    for share in stock():
        if isinstance(share, Share):  # a dealer gives plain batches
            stream.latest = share._replace(batch=None)
            if stream.after_draw is not None:
                stream.after_draw(stream.latest)
        yield share.batch if isinstance(share, Share) else share


def _seeded(stream: Any, rows_at_once: int, seed: int, epoch: int) -> Iterator[Any]:
    worker = get_worker_info()
    random = OwnRandom(zlib.crc32(repr((seed, epoch, worker.id if worker else 0)).encode()))
    with random:
        rows = iter(stream)
    while True:
        with random:
            some = list(islice(rows, rows_at_once))
        yield from some
        if len(some) < rows_at_once:
            return


def _in_lists(rows: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(rows, size)), [])


def _digests(rows: list[Any]) -> list[dict[str, str]]:
    return list(map(column_digests, rows))
