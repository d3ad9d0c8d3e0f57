"""Divides the short batch that ends an epoch among a launcher's processes, so that each row is trained once."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard
from transformers import Trainer

from ..._upstream import accelerate_dealing
from ...plugin.streams.unequal_batches import Share
from ..losses.loss_scales import gathers_in_loss
from .split_batches import why_not_split


class LastBatch(BatchSamplerShard):
    """Takes the place of Accelerate's sampler, which fills that batch up with the epoch's first rows."""

    def __init__(self, shard: BatchSamplerShard, rows: int, applies: Callable[[], bool]) -> None:
        """The batch has so many `rows`. Unless this `applies`, an epoch is left to Accelerate."""
        super().__init__(shard.batch_sampler, shard.num_processes, shard.process_index)
        self.applies = applies
        self._rows = tuple(len(range(rank, rows, self.num_processes)) for rank in range(self.num_processes))

    @classmethod
    def divide(cls, trainer: Trainer, loader: Any, applies: Callable[[], bool]) -> "LastBatch | None":
        """Gives `None` if the loader's last batch is full, is dropped, or must be filled up."""
        shard = getattr(loader, "batch_sampler", None)
        if not isinstance(shard, BatchSamplerShard) or why_not_split(trainer, loader) or gathers_in_loss(trainer):
            return None
        rows = len(shard.batch_sampler.sampler) % (shard.batch_size * shard.num_processes)
        if not rows or shard.drop_last or not shard.even_batches:
            return None
        accelerate_dealing.set_batch_sampler(loader, divided := cls(shard, rows, applies))
        return divided

    def __iter__(self) -> Iterator[list[int]]:
        """A process that is left with no row must still run the model beside the others. It gets one as a stand-in."""
        if not self.applies():
            yield from super().__iter__()
            return
        batches, rank, processes = iter(self.batch_sampler), self.process_index, self.num_processes
        while together := list(islice(batches, processes)):
            rows = list(chain(*together))
            yield together[rank] if len(rows) == self.batch_size * processes else rows[rank::processes] or rows[:1]

    def shares(self, batches: list[Any]) -> list[Share]:
        """Give each of the `batches` of an epoch's last step with the rows that the processes have in it."""
        return [*map(Share, batches[:-1]), Share(batches[-1], self._rows[self.process_index], self._rows)]
