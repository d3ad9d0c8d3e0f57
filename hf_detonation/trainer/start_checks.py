"""What a Trainer's processes compare, and refuse, before the first step. All are collectives."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import Trainer
from transformers.trainer_utils import has_length

from .._upstream import trainer_internals
from ..distributed import agreement
from ..distributed.topology import Topology

# Arguments that decide which collectives a process enters, or which rows it reads.
_SHARED = (
    *("max_steps", "num_train_epochs", "gradient_accumulation_steps", "average_tokens_across_devices"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("logging_strategy", "logging_steps", "eval_strategy", "eval_steps", "save_strategy", "save_steps"),
    *("logging_first_step", "eval_on_start", "eval_delay", "load_best_model_at_end", "include_num_input_tokens_seen"),
    *("seed", "data_seed", "ignore_data_skip", "bf16", "fp16"),
    *("save_only_model", "metric_for_best_model", "greater_is_better", "push_to_hub", "hub_strategy"),
)


def check_arguments(trainer: Trainer, topology: Topology) -> None:
    agreement.agree(topology.world, {name: str(getattr(trainer.args, name, None)) for name in _SHARED})


def check_models(trainer: Trainer, topology: Topology) -> None:
    """Some subclasses shard a second model themselves, and `from_pretrained` can shard the first."""
    replica = next(ranks for ranks in topology.torch_replicas if dist.get_rank() in ranks)
    for name, model in vars(trainer).items():
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        if any(isinstance(p, DTensor) and p.device_mesh.mesh.tolist() != replica for p in parameters):
            raise ValueError(
                f"The trainer's {name} is sharded over other ranks than this replica's {replica}, so its weights could "
                "cross the link at every step. Load it whole, with no fully_shard of your own. A second model may "
                "stay whole, or go through trainer.accelerator.prepare to be sharded inside the replica."
            )


def check_batches(trainer: Trainer, topology: Topology, loader: Any) -> None:
    sizes = {"batches per epoch": loader, "training rows": trainer.train_dataset}
    facts = {name: len(of) if has_length(of) else None for name, of in sizes.items()}
    agreement.agree(topology.world, facts, lasting=False)
    if has_length(loader) and not len(loader):
        raise ValueError(
            f"A rank's share of the training rows has no whole batch of {trainer_internals.batch_size(trainer)}, so no "
            "step can be taken. Lower the batch size, or set dataloader_drop_last=False."
        )
