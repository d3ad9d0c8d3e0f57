"""Decides whether a run splits a global batch, and of how many rows."""

import warnings
from typing import Any

from transformers import Trainer

from .._upstream import trainer_internals
from ..distributed import agreement
from ..distributed.topology import Topology
from .split_batches import why_not_split


def rows_to_split(
    trainer: Trainer, topology: Topology, loader: Any, asked: int | None, saved: int | None
) -> int | None:
    """`None` if each process takes batches of its own. `saved` are a checkpoint's rows per step. A collective."""
    world, is_open, reason = topology.world, topology.link.whole_nodes, why_not_split(trainer, loader)
    agreement.agree(world, {"global_batch_size": asked, "why the rows cannot be split": reason})
    own = trainer_internals.batch_size(trainer)
    usual = world.total(own) * trainer.args.gradient_accumulation_steps
    if reason is None and (is_open or asked not in (None, usual)):
        rows = asked or saved or usual
        if is_open and topology.replica.anywhere(own != topology.replica.least(own)):
            raise ValueError("The processes of a node differ in per_device_train_batch_size; give them the same.")
        return rows
    agreement.agree(world, {"per_device_train_batch_size": str(own)})
    if asked not in (None, usual):
        warnings.warn(
            f"global_batch_size={asked} does not apply, since {reason}. Each process takes batches of its own, which "
            f"makes {usual} rows a step, and the slowest node sets the pace.",
            stacklevel=2,
        )
    return None
