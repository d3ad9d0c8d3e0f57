"""Runs a step whose micro-batches differ in number and size between nodes, so that every token counts alike.

Trainer takes each micro-batch for a whole batch, so its loss is a mean whether or not it uses the count of labels. That
mean is weighted by its part of the node's tokens, and the optimizer weights the node by its part of the step's.
A loss of the script's own sees the count of the whole step, and dividing by that gives it the same mean.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Trainer

from ..._upstream import trainer_internals
from ..._upstream.accelerate_gathers import gathering_in_replica
from ..._upstream.patching import changed
from ..._upstream.trl_internals import STABLE_MODULES
from ...config.settings import takes_local_steps
from ...distributed.parameters import reshard
from ...distributed.topology import Topology
from ...elastic.figures import FIGURES
from ...optimizer.share import Share
from ..callbacks import flexdemo_in
from ..losses.loss_scales import Scales
from ..losses.step_counts import count_tokens


class MicroBatch(NamedTuple):
    inputs: Any
    labels: Any
    """The count of labels, where Trainer has one."""
    weight: float
    real: bool


class MicroBatches(tuple[MicroBatch, ...]):
    """The micro-batches of a step, which Trainer takes for one batch."""


def has_own_loss(trainer: Trainer) -> bool:
    overridden = trainer_internals.is_overridden(trainer, "compute_loss", known=(STABLE_MODULES,))
    return overridden or trainer.compute_loss_func is not None


class MicroSteps:
    """Weights and runs a step's micro-batches, and calls `after_passes` once the model has run on all of them."""

    def __init__(self, trainer: Trainer, topology: Topology, after_passes: Callable[[], None]) -> None:
        self._trainer, self._topology, self._after_passes = trainer, topology, after_passes
        self._own_tokens = self.node_tokens = 0
        self._all_tokens: Callable[[], float] | None = None
        """Waits for the step's count of labels, if a loss of the script's own is to get that."""

    def weigh(
        self,
        get_batch_samples: Callable[..., Any],
        batches: Sequence[tuple[int, Any]],
        real: int,
        device: Any,
    ) -> MicroBatches:
        """Weight the `batches`, which come with their rows. The first so many are `real`. A collective of the node."""
        trainer, topology, counts = self._trainer, self._topology, self._trainer._step_counts
        counted = [self._count(get_batch_samples, batch, device) for _, batch in batches]
        inputs, labels = [own[0] for own, _ in counted], [own for _, own in counted]
        tokens = [
            self._tokens(each, own, rows) * (place < real)
            for place, (each, own, (rows, _)) in enumerate(zip(inputs, labels, batches, strict=True))
        ]
        if inputs and has_own_loss(trainer) and not (isinstance(inputs[0], Mapping) and "labels" in inputs[0]):
            warnings.warn(
                "The nodes split each step's rows, so a micro-batch may have as few as one. If your loss compares the "
                "rows of a batch with each other, set dataloader_drop_last=True, which keeps the batches whole.",
                stacklevel=1,
            )
        of_node = topology.replica.total(sum(tokens))
        counts.start_step(inputs[:real], share=of_node / topology.replica.size)
        self._own_tokens, self.node_tokens, self._all_tokens = sum(tokens), of_node, None
        if counts.losses.is_own and trainer.args.average_tokens_across_devices:
            if counts.is_alone:
                self._all_tokens = lambda: of_node * topology.world.size // topology.replica.size
            else:
                everyone = topology.start_gather([sum(tokens)], stand_ins=True)
                self._all_tokens = cache(lambda: everyone().sum().item())
        return MicroBatches(
            # FSDP takes the mean over the node's processes.
            MicroBatch(each, _at_least_one(own), weight * topology.replica.size / max(of_node, 1), place < real)
            for place, (each, own, weight) in enumerate(zip(inputs, labels, tokens, strict=True))
        )

    def set_share(self, share: Share, others_tokens: float | None) -> None:
        """Tell the optimizer this node's part, after `weigh`. With an estimate of `others_tokens`, it need not wait.

        Whole gradients wait for it all the same, since they then add up to exactly what one process would have.
        """
        topology, flexdemo, own = self._topology, flexdemo_in(self._trainer.optimizer), self.node_tokens
        assert flexdemo is not None
        if topology.link.size == 1 or takes_local_steps(flexdemo.controls.settings):
            flexdemo.controls.set_share(share)
        elif others_tokens is None or flexdemo.controls.settings["replicator"] == "full":
            everyone = topology.start_gather([self._own_tokens], stand_ins=True)
            flexdemo.controls.set_share(share._replace(counted=lambda: own / max(everyone().sum().item(), 1)))
        else:
            flexdemo.controls.set_share(share._replace(counted=lambda: own / max(own + others_tokens, 1)))

    def run(self, training_step: Callable[..., Tensor], model: Any, batches: MicroBatches, *unused: Any) -> Tensor:
        """Run `training_step` on each micro-batch, and give the weighted sum of the losses."""
        total = torch.zeros((), device=self._trainer.args.device)
        for place, batch in enumerate(batches, 1):
            loss = self._run_one(training_step, model, batch, is_last=place == len(batches))
            FIGURES.note_batch(batch.inputs if batch.real else None)
            FIGURES.note_loss(own := loss * batch.weight if batch.weight else torch.zeros_like(total))
            total = total + own
        if self._trainer.accelerator.sync_gradients:
            if not batches:
                self._stand_in_for_passes(total)
            total.item()  # a GPU's passes are timed only once they have ended
            self._after_passes()
        return total

    def try_out(self, batch: Any) -> None:
        """Runs the model's passes as a step would, and keeps nothing of them. A collective of the node."""
        trainer, device = self._trainer, self._trainer.args.device
        trainer.current_gradient_accumulation_steps = 1  # Trainer sets this only in its loop
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            (inputs,), labels = self._count(trainer.get_batch_samples, batch, device)
            own = MicroBatch(inputs, _at_least_one(labels), 1.0, real=False)
            self._run_one(trainer.training_step, trainer.model_wrapped, own, is_last=True).item()  # waits for a GPU
        trainer.model.zero_grad()

    def _run_one(self, training_step: Callable[..., Tensor], model: Any, batch: MicroBatch, is_last: bool) -> Tensor:
        trainer, accelerator, passes = self._trainer, self._trainer.accelerator, list[None]()
        losses, scales, labels, accumulation = trainer._step_counts.losses, Scales(), batch.labels, 1
        if self._all_tokens and isinstance(labels, Tensor):
            accumulation, labels = trainer.current_gradient_accumulation_steps, labels.clone()
            scales.of_sums = labels.fill_(max(self._all_tokens(), 1)).item() / (batch.labels.item() * accumulation)

        def times() -> int:
            """Trainer would add up so many micro-batches, and with them any means that stand beside the sums."""
            return accumulation if losses.trainer_sums and scales.is_summed else 1

        with ExitStack() as stack:
            labels = stack.enter_context(losses.applying(scales, labels))
            stack.enter_context(changed(trainer.args, "average_tokens_across_devices", False))
            stack.enter_context(changed(trainer, "current_gradient_accumulation_steps", 1))
            backward = partial(_backward, accelerator.backward, lambda: batch.weight * times(), passes)
            stack.enter_context(changed(accelerator, "backward", backward))
            # Other nodes run other numbers of micro-batches, so a gather among all would never be answered.
            stack.enter_context(gathering_in_replica(accelerator, self._topology, callers=None))
            if not is_last:
                stack.enter_context(trainer_internals.accumulating(trainer, model))
            loss = training_step(model, batch.inputs, labels)
        if not passes:
            raise ValueError(
                "This training_step does not call self.accelerator.backward(loss), so its gradient cannot be "
                "weighted by its rows. Call that in place of loss.backward()."
            )
        return loss * times()

    def _stand_in_for_passes(self, loss: Tensor) -> None:
        """Do on a node without rows what the passes would: undo an evaluation's state, and set the loss scale up."""
        reshard(self._trainer.model.train())
        if (scaler := self._trainer.accelerator.scaler) is not None:
            scaler.scale(loss)

    def _count(self, get_batch_samples: Callable[..., Any], batch: Any, device: Any) -> Any:
        with changed(self._trainer.args, "average_tokens_across_devices", False):
            return get_batch_samples(iter([batch]), 1, device)

    def count_operations(self, floating_point_ops: Callable[[Any], int], batches: MicroBatches) -> int:
        return sum(floating_point_ops(batch.inputs) for batch in batches)

    def _tokens(self, inputs: Any, labels: Any, rows: int) -> int:
        """Count what the model's loss is a mean over: labels, tokens or rows."""
        if labels is not None:
            return round(float(labels))
        own = count_tokens(self._trainer, inputs)
        return rows if own is None else own


def _at_least_one(labels: Any) -> Any:
    return labels.clamp(min=1) if isinstance(labels, Tensor) else labels and max(labels, 1)


def _backward(
    original: Callable[..., None], weight: Callable[[], float], passes: list[None], loss: Tensor, **options: Any
) -> None:
    passes.append(None)
    original(loss * weight(), **options)
