"""Keeps Trainer's own small gathers, of labels and of input tokens, from costing round trips."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from .._upstream import torch_internals, trainer_internals
from .._upstream.patching import changed
from .._upstream.trl_internals import SFT_MODULE, adds_router_loss
from ..config.settings import takes_local_steps
from ..distributed.parameters import local
from ..distributed.topology import Topology
from .callbacks import flexdemo_in
from .token_count_probe import watch_token_count


class StepCounts:
    """Trainer waits for the count of all processes' labels before the forward pass, to divide the loss by it.

    Here a replica divides by what that count would be if all replicas had its own. The true count travels meanwhile,
    and corrects the gradient and the loss after the backward pass.
    """

    def __init__(self, trainer: Trainer, topology: Topology) -> None:
        self._trainer, self._topology = trainer, topology
        self._probed = False
        self._weight: Callable[[], float] | None = None
        """Waits for the true count of this step's labels, and gives the assumed count over it."""
        self._unweighted_loss: Tensor | float = 0.0
        """Of this step's earlier micro-batches."""
        self._inputs_seen: Callable[[], Tensor] | None = None
        self.share = 1.0
        """What this step's loss counts for in the mean over the processes, up to a factor that they share."""
        self.splitting = False
        """Whether `MicroSteps` weights the losses instead."""

    def count(self, get_batch_samples: Callable[[], tuple[list[Any], Any]]) -> tuple[list[Any], Any]:
        """A step's batches, and the count of labels to divide its loss by."""
        if self.splitting:
            return get_batch_samples()
        trainer, args = self._trainer, self._trainer.args
        ours = args.average_tokens_across_devices and not trainer_internals.counts_labels_itself(trainer)
        with changed(args, "average_tokens_across_devices", args.average_tokens_across_devices and not ours):
            batches, labels = get_batch_samples()
        if batches:
            self.start_step(batches, share=1.0)
        if ours and labels is not None:
            labels = torch.full_like(labels, self._count_labels(int(labels)))
        return batches, labels

    def start_step(self, batches: list[Any], share: float) -> None:
        trainer = self._trainer
        self._weight, self._unweighted_loss, self.share = None, 0.0, share
        if trainer.args.include_num_input_tokens_seen != "no" and not trainer_internals.counts_inputs_itself(trainer):
            self._inputs_seen = self._topology.start_gather([trainer_internals.count_inputs(trainer, batches)])

    def _count_labels(self, own: int) -> int:
        topology, flexdemo = self._topology, flexdemo_in(self._trainer.optimizer)
        # Under local steps a replica's gradient is its own affair, and needs no weight among the others.
        alone = topology.link.size == 1 or (flexdemo is not None and takes_local_steps(flexdemo._settings))
        if alone:
            of_replica = topology.replica.total(own)
            self.share = of_replica / topology.replica.size
            assumed, rest = divmod(max(of_replica, 1) * topology.world.size, topology.replica.size)
            if rest and self._divides_whole_loss():
                self._weight = lambda: assumed / (assumed + rest / topology.replica.size)
            return assumed
        arrival = topology.start_gather([own], stand_ins=True)
        if not self._divides_whole_loss():
            return int(arrival().sum())
        assumed = max(topology.replica.total(own), 1) * topology.world.size // topology.replica.size
        self._weight = lambda: assumed / max(arrival().sum().item(), 1)
        return assumed

    def _divides_whole_loss(self) -> bool:
        """A loss of the user's may do anything with the count, and that of a router of experts does not use it."""
        trainer = self._trainer
        methods = "compute_loss", "training_step", "get_batch_samples"
        if trainer_internals.is_overridden(trainer, *methods, known=(SFT_MODULE,)) or adds_router_loss(trainer):
            return False
        config = getattr(trainer.model, "config", None)
        configs = config, getattr(config, "text_config", None)
        return not (trainer.compute_loss_func or any(getattr(each, "output_router_logits", False) for each in configs))

    def probe(self, model: nn.Module) -> None:
        """Before a forward pass. The first that gets a count shows whether the model uses it."""
        trainer = self._trainer
        if trainer.model_accepts_loss_kwargs and not self._probed:
            self._probed = True
            watch_token_count(
                torch_internals.uncompiled(model), lambda: setattr(trainer, "model_accepts_loss_kwargs", False)
            )

    def reweigh(self, model: nn.Module, loss: Tensor) -> Tensor:
        """After a micro-batch's backward pass. The step's last one corrects the gradient, and the losses of all."""
        last = self._trainer.accelerator.sync_gradients
        if self._weight is None or not self._trainer.model_accepts_loss_kwargs:  # the probe may just have shown that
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
