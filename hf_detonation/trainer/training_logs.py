"""The loss and the operations that a Trainer logs, gathered in one round trip."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from .._upstream import trainer_internals
from ..distributed.topology import Topology
from .integrations import Integration
from .losses.step_counts import StepCounts


class TrainingLogs:
    """Trainer logs the plain mean of the processes' losses. That is wrong when one has fewer labels, or none."""

    def __init__(self, trainer: Trainer, topology: Topology, counts: StepCounts, integration: Integration) -> None:
        self._trainer, self._topology, self._counts, self._integration = trainer, topology, counts, integration
        self._losses: dict[int, Tensor] = {}
        self._shares: dict[int, float] = {}
        """With `_losses`, of each step since the processes last shared their losses."""
        self._shared_sum = 0.0
        """Of the steps between the last log and those."""
        self._all_flos: float | None = None

    def begin(self) -> None:
        self._losses, self._shares, self._shared_sum = {}, {}, trainer_internals.losses_of(self._trainer).unlogged_sum

    def record(self, training_step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Around `training_step`."""
        loss, step = training_step(*args, **kwargs), self._trainer.state.global_step
        self._losses[step], self._shares[step] = self._losses.get(step, 0) + loss.detach().float(), self._counts.share
        return loss

    def forget_step(self) -> None:
        """The present one will be taken again."""
        own, loss = trainer_internals.losses_of(self._trainer), self._losses.get(self._trainer.state.global_step, 0)
        rest = own.unlogged_sum - torch.as_tensor(loss).nan_to_num(0, 0, 0).item()
        trainer_internals.set_losses(self._trainer, own._replace(unlogged_sum=rest))

    def share_losses(self) -> bool:
        """Give every process the run's own sum of the losses since the last log. A collective.

        It tells whether the main process may have changed: that one was absent, or all other nodes were.
        """
        trainer, own = self._trainer, trainer_internals.losses_of(self._trainer)
        steps = torch.stack([loss.view(()) for loss in self._losses.values()]).tolist() if self._losses else []
        world, replica = self._topology.world, self._topology.replica
        everyone = self._topology.start_gather(
            [world.index, own.unlogged_sum, trainer.current_flos, *steps, *self._shares.values()]
        )()
        ranks, sums, flos, losses, shares = everyone.split([1, 1, 1, len(steps), len(steps)], dim=1)
        if trainer.args.logging_nan_inf_filter:
            losses, shares = losses.nan_to_num(0, 0, 0), shares * losses.isfinite()
        if self._counts.splitting and steps and not shares.any():  # all nodes that had rows have gone since
            logged = (each["loss"] for each in reversed(trainer.state.log_history) if "loss" in each)
            self._shared_sum += len(steps) * next(logged, 0.0)
        elif (shares != shares[0]).any() or (self._counts.splitting and not shares.all()):
            means = (losses * shares).sum(0) / shares.sum(0)
            self._shared_sum += len(steps) * means[shares.any(0)].mean().item()
        else:
            self._shared_sum = sums.float().mean().item()
        trainer_internals.set_losses(trainer, own._replace(unlogged_sum=self._shared_sum))
        self._losses, self._shares, self._all_flos = {}, {}, flos.sum().item()
        return bool(ranks.min()) or len(ranks) == replica.size < world.size

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Around Trainer's log, if one is due."""
        trainer = self._trainer
        if (
            not trainer.control.should_log
            or trainer.state.global_step <= trainer_internals.losses_of(trainer).last_logged_step
        ):
            yield
            return
        if self.share_losses() and self._integration.why_nodes_are_fixed(joining=False) is None:
            self._topology.world.take_stock()  # so that the next main node writes this log
        self._integration.before_log()
        total, self._shared_sum = self._shared_sum, 0.0
        with trainer_internals.losses_gathered(torch.tensor([total])):
            yield

    def store_flos(self) -> None:
        trainer = self._trainer
        if self._all_flos is None:
            self._all_flos = self._topology.start_gather([trainer.current_flos])().sum().item()
        trainer.state.total_flos += self._all_flos
        trainer.current_flos, self._all_flos = 0, None
