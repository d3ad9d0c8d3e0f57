"""Hands a Trainer its batches under a launcher, and knows where in the data it stands."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import has_length

from ...distributed.topology import Topology
from ...plugin.data_position import DataPosition, EpochReader, comes_in_shares, in_shares
from ...plugin.streams.pacing import NO_WHOLE_BATCH
from ...plugin.streams.shares import share_of
from ..checkpoints.preemption import shelter_worker
from ..losses.loss_scales import gathers_in_loss
from .last_batch import LastBatch
from .sampler_seed import SamplerSeed
from .unequal_steps import UnequalSteps


class Batches:
    """Reads Accelerate's own loader, in which each process has a fixed share of the rows."""

    node_rows = None

    def __init__(
        self, trainer: Trainer, loader: Any, topology: Topology, rows_per_batch: int, position: DataPosition
    ) -> None:
        self._loader, self._topology, self.position = loader, topology, position
        self.sized, self.rows_per_batch = loader, rows_per_batch
        self._seed = SamplerSeed(loader, trainer.args)
        self._reader: EpochReader | None = None
        self.steps, self._stream = UnequalSteps(trainer), share_of(loader)
        # A checkpoint without this seed is from a run that filled the last batch up, and so does its epoch.
        self._last = LastBatch.divide(trainer, loader, lambda: self.position.stream_seed is not None)
        shelter_workers(loader)
        if self._stream is not None:
            # Trainer ignores this setting for a stream, but a loss that gathers may need batches of one size.
            self._stream.drop_last |= trainer.args.dataloader_drop_last and gathers_in_loss(trainer)
            self._stream.begin_training(topology.world, loader, lambda: [trainer.model])
            self._stream.before_pass = partial(self._stream.compare, topology.world)

    @property
    def used_up(self) -> bool:
        return has_length(self._loader) and self.position.batches >= len(self._loader)

    def start_epoch(self, epoch: int) -> None:
        self.position, self._reader = self._seed.start_epoch(epoch), None

    def resume_epoch(self, accumulation: int) -> None:
        self._seed.resume_epoch(self.position)
        self.position.resume_stream(self._loader)
        _, rest = self.position.replay(self._loader, accumulation)
        self._reader = EpochReader(rest, self.position, self._topology, self._loader)

    def fetch(self, get_batch_samples: Callable[..., Any], batches: Iterator[Any], count: int, device: Any) -> Any:
        """Call Trainer's `get_batch_samples`. After `resume_epoch`, the `batches` that it offers stay unread."""
        self._reader = self._reader or EpochReader(
            in_shares(batches, self._loader), self.position, self._topology, self._loader
        )
        fetched = self._reader.fetch(count)
        if self._last and self._last.applies() and 0 < len(self._loader) - self.position.batches <= count:
            return self.steps.count(get_batch_samples, self._last.shares(list(islice(fetched, count))), device)
        if not comes_in_shares(self._loader):
            return get_batch_samples(fetched, count, device)
        if not self.position.batches:
            raise ValueError(NO_WHOLE_BATCH)
        return self.steps.count(get_batch_samples, list(fetched), device)

    def end_step(self) -> None:
        """Nothing depends on how long it took."""


def shelter_workers(loader: Any) -> None:
    if getattr(loader, "num_workers", 0):
        base = getattr(loader, "base_dataloader", loader)
        base.worker_init_fn = partial(shelter_worker, base.worker_init_fn)
