"""One call of `Trainer.train`: it resumes, reads batches, saves checkpoints, and stops at a signal."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback

from .. import checkpoint
from .._upstream import trainer_internals
from .._upstream.patching import changed
from .._upstream.trainer_overrides import Moved
from ..checkpoint.random_state import set_random_state
from ..distributed.run import current_run
from ..distributed.sigterm import EXIT_CODE
from ..distributed.topology import Topology
from ..distributed.waiting import EVERYONE, WAITS, explained
from ..elastic import open_run
from ..elastic.figures import FIGURES
from ..elastic.founding import FIRST_STEP
from ..elastic.joining.hooks import hooks_of
from ..elastic.launching.seat import IDENTITY
from ..plugin import model_changes
from ..plugin.data_position import DataPosition
from .batches.dealt_batches import DealtBatches
from .batches.global_batch import rows_to_split
from .batches.launcher_batches import Batches
from .batches.split_batches import SplitBatches
from .callbacks import LendShards, averaging_for_callbacks, flexdemo_in, outlive_full_disk, waits_in_every_step
from .checkpoints.best_model import BestModel
from .checkpoints.checkpointing import Checkpointing
from .checkpoints.open_start import OpenStart
from .checkpoints.preemption import Preemption
from .checkpoints.rescue import Rescue, rescuing
from .checkpoints.restarts import Launch
from .checkpoints.resuming import Resumption, agree_on_request, choose_under_launcher
from .control_flags import ControlFlags
from .integrations import Integration
from .joining import TrainerScript
from .node_logs import NodeLogs
from .training_logs import TrainingLogs

_TRACKERS = "transformers.integrations"


class TrainingRun(TrainerCallback):
    """Its methods stand in the order in which Trainer reaches them."""

    _batches: Batches | DealtBatches | SplitBatches
    """Set by `choose_batches`, once Trainer has built its loader."""
    _best_model: BestModel
    """Set once the run has its identity."""

    def __init__(self, trainer: Trainer, topology: Topology, logs: TrainingLogs, integration: Integration) -> None:
        self._logs, self._integration = logs, integration
        self._trainer, self._topology, self._launch = trainer, topology, Launch(trainer.args.output_dir)
        self._checkpointing = Checkpointing(trainer, topology, self._launch)
        self._preemption = Preemption(topology)
        self._lending = LendShards(trainer.accelerator.state.fsdp_plugin._models.order)
        self._open_run, self._flags = open_run.current(), ControlFlags(topology)
        self._node_logs = self._open_run and NodeLogs(topology, self._open_run.roster)
        self._script: TrainerScript | None = None
        self._open_start: OpenStart | None = None
        self._rescues: list[Rescue] = []
        self._restores_late = False
        self._between_steps = bool(self._open_run and self._open_run.is_arriving)
        self._resumption: Resumption | None = None
        """Until the saved epoch is entered again."""

    @contextmanager
    def running(self, resume_from_checkpoint: Any) -> Iterator[str | None]:
        """Gives the folder that Trainer is to resume from."""
        args, handler = self._trainer.args, self._trainer.callback_handler
        asked = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        ours = [self._lending, self._flags, self] if self._topology.world.size > 1 or self._open_run else [self]
        self._integration.begin(self.load_best_model)
        for tracker in (each for each in handler.callbacks if type(each).__module__.startswith(_TRACKERS)):
            outlive_full_disk(tracker)
        handler.callbacks += ours
        if self._node_logs:
            ours.append(self._node_logs)
            handler.callbacks.insert(0, self._node_logs)
        quiet = self._node_logs.unprinted(handler.callbacks) if self._node_logs else nullcontext()
        try:
            with self._preemption.watching(), rescuing(self._rescues), explained(EVERYONE), quiet, ExitStack() as stack:
                self._topology.world.retry_on_departure(partial(self._choose_start, asked))
                if self._open_run:
                    stack.enter_context(self._open_run.notes.training_to_the_end())
                    stack.enter_context(changed(handler, "call_event", partial(self._call_event, handler.call_event)))
                yield stack.enter_context(self._resumption.state_folder()) if self._resumption else None
                self._end()
        finally:
            self._resumption = None
            self._trainer._step_counts.splitting = False
            if flexdemo := flexdemo_in(self._trainer.optimizer):
                flexdemo.controls.set_share(None)
                if self._open_run:
                    hooks_of(flexdemo).follow_script(None)
            handler.callbacks[:] = [each for each in handler.callbacks if not any(each is own for own in ours)]

    def _choose_start(self, resume_from_checkpoint: Any) -> None:
        trainer, topology, saving = self._trainer, self._topology, self._checkpointing
        asked = agree_on_request(topology.world, Path(trainer.args.output_dir), resume_from_checkpoint)
        if self._open_run:
            self._open_start = OpenStart(trainer, topology, self._open_run, self._launch, saving.setup, asked)
            self._resumption, saving.identity = self._open_start.resume()
        elif choice := choose_under_launcher(trainer.args, topology, self._launch, asked):
            self._resumption = Resumption(trainer, topology, choice)
            saving.identity = self._resumption.identity
        else:
            saving.identity = checkpoint.new_identity(topology.world)
        saving.resumed, self._best_model = bool(self._resumption), BestModel(trainer, topology, saving.identity)

    def _call_event(self, original: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        assert self._open_run is not None
        with self._open_run.occupied(f"a callback's {event}"):
            return original(event, *args, **kwargs)

    def choose_batches(self, loader: Any, global_batch_size: int | None) -> Batches | DealtBatches | SplitBatches:
        trainer, topology, resumption = self._trainer, self._topology, self._resumption
        position, saved = (resumption.position, resumption.rows_per_step) if resumption else (DataPosition(), None)
        rows_per_batch = trainer_internals.batch_size(trainer) * trainer.accelerator.num_processes
        if rows := rows_to_split(trainer, topology, loader, global_batch_size, saved):
            self._batches = SplitBatches(trainer, loader, topology, rows, position)
        elif self._open_run or position.deal is not None:
            self._batches = DealtBatches(trainer, loader, topology, rows_per_batch)
            self._batches.begin(*((position, resumption.rows_per_batch) if resumption else (None, 0)))
        else:
            self._batches = Batches(trainer, loader, topology, rows_per_batch, position)
        trainer._step_counts.splitting = bool(rows)
        return self._batches

    def plan(self, epochs: int, steps_per_epoch: int, max_steps: int) -> tuple[int, int]:
        """The epochs and the steps at which the run ends."""
        batches, resumption = self._batches, self._resumption
        if resumption is not None and not isinstance(batches, DealtBatches):
            epochs, max_steps = resumption.plan(
                batches.sized, batches.rows_per_batch, epochs, steps_per_epoch, max_steps
            )
        epochs, max_steps = current_run().as_founded("the epochs and the steps", (epochs, max_steps))
        return batches.plan(epochs, max_steps) if isinstance(batches, DealtBatches) else (epochs, max_steps)

    def first_position(self) -> tuple[int, int]:
        return self._batches.position.epoch, self._batches.position.batches

    def epoch_length(self) -> int | None:
        """This process's batches in the present epoch, where they may be others than its loader's length."""
        return self._batches.epoch_length() if isinstance(self._batches, DealtBatches) else None

    def restore(self) -> None:
        """A callback may add the saved run's groups or adapters in `on_train_begin`, so a state that has more waits."""
        self._restores_late = bool(self._resumption and self._resumption.lacks_parts())
        if self._resumption and not self._restores_late:
            # That call must also find trained what it did in the saved run, or it may not register its hooks.
            with model_changes.keeping_trained(self._trainer.model):
                self._restore()

    def _restore(self) -> None:
        if self._resumption:
            with self._open_start.explaining() if self._open_start else nullcontext():
                self._resumption.restore()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._restores_late:
            self._restore()
        if self._resumption:
            self._resumption.restore_trained()
            self._resumption.begin()
            if self._open_start and self._open_start.is_automatic:
                self._resumption.restore_callbacks()
        self._logs.begin()
        if isinstance(self._batches, DealtBatches):
            self._batches.follow_epochs()
        FIGURES.begin(self._trainer.state.global_step, self._trainer.state.max_steps)
        if Rescue.applies(self._trainer, self._topology):
            self._rescues.append(Rescue(self._trainer, self._topology, self._checkpointing, self._batches))
        if self._open_run and (flexdemo := flexdemo_in(self._trainer.optimizer)):
            assert not isinstance(self._batches, Batches)
            sigterm, save = self._preemption.sigterm, self._save_before_stopping
            self._script = TrainerScript(self._trainer, self._batches, self._flags, sigterm, save)
            hooks_of(flexdemo).follow_script(self._script)
            if not self._open_run.seat.late:
                self._open_run.founding.admit({FIRST_STEP: self._trainer.state.global_step})
            elif self._open_run.is_arriving and isinstance(self._batches, SplitBatches):
                self._batches.try_speed()
            if not self._open_run.is_arriving:
                self._note_member()

    def _note_member(self) -> None:
        assert self._open_start is not None
        self._open_start.note_member(self._checkpointing.identity)
        self._best_model.share()

    @contextmanager
    def reading(self, epoch: int) -> Iterator[None]:
        trainer = self._trainer
        if self._resumption:
            if self._resumption.position.batches:
                self._resumption.restore_trained()
            self._batches.resume_epoch(trainer.args.gradient_accumulation_steps)
            set_random_state(self._resumption.random_state, trainer.args.device)
            self._resumption = None
        elif self._script and self._script.has_moved:
            self._script.has_moved = False
        else:
            self._batches.start_epoch(epoch)
        # Above any subclass's methods, which may wrap the iterator that they get, or change the loss.
        with ExitStack() as stack:
            step = partial(_noted, partial(trainer._step_counts.run, trainer.training_step))
            if isinstance(self._batches, SplitBatches):
                step = partial(self._batches.steps.run, trainer.training_step)
                operations = partial(self._batches.steps.count_operations, trainer.floating_point_ops)
                stack.enter_context(changed(trainer, "floating_point_ops", operations))
            else:
                step = partial(self._batches.steps.run, step)
            stack.enter_context(averaging_for_callbacks(trainer, self._topology.replica))
            stack.enter_context(changed(trainer, "get_batch_samples", partial(self._fetch, trainer.get_batch_samples)))
            stack.enter_context(changed(trainer, "training_step", partial(self._logs.record, step)))
            yield

    def _fetch(self, *args: Any) -> Any:
        if self._script and self._between_steps:
            self._pass_boundary(self._script)
        for rescue in self._rescues:
            rescue.mark()
        began = WAITS.busy_clock()
        fetched = self._batches.fetch(*args)
        FIGURES.note_data(WAITS.busy_clock() - began)
        if self._script:
            self._script.rows = self._batches.node_rows
        return fetched

    def _pass_boundary(self, script: TrainerScript) -> None:
        """Here, after the logs, evaluation and checkpoint of the step before, nodes come and go."""
        flexdemo, nodes, self._between_steps = flexdemo_in(self._trainer.optimizer), self._topology.link.size, False
        assert flexdemo is not None
        self._best_model.share()
        hooks_of(flexdemo).between_steps()
        self._note_member()
        if self._topology.link.size != nodes and (why := self._integration.why_nodes_are_fixed(joining=False)):
            self._save_before_stopping()
            raise RuntimeError(f"The run cannot go on with other nodes: {why} Its last step is saved.")
        if script.has_moved:
            raise Moved

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._preemption.start_poll()

    def on_step_end(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        """The answer has come beside a blocking exchange; otherwise it gets a step to travel behind."""
        self._batches.end_step()
        self._between_steps = True
        flexdemo = flexdemo_in(optimizer)
        blocking = flexdemo is None or waits_in_every_step(flexdemo)
        self._preemption.finish_polls(leave=0 if blocking or state.global_step >= state.max_steps else 1)

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Around the log, the evaluation and the save that are due."""
        if self._node_logs and self._trainer.control.should_log:
            self._node_logs.start()
        occupied = self._open_run.occupied("an evaluation or a save") if self._open_run else nullcontext()
        with occupied, self._logs.logging(), changed(self._lending, "log_is_due", self._trainer.control.should_log):
            yield

    def save(self) -> None:
        self._checkpointing.note_if_best()
        self._topology.world.retry_on_departure(self._save_unless_aside)

    @property
    def _is_aside(self) -> bool:
        """A node that was put out of an open run may have other weights than the run."""
        return bool(self._open_run and self._open_run.roster.following)

    def _save_unless_aside(self) -> None:
        if self._is_aside:
            return
        if self._trainer.args.save_only_model:
            self._checkpointing.save_model()
        else:
            self._save()
        self._best_model.keep()

    def _save(self) -> bool:
        self._logs.share_losses()
        return self._checkpointing.save(self._batches.position, self._batches.rows_per_batch, self._is_aside)

    def _save_before_stopping(self) -> None:
        """With all members, or by itself on a node that has stepped aside."""
        saving, run = self._checkpointing, self._open_run
        if run is None or saving.saved_step == self._trainer.state.global_step:
            return
        is_taken = False
        with suppress(OSError):  # the save then fails too, and says so
            if self._is_aside and run.process == 0:  # nodes that leave together may share a disk
                is_taken = not checkpoint.claim(saving.folder, saving.identity, run.facts[IDENTITY]["began"])
        if not self._topology.replica.anywhere(is_taken) and self._topology.world.retry_on_departure(self._save):
            run.say(f"Step {self._trainer.state.global_step} is saved in {saving.folder}.")

    def exit_if_preempted(self) -> None:
        if not self._preemption.agreed:
            return
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._checkpointing.saved_step != step:
            self._save()
            trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        warnings.warn(f"A node was told to stop, so all have saved step {step}, and exit.", stacklevel=2)
        raise SystemExit(EXIT_CODE)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Trainer also ends the epoch when it stops in the middle of one."""
        if self._batches.used_up or not self._trainer.control.should_training_stop:
            self._batches.start_epoch(self._batches.position.epoch + 1)

    def finish(self) -> None:
        self._preemption.start_poll()
        self._preemption.finish_polls(leave=0)
        self.exit_if_preempted()
        self._best_model.finish_sharing()
        self._logs.share_losses()
        self._integration.before_log()
        trainer, step = self._trainer, self._trainer.state.global_step
        if earlier := trainer_internals.first_step(trainer):
            # The sum covers the whole run, and Trainer divides it by the steps of this call.
            losses = trainer_internals.losses_of(trainer)
            share = (losses.logged_sum + losses.unlogged_sum) / step * max(step - earlier, 0.001)
            trainer_internals.set_losses(trainer, losses._replace(logged_sum=share, unlogged_sum=0.0))

    def load_best_model(self) -> None:
        self._best_model.load()

    def _end(self) -> None:
        args, state = self._trainer.args, self._trainer.state
        self._best_model.tidy()
        if args.save_only_model and args.save_total_limit == 1 and state.best_model_checkpoint:
            self._checkpointing.rotate(1, Path(state.best_model_checkpoint).name)
        if self._open_start:
            self._open_start.note_end(state.global_step, state.max_steps)


def _noted(training_step: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
    FIGURES.note_batch(inputs)
    FIGURES.note_loss(loss := training_step(model, inputs, *args, **kwargs))
    return loss
