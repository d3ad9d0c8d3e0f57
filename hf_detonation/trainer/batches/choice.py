"""Chooses how a Trainer gets its batches: a global batch that is split by rows, or whole batches for each process."""

import warnings
from typing import Any

from transformers import Trainer

from ..._upstream import trainer_internals
from ...distributed import agreement
from ...distributed.run import current_run
from ...distributed.topology import Topology
from ...optimizer.announcement import say
from ...plugin.data_position import DataPosition
from ..checkpoints.resuming import Resumption
from .dealt_batches import DealtBatches
from .launcher_batches import Batches
from .split_batches import SplitBatches, why_not_split

AnyBatches = Batches | DealtBatches | SplitBatches


class BatchChoice:
    """The choice under a launcher, which splits rows only for a `global_batch_size` that whole batches do not make."""

    _follows_speeds = False
    """Whether faster nodes get more rows. A launcher's split stays fixed, so that its runs repeat bit for bit."""

    def __init__(self, trainer: Trainer, topology: Topology) -> None:
        self._trainer, self._topology = trainer, topology

    def choose(self, loader: Any, asked: int | None, resumption: Resumption | None) -> AnyBatches:
        """Every process must call this. `asked` is the script's `global_batch_size`."""
        trainer, topology, run = self._trainer, self._topology, current_run()
        position, saved = (resumption.position, resumption.rows_per_step) if resumption else (DataPosition(), None)
        own, reason = trainer_internals.batch_size(trainer), self._why_not_split(loader)
        rows_per_batch = own * trainer.accelerator.num_processes
        agreement.agree(topology.world, {"global_batch_size": asked, "why the rows cannot be split": reason})
        usual = topology.world.total(own) * trainer.args.gradient_accumulation_steps
        usual = run.as_founded("the rows of the founders' batches", usual)
        if reason is None and (self._follows_speeds or asked not in (None, usual)):
            agreement.agree(topology.replica, {"per_device_train_batch_size": own})
            rows = run.as_founded("the rows of a step", asked or saved or usual)
            return SplitBatches(trainer, loader, topology, rows, position, self._follows_speeds)
        agreement.agree(topology.world, {"per_device_train_batch_size": str(own)})
        if asked not in (None, usual):
            warnings.warn(
                f"global_batch_size={asked} does not apply, since {reason}. Each process takes batches of its own, "
                f"which makes {usual} rows a step, and the slowest node sets the pace.",
                stacklevel=2,
            )
        elif self._follows_speeds and topology.link.size > 1:
            say(f"The slowest node sets the pace, since {reason}.", topology)
        return self._whole_batches(loader, rows_per_batch, resumption)

    def _why_not_split(self, loader: Any) -> str | None:
        return why_not_split(self._trainer, loader)

    def _whole_batches(self, loader: Any, rows_per_batch: int, resumption: Resumption | None) -> AnyBatches:
        position = resumption.position if resumption else DataPosition()
        if position.deal is None:
            return Batches(self._trainer, loader, self._topology, rows_per_batch, position)
        # An open run has dealt these rows, and Accelerate could not go on from there.
        return DealtBatches(self._trainer, loader, self._topology, rows_per_batch, resumption, meets_at_steps=False)
