"""The part of our Trainers that saves checkpoints, resumes from them, and stops on SIGTERM."""

import itertools
import logging
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from .. import checkpoint
from .._upstream import _compat
from .._upstream.patching import changed
from ..checkpoint.random_state import get_random_state, set_random_state
from ..distributed import agreement
from ..distributed.channel import waiting_for
from ..distributed.topology import Topology
from ..fsdp.model_files import ModelFiles
from ..plugin.data_position import DataOrder
from ..plugin.streams import Stream
from .callbacks import FollowRun, flexdemo_in, shared_weights
from .preemption import EXIT_CODE, Termination, shelter_worker
from .restarts import Launch

_PREFIX = "checkpoint-"
_STATE_FILE = "trainer_state.json"
# A resume is bit-exact only if these arguments are as they were.
_ARGUMENTS = (
    *("seed", "data_seed", "per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm"),
    *("max_steps", "num_train_epochs", "lr_scheduler_type", "warmup_steps", "bf16", "fp16"),
)
# These are part of the optimizer's state, so the saved values win, as in a stock Trainer.
_RESTORED = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


class ResumableTrainer(Trainer):
    control: Any
    _total_loss_scalar: float
    _topology: Topology
    _resumed: checkpoint.Checkpoint | None = None
    _replayed: Iterator[Any] | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._launch, self._termination = Launch(self.args.output_dir), Termination(self._topology)
        self._order, self._saved_at, self._unwanted = DataOrder(), -1, set[str]()
        follow = FollowRun(self._termination, self._begin, self._end_epoch)
        self.callback_handler.callbacks.append(follow)
        try:
            with self._termination.watching(), waiting_for("the other processes", other_work=True):
                asked = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
                if (choice := self._choose_checkpoint(asked)) is None:
                    return super().train(None, *args, **kwargs)
                self._resumed, self._unwanted = checkpoint.Checkpoint(self._topology, choice), set(choice.passed_over)
                # Trainer reads its state from a file, which a node with an empty disk does not have.
                with tempfile.TemporaryDirectory() as folder:
                    state = self._resumed.values.get("trainer_state")
                    if state is None:
                        raise ValueError(f"{choice.folder} is from accelerator.save_state; use load_state for it.")
                    TrainerState(**state | {"best_model_checkpoint": None}).save_to_json(f"{folder}/{_STATE_FILE}")
                    self._resumed_from = choice.folder
                    return super().train(folder, *args, **kwargs)
        finally:
            self._resumed = self._replayed = None
            self.callback_handler.callbacks.remove(follow)

    def _choose_checkpoint(self, asked: Any) -> checkpoint.Choice | None:
        world, root = self._topology.world, Path(self.args.output_dir)
        asked = {"true": True, "false": False}.get(str(asked).lower(), asked) or False  # a flag is always text
        agreement.agree(world, {"resume_from_checkpoint": asked if isinstance(asked, bool) else "a folder"})
        restarted = {name for names in world.gather_json(self._launch.restarted) for name in names}
        if restarted and asked is not True:
            choice = checkpoint.choose(self._topology, root, lambda saved: not restarted.isdisjoint(saved.launches))
            if choice is not None:
                return choice
        if asked is False:
            if any(root.glob(f"{_PREFIX}*")) and self.args.save_strategy != "no" and not restarted:
                warnings.warn(
                    f"{root} holds checkpoints, and this run starts anew and may replace them. To go on from them, "
                    "pass resume_from_checkpoint=True.",
                    stacklevel=2,
                )
            return None
        path = root if asked is True else Path(asked).expanduser()
        if choice := checkpoint.choose(self._topology, path):
            return choice
        states = [path / _STATE_FILE] * (asked is not True) + list(path.glob(f"{_PREFIX}*/{_STATE_FILE}"))
        if world.anywhere(any(state.exists() and not checkpoint.is_ours(state.parent) for state in states)):
            raise ValueError(
                f"What {path} holds was saved with save_only_model or by another Trainer, so it has no replica's "
                "momentum. Load its weights with from_pretrained, and start a new run."
            )
        if asked is not True:
            raise ValueError(f"No node has a finished checkpoint at {path}; check the path of resume_from_checkpoint.")
        warnings.warn(f"No node has a checkpoint in {path} yet, so the run starts at step 0.", stacklevel=2)
        return None

    def _facts_of_run(self) -> dict[str, Any]:
        facts = {name: str(getattr(self.args, name, None)) for name in (*_ARGUMENTS, *_RESTORED)}
        return facts | {"training rows": len(self.train_dataset) if has_length(self.train_dataset) else None}

    def _rows_per_batch(self) -> int:
        return self._train_batch_size * self._topology.world.size

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, steps_per_epoch, *others, max_steps = super().set_initial_training_values(args, dataloader)
        self._loader = dataloader
        if getattr(dataloader, "num_workers", 0):
            base = getattr(dataloader, "base_dataloader", dataloader)
            base.worker_init_fn = partial(shelter_worker, base.worker_init_fn)
        if self._resumed is None:
            return epochs, steps_per_epoch, *others, max_steps
        values, accumulation = self._resumed.values, args.gradient_accumulation_steps
        order = self._order = DataOrder(**values["data_order"])
        if (values["rows_per_batch"], values["accumulation"]) != (self._rows_per_batch(), accumulation):
            order.rescale(values["rows_per_batch"], self._rows_per_batch(), accumulation)
        if args.ignore_data_skip:
            order.batches, order.fetch_start, order.ended = 0, 0, False
        if has_length(dataloader):
            # After a change of layout, the steps taken are not those that the position in the data would suggest.
            order.batches = min(order.batches, len(dataloader))
            position = order.epoch * steps_per_epoch + math.ceil(order.batches / accumulation)
            extra = values["trainer_state"]["global_step"] - position
            max_steps += extra if args.max_steps <= 0 and not args.ignore_data_skip else 0
            epochs = math.ceil((max_steps - extra) / steps_per_epoch)
        return epochs, steps_per_epoch, *others, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **kwargs)
        return self._order.epoch, self._order.batches

    def _begin(self) -> None:
        if self._resumed is None:
            return
        values, state = self._resumed.values, self.state
        self._total_loss_scalar, unlogged, self._globalstep_last_logged = values["losses"]
        self._tr_loss.fill_(unlogged)
        if best := values["trainer_state"]["best_model_checkpoint"]:  # the path was another disk's, or has moved
            beside = self._resumed_from.resolve().parent / Path(best).name
            there = self._topology.world.anywhere(checkpoint.is_ours(beside))
            state.best_model_checkpoint = os.fspath(beside if there else Path(self.args.output_dir, beside.name))
        if self.args.local_process_index == 0:  # as a warning, since nothing less is shown by default
            place = f"step {state.global_step} of {state.max_steps}"
            logging.getLogger("hf_detonation").warning("Resuming from %s, at %s.", self._resumed_from, place)

    def _load_optimizer_and_scheduler(self, checkpoint_folder: str | None) -> None:
        """Restores everything: by now the model is sharded, and the optimizer and the scheduler exist."""
        if self._resumed is None:
            return
        values = self._resumed.values
        self._resumed.restore(self._run())
        self.lr_scheduler.load_state_dict(values["scheduler"])
        if self.accelerator.scaler is not None and values["scaler"]:
            self.accelerator.scaler.load_state_dict(values["scaler"])
        changes = [
            f"{name} was {was} and is {now}" + (", but the saved value holds" if name in _RESTORED else "")
            for name, now in self._facts_of_run().items()
            if (was := values["arguments"].get(name, now)) != now
        ]
        if changes:
            warnings.warn(f"This run differs from the one that it resumes: {'; '.join(changes)}.", stacklevel=2)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """See `_load_optimizer_and_scheduler`."""

    def _load_rng_state(self, *args: Any, **kwargs: Any) -> None:
        """See `_run_epoch`."""

    def _run_epoch(self, *args: Any, epoch: int, train_dataloader: Any, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # Trainer would take one more step of a finished run
            self.control.should_training_stop = True
            return
        if self._resumed is None:
            self._order, self._replayed = DataOrder.starting(epoch, train_dataloader), None
        else:
            self._replayed = self._order.replay(train_dataloader, self.args.gradient_accumulation_steps)
            set_random_state(self._resumed.values["random"], self.args.device)
            self._resumed = None
        self._stream: Stream | None = None
        # Above any subclass's method, which may wrap the iterator that it gets.
        with changed(self, "get_batch_samples", partial(self._next_batches, self.get_batch_samples)):
            super()._run_epoch(*args, epoch=epoch, train_dataloader=train_dataloader, **kwargs)

    def _next_batches(self, get: Callable[..., Any], epoch_iterator: Iterator[Any], count: int, device: Any) -> Any:
        order, source = self._order, self._replayed or epoch_iterator
        if has_length(self._loader):
            random_before, order.ahead_random, taken = get_random_state(), None, itertools.count()
            samples = get((batch for batch, _ in zip(source, taken, strict=False)), count, device)
            order.fetched(next(taken), random_before)
            return samples
        random_before = order.ahead_random or get_random_state()
        stream = self._stream = self._stream or Stream(source, count, self._topology, order.ended)
        batches = stream.take()
        order.ended, order.ahead_random = stream.ended, None if stream.ended else get_random_state()
        stream.read_ahead()
        if not batches and not order.batches:
            raise ValueError(
                "A rank's share of the training stream has no whole batch, so no step can be taken. Give every "
                "process some rows, or pass a stream that can be read more than once."
            )
        order.fetched(len(batches), random_before)
        return get(iter(batches), len(batches), device)

    def _end_epoch(self) -> None:
        """Trainer also ends the epoch when it stops in the middle of one."""
        used_up = has_length(self._loader) and self._order.batches >= len(self._loader)
        if used_up or not self.control.should_training_stop:
            self._order = DataOrder.starting(self._order.epoch + 1, self._loader)

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *a: Any, **k: Any) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *a, **k)
        self._exit_if_terminated(trial)

    def _exit_if_terminated(self, trial: Any) -> None:
        if self._termination.agreed:
            if self._saved_at != self.state.global_step:
                self._save_run(trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            warnings.warn(f"A node got SIGTERM, so all have saved step {self._saved_at}, and exit.", stacklevel=2)
            raise SystemExit(EXIT_CODE)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.save_only_model:
            super()._save_checkpoint(model, trial)
            return
        if self.state.best_global_step == self.state.global_step:  # the best step may be one that is never saved
            folder = Path(self._get_output_dir(trial=trial), f"{_PREFIX}{self.state.global_step}")
            self.state.best_model_checkpoint = os.fspath(folder)
        self._save_run(trial)

    def _save_run(self, trial: Any) -> None:
        root, name = Path(self._get_output_dir(trial=trial)), f"{_PREFIX}{self.state.global_step}"
        self.store_flos()
        exportable = [
            each for each in (*self.callback_handler.callbacks, self.control) if isinstance(each, ExportableState)
        ]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
        scaler = self.accelerator.scaler
        values = {
            "trainer_state": asdict(self.state),
            "losses": [self._total_loss_scalar, self._tr_loss.item(), self._globalstep_last_logged],
            "scheduler": self.lr_scheduler.state_dict(),
            "scaler": None if scaler is None else scaler.state_dict(),
            "random": get_random_state(self.args.device),
            "data_order": vars(self._order),
            "rows_per_batch": self._rows_per_batch(),
            "accumulation": self.args.gradient_accumulation_steps,
            "arguments": self._facts_of_run(),
        }
        with shared_weights(self.optimizer):
            model_files = ModelFiles(_compat.uncompiled(self.model), self._topology.replica)

        def write(folder: Path) -> None:
            model_files.write(folder)
            if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(folder)
            self.state.save_to_json(os.fspath(folder / _STATE_FILE))

        checkpoint.save(self._topology, root / name, self._run(model_files.left_out), values, write, self._launch.names)
        set_random_state(values["random"], self.args.device)
        self._saved_at = self.state.global_step
        self._unwanted.discard(name)
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            self.save_model(_internal_call=True)
            self._push_from_checkpoint(os.fspath(root / name))
        keep = {name, Path(self.state.best_model_checkpoint or name).name}
        checkpoint.rotate(self._topology.world, root, _PREFIX, self.args.save_total_limit, keep, self._unwanted)

    def _run(self, left_out: Any = ()) -> checkpoint.Run:
        optimizer = flexdemo_in(self.optimizer)
        assert optimizer is not None
        return checkpoint.Run([_compat.uncompiled(self.model)], [optimizer], left_out)

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        self._termination.ask()
        self._termination.hear(leave=0)
        self._exit_if_terminated(trial)
        if earlier := getattr(self, "_initial_global_step", 0):
            # The sum covers the whole run, and Trainer divides it by the steps of this call.
            mean = (self._total_loss_scalar + self._tr_loss.item()) / self.state.global_step
            self._total_loss_scalar = mean * max(self.state.global_step - earlier, 0.001)
            self._tr_loss.zero_()
        # With a limit of 1, Trainer would now delete the last checkpoint, on the first node alone.
        with changed(self.args, "save_total_limit", self.args.save_total_limit if self.args.save_only_model else None):
            return super()._finalize_training(trial, *args, **kwargs)

    def _load_best_model(self) -> None:
        if self.args.save_only_model:  # `KeepBestModel` does it, on the nodes that have no copy on disk too
            return
        run, path = self._run(), Path(self.state.best_model_checkpoint)
        run.optimizers[0].finish()  # or it would move the best weights later
        problem = f"No node has {path}."
        try:
            choice = checkpoint.choose(self._topology, path, strict=False)
        except checkpoint.Damaged as error:
            choice, problem = None, str(error)
        if choice is None:
            warnings.warn(f"The model keeps its last weights, as the best cannot be loaded. {problem}", stacklevel=2)
        else:
            checkpoint.Checkpoint(self._topology, choice).restore_weights(run)
