"""Decides whether a run splits a global batch, and of how many rows."""

import inspect
import warnings
from typing import Any

from accelerate.data_loader import DataLoaderShard
from torch import nn
from torch.utils.data import BatchSampler, IterableDataset
from transformers import PreTrainedModel, Trainer

from ..._upstream import trainer_internals
from ...distributed import agreement
from ...distributed.run import current_run
from ...distributed.topology import Topology
from ...optimizer.announcement import say
from ...plugin.data_digests import digest
from .micro_batches import has_own_loss
from .split_batches import batch_sampler_of

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def rows_to_split(
    trainer: Trainer, topology: Topology, loader: Any, asked: int | None, saved: int | None
) -> int | None:
    """`None` if each process takes batches of its own. `saved` are a checkpoint's rows per step. A collective."""
    world, is_open, reason = topology.world, topology.link.whole_nodes, why_not_split(trainer, loader)
    if reason is None and is_open and _is_divided(topology, loader):
        reason = "the script gives each process of a node its own rows"
    agreement.agree(world, {"global_batch_size": asked, "why the rows cannot be split": reason})
    own = trainer_internals.batch_size(trainer)
    usual = current_run().as_founded(
        "the rows of the founders' batches", world.total(own) * trainer.args.gradient_accumulation_steps
    )
    if reason is None and (is_open or asked not in (None, usual)):
        agreement.agree(topology.replica, {"per_device_train_batch_size": own})
        return current_run().as_founded("the rows of a step", asked or saved or usual)
    agreement.agree(world, {"per_device_train_batch_size": str(own)})
    if asked not in (None, usual):
        warnings.warn(
            f"global_batch_size={asked} does not apply, since {reason}. Each process takes batches of its own, which "
            f"makes {usual} rows a step, and the slowest node sets the pace.",
            stacklevel=2,
        )
    elif is_open and topology.link.size > 1:
        say(f"The slowest node sets the pace, since {reason}.", topology)
    return None


def _is_divided(topology: Topology, loader: Any) -> bool:
    own = digest(loader.dataset)
    return any(each != own.columns for each in topology.replica.gather_json(own.columns))


def why_not_split(trainer: Trainer, loader: Any) -> str | None:
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        return "the data is a stream"
    if trainer_internals.makes_own_batches(trainer) or type(batch_sampler_of(loader)) is not BatchSampler:
        return "this Trainer chooses the rows of its batches itself"
    if not isinstance(loader, DataLoaderShard) or trainer.accelerator.split_batches:
        return "Accelerate is told to split or dispatch the batches"
    modules = list(trainer.model.modules())
    if any(isinstance(each, _BATCH_NORMS) for each in modules):
        return "the model's BatchNorm needs whole batches"
    models = (each for each in modules if isinstance(each, PreTrainedModel))
    if any("return_loss" in inspect.signature(type(each).forward).parameters for each in models):
        return "the model's loss compares the rows of a batch with each other"  # as CLIP's does
    if trainer.args.dataloader_drop_last and has_own_loss(trainer):
        return "a loss of your own with dataloader_drop_last gets whole batches"
    return None
