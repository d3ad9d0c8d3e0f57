"""Chooses how a Trainer of an open run gets its batches, which must suit any number of nodes."""

from typing import Any

from ...plugin.data_digests import digest
from ..batches.choice import AnyBatches, BatchChoice
from ..batches.dealt_batches import DealtBatches
from ..checkpoints.resuming import Resumption


class OpenBatchChoice(BatchChoice):
    """Splits each step's rows by the nodes' speeds wherever it can, and deals whole batches otherwise."""

    _follows_speeds = True

    def _why_not_split(self, loader: Any) -> str | None:
        if reason := super()._why_not_split(loader):
            return reason
        own = digest(loader.dataset).columns
        is_divided = any(each != own for each in self._topology.replica.gather_json(own))
        return "the script gives each process of a node its own rows" if is_divided else None

    def _whole_batches(self, loader: Any, rows_per_batch: int, resumption: Resumption | None) -> AnyBatches:
        return DealtBatches(self._trainer, loader, self._topology, rows_per_batch, resumption, meets_at_steps=True)
