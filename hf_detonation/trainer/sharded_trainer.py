"""What every Trainer of ours does: it shards the model with our plugin, and trains it with FlexDeMo."""

from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.trainer_utils import has_length

from .._upstream import _compat
from .._upstream.patching import changed
from ..config import DetonationConfig
from ..distributed import agreement
from ..distributed.parameters import reshard
from ..fsdp.full_state_dict import save_full_model
from ..optimizer import FlexDeMo
from ..plugin import DetonationPlugin, unsupported
from ..plugin.launch import let_peers_connect
from .callbacks import FinishAndLog, KeepBestModel, shared_weights
from .checkpointing import ResumableTrainer
from .evaluation import EvaluatingTrainer
from .param_groups import build_optimizer
from .step_counts import CountingTrainer
from .token_count_probe import watch_token_count

# Arguments that decide which collectives a process enters, or which rows it reads.
_SHARED = (
    *("max_steps", "num_train_epochs", "gradient_accumulation_steps", "average_tokens_across_devices"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("logging_strategy", "logging_steps", "eval_strategy", "eval_steps", "save_strategy", "save_steps"),
    *("logging_first_step", "eval_on_start", "eval_delay", "load_best_model_at_end", "include_num_input_tokens_seen"),
    *("seed", "data_seed", "per_device_train_batch_size", "ignore_data_skip", "bf16", "fp16"),
    *("save_only_model", "metric_for_best_model", "greater_is_better", "push_to_hub", "hub_strategy"),
)


class ShardedTrainer(ResumableTrainer, EvaluatingTrainer, CountingTrainer):
    _detonation: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._watching_token_count = False
        self._given_optimizer = (kwargs.get("optimizers") or [None])[0]
        super().__init__(*args, **kwargs)
        # First, so that the user's callbacks see our metrics, and the final weights at the end.
        ours = [FinishAndLog(), *[KeepBestModel()] * (self.args.load_best_model_at_end and self.args.save_only_model)]
        # We always do what enable_jit_checkpoint asks. Its own callback would save on the signalled process alone.
        theirs = [each for each in self.callback_handler.callbacks if type(each).__name__ != "JITCheckpointCallback"]
        self.callback_handler.callbacks[:] = ours + theirs

    def create_accelerator_and_postprocess(self) -> None:
        let_peers_connect(self._timeout_seconds())
        if not isinstance(self._detonation, DetonationConfig | None):
            raise ValueError(f"detonation={self._detonation!r} is not a DetonationConfig; pass DetonationConfig(...).")
        self._detonation = self._detonation or DetonationConfig()
        unsupported.check_training_arguments(self.args)
        # Trainer refuses this beside load_best_model_at_end, which `KeepBestModel` takes care of.
        with changed(self.args, "save_only_model", False):
            super().create_accelerator_and_postprocess()

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        accelerator_args = super()._build_accelerator_args(**kwargs)
        parallelism = accelerator_args.pop("parallelism_config", None)
        configured = None if parallelism is None else unsupported.parallelism_shard_size(parallelism)
        fsdp_args = (self.args.fsdp_plugin_args or {}) | {"state_dict_type": "FULL_STATE_DICT"}
        _compat.forget_accelerator()
        self._plugin = DetonationPlugin(
            shard_size=self._detonation.shard_size or configured, timeout_seconds=self._timeout_seconds(), **fsdp_args
        )
        self._plugin._own_loop, self._topology = False, self._plugin._topology
        if self._plugin._device.type == "cpu":  # Trainer's own collectives; with use_cpu it ignores ddp_timeout
            dist.group.WORLD.set_timeout(timedelta(seconds=self._timeout_seconds()))  # type: ignore[union-attr]
        self.args._n_gpu = min(self.args.n_gpu, 1)  # one process drives one GPU, never DataParallel
        return accelerator_args | {"fsdp_plugin": self._plugin}

    def _timeout_seconds(self) -> float:
        of_optimizer = isinstance(self._given_optimizer, FlexDeMo) and self._given_optimizer._given.get(
            "timeout_seconds"
        )
        return getattr(self._detonation, "timeout_seconds", None) or of_optimizer or self.args.ddp_timeout

    def _validate_args(self) -> None:
        # Trainer refuses `optimizers` under FSDP because sharding replaces parameters. The plugin rebinds them.
        self.is_fsdp_enabled = False
        super()._validate_args()
        self.is_fsdp_enabled = True
        given = self.optimizer_cls_and_kwargs[0] if self.optimizer_cls_and_kwargs else None
        given = given if self.optimizer is None else type(self.optimizer)
        if given is None:
            return
        if not (isinstance(given, type) and issubclass(given, FlexDeMo)):
            raise ValueError(
                f"{given.__name__} exchanges nothing between nodes, so they would train independent models. "
                "Leave the optimizer out, or pass a FlexDeMo; with method='dense' it is AdamW."
            )
        if replace(self._detonation, shard_size=None, timeout_seconds=None) != DetonationConfig():
            raise ValueError("Both an optimizer and settings for one in `detonation` were given; keep one of them.")

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        reshard(self.model)
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            return super().create_optimizer(*args, **kwargs)
        # Trainer chooses what decays, and shows its groups to an optimizer class only.
        self.optimizer_cls_and_kwargs: Any = torch.optim.Optimizer, {"defaults": {}}
        try:
            groups = super().create_optimizer(*args, **kwargs).param_groups
        finally:
            self.optimizer: Any = None
            self.optimizer_cls_and_kwargs = None
        self.optimizer = build_optimizer(self.model, self.args, self._detonation, self._timeout_seconds(), groups)
        if not any("betas" in group for group in self.optimizer.param_groups):
            unsupported.warn_of_unused_adam_arguments(self.args)
        return self.optimizer

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        facts = {name: str(getattr(self.args, name, None)) for name in _SHARED}
        agreement.agree(self._topology.world, facts)
        for name, model in vars(self).items():
            if isinstance(model, nn.Module):
                self._check_mesh(name, model)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _check_mesh(self, name: str, model: nn.Module) -> None:
        """Some subclasses shard a second model themselves, and `from_pretrained` can shard the first."""
        replica = self._plugin._mesh.mesh.tolist()
        if any(isinstance(p, DTensor) and p.device_mesh.mesh.tolist() != replica for p in model.parameters()):
            raise ValueError(
                f"The trainer's {name} is sharded over other ranks than this replica's {replica}, so its weights could "
                "cross the link at every step. Load it whole. For a reference model, pass it through "
                "trainer.accelerator.prepare, or train an adapter, which needs none."
            )

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("hf_detonation does not support hyperparameter_search: launch a run for each trial.")

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        sizes = {"batches per epoch": dataloader, "training rows": self.train_dataset}
        agreement.agree(self._topology.world, {name: len(of) if has_length(of) else None for name, of in sizes.items()})
        if has_length(dataloader) and not len(dataloader):
            raise ValueError(
                f"A rank's share of the training rows has no whole batch of {self._train_batch_size}, so no step can "
                "be taken. Lower the batch size, or set dataloader_drop_last=False."
            )
        return super().set_initial_training_values(args, dataloader)

    def _mixed_mesh_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.unscale_gradients()  # which Trainer forgets for a model with scalar parameters
        return super()._mixed_mesh_grad_norm(*args, **kwargs)

    def compute_loss(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self.model_accepts_loss_kwargs and not self._watching_token_count:
            self._watching_token_count = True
            watch_token_count(_compat.uncompiled(model), lambda: setattr(self, "model_accepts_loss_kwargs", False))
        return super().compute_loss(model, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a model that loads without this package. Every process must call this; nothing crosses the link."""
        folder = output_dir or self.args.output_dir
        write = partial(self._save, folder) if self.args.should_save else None
        with shared_weights(self.optimizer):
            save_full_model(_compat.uncompiled(self.model), self._topology.replica, folder, write)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
