"""What every Trainer of ours does: it shards the model with our plugin, and trains it with FlexDeMo.

This overrides Trainer's public methods, and `TrainerOverrides` its private ones. Both hand over to the objects
that are declared here, which hold the state.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from .._upstream import accelerate_internals, torch_internals, trainer_internals
from .._upstream.patching import changed, wrap_method
from .._upstream.trainer_overrides import TrainerOverrides
from ..config import DetonationConfig
from ..distributed.parameters import reshard
from ..distributed.topology import Topology
from ..fsdp.full_state_dict import save_full_model
from ..plugin import unsupported
from . import start_checks
from .accelerator_setup import AcceleratorSetup
from .batches.split_batches import SizedLoader
from .callbacks import FinishAndLog, lending_after, shared_weights
from .checkpoints.hub_uploads import HubUploads
from .evaluation.evaluation import Evaluation
from .integrations import Integration, integration_for
from .losses.step_counts import StepCounts
from .param_groups import build_from_class, build_optimizer, is_outgrown
from .run_kinds import UnderLauncher, run_kind_of
from .training_logs import TrainingLogs
from .training_run import TrainingRun


class ShardedTrainer(TrainerOverrides):
    """The methods that our Trainers have, and that a plain Trainer takes on when it gets one of our objects."""

    _detonation: DetonationConfig | None = None
    """The config as the user gave it, to the mixin or to a `DetonationCallback`."""
    _optimizer_settings: dict[str, Any]
    """The settings of a FlexDeMo that the constructor was given, as an object or as a class."""
    _built_optimizer: Any = None
    optimizer: Any
    # These are made with the Accelerator.
    _run_kind: UnderLauncher
    _topology: Topology
    _accelerator_setup: AcceleratorSetup
    _evaluation: Evaluation
    _hub_uploads: HubUploads
    _step_counts: StepCounts
    _training_logs: TrainingLogs
    _integration: Integration
    _training_run: TrainingRun
    """That of the latest call of `train`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # First, so that the user's callbacks see our metrics, and the final weights at the end.
        ours = [FinishAndLog()]
        # We always do what enable_jit_checkpoint asks. Its own callback would save on the signalled process alone.
        theirs = [each for each in self.callback_handler.callbacks if type(each).__name__ != "JITCheckpointCallback"]
        self.callback_handler.callbacks[:] = ours + theirs
        lending = partial(lending_after, self._accelerator_setup.plugin._models.order)
        for event in ("on_prediction_step", "on_evaluate", "on_predict"):  # which also come outside of training
            wrap_method(self.callback_handler, event, lending)
        self._run_kind.follow_main_process(self._topology)

    def is_world_process_zero(self) -> bool:
        return self._run_kind.is_main_process(by_rank=super().is_world_process_zero())

    def create_accelerator_and_postprocess(self) -> None:
        self._run_kind = run_kind_of(self)
        self._accelerator_setup = AcceleratorSetup(self, self._detonation, self._optimizer_settings)
        # Trainer refuses this beside load_best_model_at_end, which `BestModel` takes care of.
        with changed(self.args, "save_only_model", False):
            super().create_accelerator_and_postprocess()
        self._topology = self._accelerator_setup.plugin._topology
        self._evaluation, self._step_counts = (
            self._run_kind.evaluation(self._topology),
            StepCounts(self, self._topology),
        )
        self._hub_uploads = HubUploads(self, self._topology.world)
        self._integration = integration_for(self, self._accelerator_setup.plugin)
        self._training_logs = TrainingLogs(self, self._topology, self._step_counts, self._integration)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        reshard(self.model)
        # A scheduler of the user's own would stay with the old optimizer.
        if self.lr_scheduler is None and is_outgrown(self._built_optimizer, self.optimizer, self.model):
            accelerate_internals.forget_optimizer(self.accelerator, self.optimizer)
            self.optimizer = None
        if self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        given: Any = self.optimizer_cls_and_kwargs
        # Trainer chooses what decays, and shows its groups to an optimizer class only.
        self.optimizer_cls_and_kwargs: Any = torch.optim.Optimizer, {"defaults": {}}
        try:
            groups = self._integration.param_groups() or super().create_optimizer(*args, **kwargs).param_groups
        finally:
            self.optimizer = None
            self.optimizer_cls_and_kwargs = given
        if given is not None:
            self.optimizer = self._built_optimizer = build_from_class(given[0], given[1], self.args, groups)
            return self.optimizer
        setup = self._accelerator_setup
        self.optimizer = build_optimizer(self.model, self.args, setup.config, setup.timeout_seconds, groups)
        self._built_optimizer = self.optimizer
        with_betas = [each for each in self.optimizer.controls.group_settings if "betas" in each]
        if all(each.get("grad_scaling") and "adamw" not in each["update"] for each in with_betas):
            unsupported.warn_of_unused_adam_arguments(self.args, scales=bool(with_betas))
        return self.optimizer

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self._accelerator_setup.plugin._models.order.meet()
        start_checks.check_arguments(self, self._topology)
        start_checks.check_models(self, self._topology)
        self._training_run = self._run_kind.training(self._topology)
        with self._evaluation.draws.training(), self._training_run.running(resume_from_checkpoint) as state_folder:
            result = super().train(state_folder, *args, **kwargs)
        self._integration.after_training()
        return result

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        self._run_kind.check_rows(self._topology, dataloader)
        batches = self._training_run.choose_batches(dataloader, self._accelerator_setup.config.global_batch_size)
        start_checks.check_batches(self, self._topology, batches.sized)
        rows = round(batches.rows_per_batch * args.gradient_accumulation_steps)
        with changed(self, "get_total_train_batch_size", lambda args: rows):
            epochs, steps_per_epoch, *others, max_steps = super().set_initial_training_values(args, batches.sized)
        epochs, max_steps = self._training_run.plan(epochs, steps_per_epoch, max_steps)
        return epochs, steps_per_epoch, *others, max_steps

    def num_examples(self, dataloader: Any) -> int:
        return len(dataloader.dataset) if isinstance(dataloader, SizedLoader) else super().num_examples(dataloader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        return self._step_counts.count(partial(super().get_batch_samples, epoch_iterator, num_batches, device))

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._integration.stepping():
            loss = super().training_step(model, *args, **kwargs)
        return self._step_counts.reweigh(model, loss)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        loss, outputs = self._step_counts.losses.compute_loss(super().compute_loss, model, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def store_flos(self) -> None:
        self._training_logs.store_flos()

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        order = self._accelerator_setup.plugin._models.order
        order.meet()
        loop = partial(lending_after, order, super().evaluation_loop, dataloader, description, *args, **kwargs)
        return self._evaluation.run(
            loop, dataloader, description == "Prediction", kwargs.get("metric_key_prefix", "eval")
        )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a model that loads without this package. Every process must call this; nothing crosses the link."""
        folder = output_dir or self.args.output_dir
        write = partial(trainer_internals.write_model, self, folder) if self.args.should_save else None
        with shared_weights(self.optimizer):
            save_full_model(torch_internals.uncompiled(self.model), self._topology.replica, folder, write)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("hf_detonation does not support hyperparameter_search: launch a run for each trial.")
