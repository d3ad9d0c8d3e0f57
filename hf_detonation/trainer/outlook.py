"""What a Trainer tells its plugin of the training to come, so that the node can fit itself."""

from collections.abc import Callable
from typing import Any

from .._upstream import torch_internals, trainer_internals
from .._upstream.library_code import library_part
from ..config.detonation_config import optimizer_settings
from ..plugin.outlook import Outlook


def outlook_of(reference: Callable[[], Any]) -> Outlook:
    """The plugin outlives its Trainer, so the `reference` is weak."""
    if (trainer := reference()) is None:
        return Outlook()
    args, config, integration = trainer.args, trainer._accelerator_setup.config, trainer._integration
    # A subclass may shard a model amid its constructor.
    is_training, dataset = getattr(trainer, "is_in_train", False), getattr(trainer, "train_dataset", None)
    frozen, rows = integration.frozen_models(), integration.rows_in_a_pass()
    per_step = args.gradient_accumulation_steps * args.per_device_train_batch_size / rows
    if config.global_batch_size is not None:  # in an open run, a fast node may get nearly all of them
        rows = min(rows, -(-config.global_batch_size // trainer._topology.replica.size))
        per_step = config.global_batch_size / (rows * trainer._topology.world.size)
    return Outlook(
        models=[trainer.model, *frozen],
        untrained=frozen + [trainer.model] * (dataset is None and not is_training),
        will_train=is_training,
        settings=optimizer_settings(config) | trainer._optimizer_settings,
        dataset=dataset,
        collate=getattr(trainer, "data_collator", None),
        rows=rows,
        per_step=per_step,
        takes_batches_whole=is_training and config.global_batch_size is None and not _may_keep_less(trainer),
        has_checkpointing=bool(getattr(args, "activation_checkpointing", None) or args.gradient_checkpointing),
        holds_logits=integration.holds_logits(),
        saved=trainer._training_run.saved_formats if is_training else {},
    )


def _may_keep_less(trainer: Any) -> bool:
    """Whether the script's own code, or a setting that the twin does not follow, decides what a pass holds."""
    model, args = trainer.model, trainer.args
    is_compiled = args.torch_compile or torch_internals.uncompiled(model) is not model
    is_own = trainer._step_counts.losses.is_own or trainer_internals.makes_own_batches(trainer)
    is_replaced = "forward" in vars(model) and trainer._integration.holds_logits()  # or else TRL has done that
    is_other_model = is_replaced or library_part(model) is not model
    return is_compiled or is_own or is_other_model or getattr(args, "activation_offloading", False)
