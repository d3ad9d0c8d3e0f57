"""Hands a Trainer whole batches that are dealt anew whenever the nodes of an open run change."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer
from transformers.trainer_utils import has_length

from ..._upstream.trainer_overrides import Moved
from ...distributed.topology import Topology
from ...elastic.figures import FIGURES
from ...plugin.data_position import DataPosition
from ...plugin.dealing.dealer import Dealer
from ...plugin.dealing.meetings import deal_anew
from ...plugin.dealing.resuming import resume
from ...plugin.dealing.sources import Repeats, rows_in, source_of
from ...plugin.streams.pacing import NO_WHOLE_BATCH
from ...plugin.streams.unequal_batches import least_rows
from ..checkpoints.resuming import Resumption
from .launcher_batches import shelter_workers
from .micro_batches import has_own_loss
from .sampler_seed import SamplerSeed
from .unequal_steps import UnequalSteps


class DealtBatches:
    """Gives each process whole batches from its hand of the epoch's rows. Every process must make the same calls.

    With `meets_at_steps`, the optimizer has the processes meet between two steps to deal anew, as in an open run.
    Without it, under a launcher that resumes such a run, they ask each other before every step.
    """

    def __init__(
        self,
        trainer: Trainer,
        loader: Any,
        topology: Topology,
        rows_per_batch: int,
        resumption: Resumption | None,
        meets_at_steps: bool,
    ) -> None:
        self._trainer, self._topology, self.sized, self.rows_per_batch = trainer, topology, loader, rows_per_batch
        args, self._meets_at_steps = trainer.args, meets_at_steps
        self._accumulation = args.gradient_accumulation_steps
        shelter_workers(loader)
        SamplerSeed(loader, args).start_epoch(0)
        times = (getattr(args, "num_iterations", None) or 1) * (getattr(args, "steps_per_generation", None) or 1)
        repeats = Repeats(rows, times) if (rows := getattr(args, "generation_batch_size", None)) else None
        self.dealer = Dealer(source_of(loader, repeats), 0, self._accumulation)
        self.steps = UnequalSteps(trainer)
        if not (args.dataloader_drop_last and has_own_loss(trainer)):  # such a loss may need batches of one size
            self.dealer.least_rows = least_rows([trainer.model])
        self.node_rows: int | None = None
        self._announced: int | None = None
        self._planned_steps = 0
        """The steps that the schedule of the learning rate was made for."""
        self._begin(*((resumption.position, resumption.rows_per_batch) if resumption else (None, 0)))

    @property
    def position(self) -> DataPosition:
        return self.dealer.position()

    @property
    def used_up(self) -> bool:
        return self.dealer.draws_left == 0

    def _begin(self, saved: DataPosition | None, saved_rows_per_batch: float) -> None:
        """Deal the first hands, from the position of a checkpoint if there is one."""
        dealer = self.dealer
        if saved is not None and self._trainer.args.ignore_data_skip:
            saved = DataPosition(saved.epoch, shuffler=saved.shuffler)
        if saved is not None:
            resume(dealer, saved, max(round(saved_rows_per_batch * dealer.source.width / self._own_rows()), 1))
            dealer.draws += -dealer.draws % self._accumulation
            processes = len(saved.deal["holders"]) if saved.deal else saved_rows_per_batch / self._own_rows()
            dealer.has_results = processes == self._topology.world.size
        deal_anew(self._topology.world, {0: dealer})

    def plan(self, epochs: int, max_steps: int) -> tuple[int, int]:
        """More nodes need fewer steps for an epoch, so `max_steps` may take more epochs than it seems."""
        self._planned_steps = max_steps
        is_bound = self._trainer.args.max_steps > 0
        return max(epochs, self.dealer.ledger.epoch + max_steps + 1) if is_bound else epochs, max_steps

    def epoch_length(self) -> int | None:
        """Count this process's batches in the present epoch, if the members stay. Trainer is told of no other."""
        self._announced = self._length()
        return self._announced

    def start_epoch(self, epoch: int) -> None:
        if epoch > self.dealer.ledger.epoch:
            self.dealer.next_epoch()

    def resume_epoch(self, accumulation: int) -> None:
        """The constructor has done that."""

    def shared_state(self) -> Any:
        return None

    def move_to(self, position: DataPosition, shared_state: Any) -> None:
        """Move to where the members are, on a node that is still alone."""
        self.dealer.move_to(position)

    def fetch(self, get_batch_samples: Callable[..., Any], unread: Any, count: int, device: Any) -> Any:
        dealer, world = self.dealer, self._topology.world
        self._check_length()
        # No meeting between two steps lies ahead of an epoch's first.
        is_unmet = not (dealer.draws and self._meets_at_steps) and dealer.source.length is None
        if is_unmet and dealer.draws_left is None and world.anywhere(dealer.has_news):
            deal_anew(world, {0: dealer})
        if not dealer.draws and self.used_up:
            raise ValueError(NO_WHOLE_BATCH)
        self._check_length()
        self.follow_epochs()
        left = dealer.draws_left
        drawn = (dealer.draw() for _ in range(count if left is None else min(count, left)))
        shares = [dealer.share._replace(batch=batch) for batch in drawn]
        if batches := [each.batch for each in shares]:
            self.node_rows = sum(map(rows_in, batches)) * self._topology.replica.size // dealer.source.repeats.times
            dealer.end_step()
        return self.steps.count(get_batch_samples, shares, device)

    def end_step(self) -> None:
        """Nothing depends on how long it took."""

    def _check_length(self) -> None:
        if self._length() != self._announced:
            raise Moved

    def _own_rows(self) -> float:
        return self.rows_per_batch / self._trainer.accelerator.num_processes

    def _batches_per_epoch(self) -> float:
        """Count an epoch's batches, of all processes together."""
        source = self.dealer.source
        rows = source.length if source.length is not None else source.stated_length()
        return rows / source.width * source.repeats.times

    def _length(self) -> int | None:
        dealer = self.dealer
        if not has_length(self.sized):
            return None
        if (left := dealer.draws_left) is None:  # a stream that states its length, and may be wrong about it
            processes = max(len(dealer.deal.hands), 1)
            done = (dealer.deal.done + dealer.taken * processes) / dealer.deal.width
            left = max(math.ceil((self._batches_per_epoch() - done) / processes), 1)
        return dealer.draws + left

    def follow_epochs(self) -> None:
        """Keep `max_steps` and the schedule in pace with the data, since other nodes take other steps for an epoch."""
        trainer, dealer, length = self._trainer, self.dealer, self._length()
        args, state, scheduler = trainer.args, trainer.state, trainer.lr_scheduler
        if args.max_steps > 0 or length is None:
            return
        rounded = math.floor if dealer.source.drop_last else math.ceil
        times, epochs = dealer.source.repeats.times, args.num_train_epochs - dealer.ledger.epoch
        whole = rounded(self._batches_per_epoch() / times / len(dealer.deal.hands)) * times
        steps_per_epoch = max(math.ceil(whole / self._accumulation), 1)
        in_this_epoch = math.ceil((length - dealer.draws) / self._accumulation)
        left = math.ceil(in_this_epoch + (epochs - 1) * steps_per_epoch - 1e-9)
        FIGURES.max_steps = state.max_steps = state.global_step + max(left, bool(in_this_epoch))
        is_off = (state.max_steps, scheduler.last_epoch) != (self._planned_steps, state.global_step)
        if is_off and left > 0 and isinstance(scheduler, LambdaLR):
            done = 1 - (left - 1) / steps_per_epoch / args.num_train_epochs
            scheduler.last_epoch = self._planned_steps * done - 1
