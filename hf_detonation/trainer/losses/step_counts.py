"""Keeps Trainer's own small gathers, of labels and of input tokens, from costing round trips."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from ..._upstream import trainer_internals
from ..._upstream.patching import changed
from ..._upstream.trl_internals import SFT_MODULE, adds_router_loss
from ...config.settings import takes_local_steps
from ...distributed.parameters import local
from ...distributed.topology import Topology
from ..callbacks import flexdemo_in
from .loss_scales import LossScales, Scales


class StepCounts:
    """Trainer waits for the count of all processes' labels before the forward pass, to divide the loss by it.

    Here a replica divides by what that count would be if all replicas had its own. The true count travels meanwhile,
    and corrects the gradient and the loss after the backward pass.
    """

    def __init__(self, trainer: Trainer, topology: Topology) -> None:
        self._trainer, self._topology = trainer, topology
        self.losses, self._scales = LossScales(trainer), Scales()
        self._mean_weights: dict[int, Callable[[], float]] = {}
        """By its place in the step, the labels of a micro-batch over those that the processes have on average."""
        self._place = 0
        self._weight: Callable[[], float] | None = None
        """Waits for the true count of this step's labels, and gives the assumed count over it."""
        self._unweighted_loss: Tensor | float = 0.0
        """The sum of the losses of this step's earlier micro-batches."""
        self._inputs_seen: Callable[[], Tensor] | None = None
        self.share = 1.0
        """What this step's loss counts for in the mean over the processes, up to a factor that they share."""
        self.row_weight = 1.0
        """What the present batch's loss is multiplied by, where the processes' batches differ in their rows."""
        self.splitting = False
        """Whether `MicroSteps` weights the losses instead."""

    def count(self, get_batch_samples: Callable[[], tuple[list[Any], Any]]) -> tuple[list[Any], Any]:
        """Give a step's batches, and the count of labels to divide its loss by."""
        if self.splitting:
            return get_batch_samples()
        trainer, args = self._trainer, self._trainer.args
        ours = args.average_tokens_across_devices and not trainer_internals.counts_labels_itself(trainer)
        with changed(args, "average_tokens_across_devices", args.average_tokens_across_devices and not ours):
            batches, labels = get_batch_samples()
        if batches:
            self.start_step(batches, share=1.0)
        tokens = [count_tokens(trainer, batch) for batch in batches] if ours else []
        everyone = None
        if (ours and labels is not None) or any(each is not None for each in tokens):
            own = [each or 0 for each in tokens] + [0] * (args.gradient_accumulation_steps - len(tokens))
            everyone = cache(self._start_gather([0 if labels is None else int(labels), *own]))
            if labels is not None:
                labels = torch.full_like(labels, self._count_labels(int(labels), everyone))
        self._mean_weights = {
            place: partial(_over_mean, each, everyone, 1 + place)
            for place, each in enumerate(tokens)
            if everyone and each is not None
        }
        return batches, labels

    def run(self, training_step: Callable[..., Tensor], model: Any, inputs: Any, labels: Any = None) -> Tensor:
        """Run `training_step` with the scales of the step's next micro-batch."""
        trainer = self._trainer
        processes = trainer.accelerator.num_processes if trainer.args.average_tokens_across_devices else 1
        is_of_trl = trainer_internals.is_overridden(trainer, "compute_loss") and not self.losses.is_own
        if is_of_trl and labels is not None and processes > 1:  # that loss divides by the count and scales itself
            self.row_weight = float(self.row_weight > 0)
        of_means, rest = self._mean_weights.pop(self._place, None), 1 / (self.row_weight or 1)  # labels outrank rows
        self._scales = Scales(processes * rest if processes > 1 else 1, lambda: of_means() * rest if of_means else 1.0)
        self._place += 1
        with self.losses.applying(self._scales, labels) as labels:
            return training_step(model, inputs, labels)

    def start_step(self, batches: list[Any], share: float) -> None:
        trainer = self._trainer
        self._weight, self._unweighted_loss, self.share, self._place = None, 0.0, share, 0
        if trainer.args.include_num_input_tokens_seen != "no" and not trainer_internals.counts_inputs_itself(trainer):
            self._inputs_seen = self._topology.start_gather([trainer_internals.count_inputs(trainer, batches)])

    @property
    def is_alone(self) -> bool:
        """Whether this replica's gradient needs no weight among the others, as under local steps."""
        flexdemo = flexdemo_in(self._trainer.optimizer)
        return self._topology.link.size == 1 or (flexdemo is not None and takes_local_steps(flexdemo.controls.settings))

    def _start_gather(self, numbers: list[int]) -> Callable[[], Tensor]:
        """Gives a row for each process whose labels count."""
        if self.is_alone:
            return partial(torch.tensor, self._topology.replica.gather_numbers(numbers), device="cpu")
        return self._topology.start_gather(numbers, stand_ins=True)

    def _count_labels(self, own: int, everyone: Callable[[], Tensor]) -> int:
        topology = self._topology
        if self.is_alone:
            of_replica = int(everyone()[:, 0].sum())
            self.share = of_replica / topology.replica.size
            assumed, rest = divmod(max(of_replica, 1) * topology.world.size, topology.replica.size)
            if rest and self._divides_whole_loss():
                self._weight = lambda: assumed / (assumed + rest / topology.replica.size)
            return assumed
        if not self._divides_whole_loss():
            return int(everyone()[:, 0].sum())
        assumed = max(topology.replica.total(own), 1) * topology.world.size // topology.replica.size
        self._weight = lambda: assumed / max(everyone()[:, 0].sum().item(), 1)
        return assumed

    def _divides_whole_loss(self) -> bool:
        """Tell whether the count surely divides all of the loss. A script's own or a router's loss may differ."""
        trainer = self._trainer
        methods = "compute_loss", "training_step", "get_batch_samples"
        if trainer_internals.is_overridden(trainer, *methods, known=(SFT_MODULE,)) or adds_router_loss(trainer):
            return False
        config = getattr(trainer.model, "config", None)
        configs = config, getattr(config, "text_config", None)
        return not (trainer.compute_loss_func or any(getattr(each, "output_router_logits", False) for each in configs))

    def reweigh(self, model: nn.Module, loss: Tensor) -> Tensor:
        """Give a micro-batch's loss after its backward pass. The step's last corrects the gradient and all losses."""
        last, loss = self._trainer.accelerator.sync_gradients, loss * self.row_weight
        if self._weight is None or self._scales.has_mean:
            return loss
        earlier = self._unweighted_loss
        self._unweighted_loss = 0.0 if last else earlier + loss.nan_to_num(0, 0, 0)
        if not last or (weight := self._weight()) == 1:
            return loss
        for gradient in (parameter.grad for parameter in model.parameters() if parameter.grad is not None):
            local(gradient).mul_(weight)
        return loss * weight + earlier * (weight - 1)

    def track_inputs(self, inputs: Any, original: Callable[[Any], None]) -> None:
        if self._inputs_seen is None:
            if not self.splitting:
                original(inputs)
        elif self._trainer.accelerator.sync_gradients:
            self._trainer.state.num_input_tokens_seen += int(self._inputs_seen().sum())
            self._inputs_seen = None


def count_tokens(trainer: Trainer, inputs: Any) -> int | None:
    """Count the labels of a batch that has one for each token, whether or not Trainer counts them."""
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    if isinstance(labels, Tensor) and labels.ndim > 1 and not labels.is_floating_point():
        return int(labels[..., int(trainer_internals.shifts_labels(trainer)) :].ne(-100).sum())
    return None


def _over_mean(own: int, everyone: Callable[[], Tensor], column: int) -> float:
    total = everyone()[:, column].sum().item()
    return own * len(everyone()) / total if total else 1.0
