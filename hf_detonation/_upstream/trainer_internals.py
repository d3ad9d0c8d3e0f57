"""What we read, set and call of a Trainer's private names. `trainer_overrides.py` has the methods that we override."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import Trainer

from .patching import changed


class Losses(NamedTuple):
    """What the logged losses are computed from."""

    logged_sum: float
    unlogged_sum: float
    last_logged_step: int


def losses_of(trainer: Any) -> Losses:
    return Losses(trainer._total_loss_scalar, trainer._tr_loss.item(), trainer._globalstep_last_logged)


def set_losses(trainer: Any, losses: Losses) -> None:
    trainer._total_loss_scalar, trainer._globalstep_last_logged = losses.logged_sum, losses.last_logged_step
    trainer._tr_loss.fill_(losses.unlogged_sum)


def first_step(trainer: Any) -> int:
    """Where this call of `train` began, in the versions that divide the mean loss by the steps since."""
    return getattr(trainer, "_initial_global_step", 0)


def batch_size(trainer: Any) -> int:
    return trainer._train_batch_size


def output_dir(trainer: Any) -> Path:
    return Path(trainer._get_output_dir(trial=None))


def write_model(trainer: Any, folder: str, state_dict: dict[str, Tensor]) -> None:
    """With its tokenizer and arguments, in the way of the Trainer's own class."""
    trainer._save(folder, state_dict)


def use_one_gpu(args: Any) -> None:
    """One process drives one GPU, never DataParallel."""
    args._n_gpu = min(args.n_gpu, 1)


def is_overridden(trainer: Any, *methods: str, known: tuple[str, ...] = ()) -> bool:
    """Whether any of them comes from outside transformers, this package and the modules that start with `known`."""
    modules = (getattr(type(trainer), name).__module__ for name in methods)
    return any(not module.startswith(("transformers.", "hf_detonation.", *known)) for module in modules)


def counts_labels_itself(trainer: Any) -> bool:
    return is_overridden(trainer, "_get_num_items_in_batch")


def makes_own_batches(trainer: Any) -> bool:
    """Or counts their tokens in its own way, with a gather for each."""
    is_put_back = getattr(trainer.get_train_dataloader, "__func__", None) is Trainer.get_train_dataloader
    methods = ["_get_train_sampler"] + ["get_train_dataloader"] * (not is_put_back)
    return is_overridden(trainer, *methods) or counts_inputs_itself(trainer)


def shifts_labels(trainer: Any) -> bool:
    """Whether the model's loss leaves out each row's first label. Early versions do not tell."""
    return getattr(trainer, "_loss_shifts_labels", False)


@contextmanager
def accumulating(trainer: Any, model: Any) -> Iterator[None]:
    """As Trainer runs a micro-batch that is not the last of its step."""
    state = trainer.accelerator.gradient_state
    state._set_sync_gradients(False)
    try:
        with nullcontext() if state.plugin_kwargs.get("sync_each_batch") else trainer.accelerator.no_sync(model):
            yield
    finally:
        state._set_sync_gradients(True)


def count_inputs(trainer: Trainer, batches: list[Any]) -> int:
    """This process's input tokens, by Trainer's own rule."""
    with changed(trainer.accelerator, "gather", lambda own: own), changed(trainer.state, "num_input_tokens_seen", 0):
        for inputs in batches:
            Trainer._track_num_input_tokens(trainer, inputs)
        return trainer.state.num_input_tokens_seen


def counts_inputs_itself(trainer: Any) -> bool:
    return is_overridden(trainer, "_track_num_input_tokens")


@contextmanager
def losses_gathered(losses: Tensor) -> Iterator[None]:
    """Trainer's next log takes these for the processes' losses. It would pass them round a ring of all processes."""
    module = import_module("transformers.trainer")
    original = module.nested_gather

    def answer(*unused: Any) -> Tensor:
        vars(module)["nested_gather"] = original
        return losses

    vars(module)["nested_gather"] = answer
    try:
        yield
    finally:
        vars(module)["nested_gather"] = original
