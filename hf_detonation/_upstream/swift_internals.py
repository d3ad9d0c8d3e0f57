"""The methods of ms-swift's Trainers that we put back to those which they override."""

from types import MethodType
from typing import Any

from transformers import Trainer

from .patching import replace_method
from .trainer_overrides import TrainerOverrides


def use_trainers_own_loader(trainer: Any) -> None:
    """ms-swift's gives the same rows, but divides them by `dist.get_rank()`."""
    if type(trainer).get_train_dataloader.__qualname__ == "DataLoaderMixin.get_train_dataloader":
        if not trainer.args.train_dataloader_shuffle:
            trainer.args.train_sampling_strategy = "sequential"
        elif trainer.args.group_by_length:
            trainer.args.train_sampling_strategy, trainer.args.length_column_name = "group_by_length", "lengths"
        replace_method(trainer, "get_train_dataloader", MethodType(Trainer.get_train_dataloader, trainer))


def use_trainers_own_logs(trainer: Any) -> None:
    """ms-swift's averages the loss over torch's default group. Beside that it only starts EvalScope."""
    if not trainer.args.eval_use_evalscope:
        ours = MethodType(TrainerOverrides._maybe_log_save_evaluate, trainer)
        replace_method(trainer, "_maybe_log_save_evaluate", ours)
