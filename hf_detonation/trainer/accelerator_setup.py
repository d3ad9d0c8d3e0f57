"""Gives a Trainer's `Accelerator` our plugin, and refuses the optimizers that cannot go with it."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from transformers import Trainer

from .._upstream import accelerate_internals, trainer_internals
from ..config import DetonationConfig
from ..optimizer import FlexDeMo
from ..plugin import DetonationPlugin, unsupported
from ..plugin.launch import let_peers_connect


class AcceleratorSetup:
    """Building this is a collective. `optimizer` is the one that the Trainer's constructor was given, if any."""

    plugin: DetonationPlugin
    """Set by `add_plugin`."""

    def __init__(self, trainer: Trainer, config: Any, optimizer: Any) -> None:
        of_optimizer = isinstance(optimizer, FlexDeMo) and optimizer._given.get("timeout_seconds")
        self.timeout_seconds = getattr(config, "timeout_seconds", None) or of_optimizer or trainer.args.ddp_timeout
        let_peers_connect(self.timeout_seconds)
        if not isinstance(config, DetonationConfig | None):
            raise ValueError(f"detonation={config!r} is not a DetonationConfig; pass DetonationConfig(...).")
        unsupported.check_training_arguments(trainer.args)
        self._trainer, self.config = trainer, config or DetonationConfig()

    def add_plugin(self, accelerator_args: dict[str, Any]) -> dict[str, Any]:
        args = self._trainer.args
        parallelism = accelerator_args.pop("parallelism_config", None)
        configured = None if parallelism is None else unsupported.parallelism_shard_size(parallelism)
        fsdp_args = (args.fsdp_plugin_args or {}) | {"state_dict_type": "FULL_STATE_DICT"}
        accelerate_internals.forget_accelerator()
        self.plugin = DetonationPlugin(
            shard_size=self.config.shard_size or configured, timeout_seconds=self.timeout_seconds, **fsdp_args
        )
        self.plugin._own_loop = False
        if self.plugin._device.type == "cpu":  # Trainer's own collectives; with use_cpu it ignores ddp_timeout
            dist.group.WORLD.set_timeout(timedelta(seconds=self.timeout_seconds))  # type: ignore[union-attr]
        trainer_internals.use_one_gpu(args)
        return accelerator_args | {"fsdp_plugin": self.plugin}

    def check_optimizer(self) -> None:
        trainer = self._trainer
        given = trainer.optimizer_cls_and_kwargs[0] if trainer.optimizer_cls_and_kwargs else None
        given = given if trainer.optimizer is None else type(trainer.optimizer)
        if given is None:
            return
        if not (isinstance(given, type) and issubclass(given, FlexDeMo)):
            raise ValueError(
                f"{given.__name__} exchanges nothing between nodes, so they would train independent models. "
                "Leave the optimizer out, or pass a FlexDeMo; with method='dense' it is AdamW."
            )
        if replace(self.config, shard_size=None, timeout_seconds=None) != DetonationConfig():
            raise ValueError("Both an optimizer and settings for one in `detonation` were given; keep one of them.")
