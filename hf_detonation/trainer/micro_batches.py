"""Runs a step whose micro-batches differ in number and size between nodes, so that every token counts alike.

Trainer takes each micro-batch for a whole batch, so its loss is a mean whether or not it uses the count of labels. That
mean is weighted by its part of the node's tokens, and the optimizer weights the node by its part of the step's.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Trainer

from .._upstream import trainer_internals
from .._upstream.accelerate_gathers import gathering_in_replica
from .._upstream.patching import changed
from .._upstream.trl_internals import STABLE_MODULES
from ..config.settings import takes_local_steps
from ..distributed.topology import Topology
from ..membership.figures import FIGURES
from ..optimizer.share import Share
from .callbacks import flexdemo_in


class MicroBatch(NamedTuple):
    inputs: Any
    labels: Any
    """Their count, where Trainer has one."""
    weight: float
    real: bool


class MicroBatches(tuple[MicroBatch, ...]):
    """What Trainer takes for one batch."""


def has_own_loss(trainer: Trainer) -> bool:
    overridden = trainer_internals.is_overridden(trainer, "compute_loss", known=(STABLE_MODULES,))
    return overridden or trainer.compute_loss_func is not None


class MicroSteps:
    def __init__(self, trainer: Trainer, topology: Topology) -> None:
        self._trainer, self._topology = trainer, topology
        self._own_tokens = self.node_tokens = 0

    def weigh(
        self,
        get_batch_samples: Callable[..., Any],
        batches: Sequence[tuple[int, Any]],
        real: int,
        device: Any,
    ) -> MicroBatches:
        """`batches` come with their rows, and the first so many are `real`. A collective of the node."""
        trainer, topology, counts = self._trainer, self._topology, self._trainer._step_counts
        with changed(trainer.args, "average_tokens_across_devices", False):
            counted = [get_batch_samples(iter([batch]), 1, device) for _, batch in batches]
        inputs, labels = [own[0] for own, _ in counted], [own for _, own in counted]
        tokens = [
            self._tokens(each, own, rows) * (place < real)
            for place, (each, own, (rows, _)) in enumerate(zip(inputs, labels, batches, strict=True))
        ]
        if has_own_loss(trainer) and not (isinstance(inputs[0], Mapping) and "labels" in inputs[0]):
            warnings.warn(
                "The nodes split each step's rows, so a micro-batch may have as few as one. If your loss compares the "
                "rows of a batch with each other, set dataloader_drop_last=True, which keeps the batches whole.",
                stacklevel=1,
            )
        of_node = topology.replica.total(sum(tokens))
        counts.start_step(inputs[:real], share=of_node / topology.replica.size)
        self._own_tokens, self.node_tokens = sum(tokens), of_node
        return MicroBatches(
            # FSDP takes the mean over the node's processes.
            MicroBatch(each, _at_least_one(own), weight * topology.replica.size / max(of_node, 1), place < real)
            for place, (each, own, weight) in enumerate(zip(inputs, labels, tokens, strict=True))
        )

    def set_share(self, planned: float, others_tokens: float | None) -> None:
        """After `weigh`. With the tokens to expect of the other nodes, the step need not wait for their true count.

        Whole gradients wait for it all the same, since they then add up to exactly what one process would have.
        """
        topology, flexdemo, own = self._topology, flexdemo_in(self._trainer.optimizer), self.node_tokens
        assert flexdemo is not None
        if topology.link.size == 1 or takes_local_steps(flexdemo._settings):
            flexdemo._share = Share(planned)
        elif others_tokens is None or flexdemo._settings["replicator"] == "full":
            everyone = topology.start_gather([self._own_tokens], stand_ins=True)
            flexdemo._share = Share(planned, lambda: own / max(everyone().sum().item(), 1))
        else:
            flexdemo._share = Share(planned, lambda: own / max(own + others_tokens, 1))

    def run(self, training_step: Callable[..., Tensor], model: Any, batches: MicroBatches, *unused: Any) -> Tensor:
        """Around `training_step`."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        total = torch.zeros((), device=trainer.args.device)
        for place, batch in enumerate(batches, 1):
            passes: list[None] = []
            with ExitStack() as stack:
                stack.enter_context(changed(trainer.args, "average_tokens_across_devices", False))
                stack.enter_context(changed(trainer, "current_gradient_accumulation_steps", 1))
                backward = partial(_backward, accelerator.backward, batch.weight, passes)
                stack.enter_context(changed(accelerator, "backward", backward))
                # Other nodes run other numbers of micro-batches, so a gather among all would never be answered.
                stack.enter_context(gathering_in_replica(accelerator, self._topology, callers=None))
                if place < len(batches):
                    stack.enter_context(trainer_internals.accumulating(trainer, model))
                loss = training_step(model, batch.inputs, batch.labels)
            if not passes:
                raise ValueError(
                    "This training_step does not call self.accelerator.backward(loss), so its gradient cannot be "
                    "weighted by its rows. Call that in place of loss.backward()."
                )
            FIGURES.note_batch(batch.inputs if batch.real else None)
            FIGURES.note_loss(own := loss * batch.weight if batch.weight else torch.zeros_like(total))
            total = total + own
        return total

    def count_operations(self, floating_point_ops: Callable[[Any], int], batches: MicroBatches) -> int:
        return sum(floating_point_ops(batch.inputs) for batch in batches)

    def _tokens(self, inputs: Any, labels: Any, rows: int) -> int:
        """What the model's loss is a mean over."""
        if labels is not None:
            return round(float(labels))
        own = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if isinstance(own, Tensor) and own.ndim > 1 and not own.is_floating_point():
            return int(own[..., int(trainer_internals.shifts_labels(self._trainer)) :].ne(-100).sum())
        return rows


def _at_least_one(labels: Any) -> Any:
    return labels.clamp(min=1) if isinstance(labels, Tensor) else labels and max(labels, 1)


def _backward(original: Callable[..., None], weight: float, passes: list[None], loss: Tensor, **options: Any) -> None:
    passes.append(None)
    original(loss * weight, **options)
