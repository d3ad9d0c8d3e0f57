"""Every private method of `Trainer` that we override. Each hands over to an object from `trainer/`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Protocol

from transformers import Trainer

from .patching import changed


class Moved(Exception):
    """Raised as a step's batches are fetched: the run stands elsewhere, and the epoch's loop must be entered there."""


class Setup(Protocol):
    def add_plugin(self, accelerator_args: dict[str, Any]) -> dict[str, Any]: ...
    def check_optimizer(self) -> None: ...


class Evaluation(Protocol):
    def with_length(self, dataset: Any) -> Any: ...


class StepCounts(Protocol):
    def track_inputs(self, inputs: Any, original: Callable[[Any], None]) -> None: ...


class TrainingRun(Protocol):
    def first_position(self) -> tuple[int, int]: ...
    def epoch_length(self) -> int | None: ...
    def restore(self) -> None: ...
    def reading(self, epoch: int) -> AbstractContextManager[None]: ...
    def between_steps(self) -> AbstractContextManager[None]: ...
    def save(self) -> None: ...
    def finish(self) -> None: ...
    def load_best_model(self) -> None: ...


class TrainerOverrides(Trainer):
    """In the order in which a run meets them."""

    _accelerator_setup: Setup
    _evaluation: Evaluation
    _step_counts: StepCounts
    _training_run: TrainingRun

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        return self._accelerator_setup.add_plugin(super()._build_accelerator_args(**kwargs))

    def _validate_args(self) -> None:
        # Trainer refuses `optimizers` under FSDP because sharding replaces parameters. The plugin rebinds them.
        with changed(self, "is_fsdp_enabled", False):
            super()._validate_args()
        self._accelerator_setup.check_optimizer()

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        dataset = dataset if is_training else self._evaluation.with_length(dataset)
        return super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **kwargs)
        return self._training_run.first_position()

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """The weights come with the optimizer."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """By now the model is sharded, and the optimizer and the scheduler exist."""
        self._training_run.restore()

    def _load_rng_state(self, *args: Any, **kwargs: Any) -> None:
        """The generators are restored as the epoch is entered."""

    def _run_epoch(self, *args: Any, epoch: int, **kwargs: Any) -> None:
        moved, (epoch, _) = False, self._training_run.first_position()  # the loop's own lags once the run has moved
        while self.state.global_step < self.state.max_steps:  # Trainer would take one more step of a finished run
            skipping = changed(self.args, "ignore_data_skip", False) if moved else nullcontext()
            with suppress(Moved), skipping, self._training_run.reading(epoch):
                if length := self._training_run.epoch_length():
                    steps = -(-length // self.args.gradient_accumulation_steps)
                    kwargs |= {"steps_in_epoch": length, "num_update_steps_per_epoch": steps}
                return super()._run_epoch(*args, epoch=epoch, **kwargs)
            moved, (epoch, batches) = True, self._training_run.first_position()
            kwargs |= {"resume_from_checkpoint": "", "epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
        self.control.should_training_stop = True
        return None

    def _track_num_input_tokens(self, inputs: Any) -> None:
        self._step_counts.track_inputs(inputs, super()._track_num_input_tokens)

    def _mixed_mesh_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.unscale_gradients()  # which Trainer forgets for a model with scalar parameters
        return super()._mixed_mesh_grad_norm(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        with self._training_run.between_steps():
            super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._training_run.save()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._training_run.finish()
        # With a limit of 1, Trainer would now delete all checkpoints but the best, whichever run has written them.
        with changed(self.args, "save_total_limit", None):
            return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        self._training_run.load_best_model()
