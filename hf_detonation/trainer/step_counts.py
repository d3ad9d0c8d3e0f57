"""The part of our Trainers that keeps Trainer's own small gathers from costing round trips in every step."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from .._upstream import _compat
from .._upstream.patching import changed
from ..config.settings import takes_local_steps
from ..distributed.parameters import local
from ..distributed.topology import Topology
from .callbacks import flexdemo_in


def is_stock(trainer: Trainer, *methods: str) -> bool:
    """Whether no subclass of the user's overrides any of them."""
    modules = (getattr(type(trainer), name).__module__ for name in methods)
    return all(module.partition(".")[0] in ("transformers", "hf_detonation") for module in modules)


class CountingTrainer(Trainer):
    """Trainer waits for the count of all processes' labels before the forward pass, to divide the loss by it.

    Here a node divides by what that count would be if all nodes had its own. The true count travels meanwhile, and
    corrects the gradient and the loss after the backward pass.
    """

    _topology: Topology
    current_flos: float
    _weight: Callable[[], float] | None = None
    _inputs_seen: Callable[[], Tensor] | None = None
    _all_flos: float | None = None

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        self._weight, self._unweighted_loss = None, 0.0
        ours = self.args.average_tokens_across_devices and is_stock(self, "_get_num_items_in_batch")
        with changed(self.args, "average_tokens_across_devices", self.args.average_tokens_across_devices and not ours):
            batches, labels = super().get_batch_samples(epoch_iterator, num_batches, device)
        if ours and labels is not None:
            labels = torch.full_like(labels, self._count_labels(int(labels)))
        if batches and self.args.include_num_input_tokens_seen != "no" and is_stock(self, "_track_num_input_tokens"):
            self._inputs_seen = self._topology.start_gather([self._count_inputs(batches)])
        return batches, labels

    def _count_labels(self, own: int) -> int:
        topology, flexdemo = self._topology, flexdemo_in(self.optimizer)
        # Under local steps a replica's gradient is its own affair, and needs no weight among the others.
        alone = topology.link.size == 1 or (flexdemo is not None and takes_local_steps(flexdemo._settings))
        if alone:
            return max(topology.replica.total(own), 1) * topology.link.size
        arrival = topology.start_gather([own])
        if not self._divides_whole_loss():
            return int(arrival().sum())
        assumed = max(topology.replica.total(own), 1) * topology.link.size
        self._weight = lambda: assumed / max(arrival().sum().item(), 1)
        return assumed

    def _divides_whole_loss(self) -> bool:
        """A loss of the user's may do anything with the count, and that of a router of experts does not use it."""
        config = getattr(self.model, "config", None)
        configs = config, getattr(config, "text_config", None)
        stock = is_stock(self, "compute_loss", "training_step", "get_batch_samples") and not self.compute_loss_func
        return stock and not any(getattr(each, "output_router_logits", False) for each in configs)

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(model, *args, **kwargs)
        if self._weight is None or not self.model_accepts_loss_kwargs:  # the forward pass may just have shown that
            return loss
        earlier = self._unweighted_loss
        self._unweighted_loss = 0.0 if self.accelerator.sync_gradients else earlier + loss.nan_to_num(0, 0, 0)
        if not self.accelerator.sync_gradients or (weight := self._weight()) == 1:
            return loss
        for gradient in (parameter.grad for parameter in model.parameters() if parameter.grad is not None):
            local(gradient).mul_(weight)
        return loss * weight + earlier * (weight - 1)

    def _count_inputs(self, batches: list[Any]) -> int:
        with changed(self.accelerator, "gather", torch.clone), changed(self.state, "num_input_tokens_seen", 0):
            for inputs in batches:
                super()._track_num_input_tokens(inputs)
            return self.state.num_input_tokens_seen

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self._inputs_seen is None:
            super()._track_num_input_tokens(inputs)
        elif self.accelerator.sync_gradients:
            self.state.num_input_tokens_seen += int(self._inputs_seen().sum())
            self._inputs_seen = None

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """A log costs one round trip, for the loss and the operations together."""
        if not (self.control.should_log and self.state.global_step > self._globalstep_last_logged):
            return super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)
        losses, flos = self._topology.start_gather([tr_loss.item(), self.current_flos])().T
        self._all_flos = flos.sum().item()
        with _compat.losses_gathered(losses.float()):
            return super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)

    def store_flos(self) -> None:
        if self._all_flos is None:
            self._all_flos = self._topology.start_gather([self.current_flos])().sum().item()
        self.state.total_flos += self._all_flos
        self.current_flos, self._all_flos = 0, None
