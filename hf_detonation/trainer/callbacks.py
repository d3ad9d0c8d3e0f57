"""The callbacks that our Trainers add."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import TrainerCallback

from ..distributed import agreement
from ..distributed.channel import Channel
from ..distributed.parameters import are_sharded, local, reshard
from ..fsdp.collective_order import CollectiveOrder
from ..optimizer import FlexDeMo


def flexdemo_in(optimizer: Any) -> FlexDeMo | None:
    """Trainer's optimizer is absent before training, and wrapped by Accelerate after."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    return optimizer if isinstance(optimizer, FlexDeMo) else None


def shared_weights(optimizer: Any) -> AbstractContextManager[None]:
    flexdemo = flexdemo_in(optimizer)
    return nullcontext() if flexdemo is None else flexdemo.shared_weights()


class LendShards(TrainerCallback):
    """Comes after the user's callbacks, of which one may run the model on rank 0 alone, as to print a sample."""

    def __init__(self, order: CollectiveOrder) -> None:
        self._order = order

    def _meet(self, *args: Any, **kwargs: Any) -> None:
        self._order.meet()

    on_train_begin = on_epoch_begin = on_pre_optimizer_step = on_step_end = _meet
    on_epoch_end = on_evaluate = on_save = on_train_end = _meet


class FinishAndLog(TrainerCallback):
    """Logs our metrics. Finishes before the last evaluation and save, or else when the run is stopped early."""

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        if flexdemo_in(optimizer) is None:
            raise ValueError(
                f"This Trainer's optimizer is {type(getattr(optimizer, 'optimizer', optimizer)).__name__}, not "
                "FlexDeMo. Pass DetonationCallback to its constructor, and let no subclass build another optimizer."
            )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], optimizer: Any, **_: Any) -> None:
        if (flexdemo := flexdemo_in(optimizer)) and ("loss" in logs or "train_loss" in logs):
            for record in (logs, state.log_history[-1]):
                record.update(flexdemo.metrics())

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:
            self.on_train_end(args, state, control, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        if flexdemo := flexdemo_in(optimizer):
            flexdemo.finish()


class KeepBestModel(TrainerCallback):
    """Under `save_only_model` not every node has the best model on disk, so each process keeps its shard of it."""

    def __init__(self, link: Channel) -> None:
        self._link, self._step = link, -1
        self._best: list[Tensor] | None = None

    def on_save(self, args: Any, state: Any, control: Any, model: nn.Module, optimizer: Any, **kwargs: Any) -> None:
        if state.best_global_step == state.global_step:
            with shared_weights(optimizer):
                self._best = [tensor.to("cpu", copy=True) for tensor in _changing(model)]
            self._step = state.global_step

    def on_train_end(self, args: Any, state: Any, control: Any, model: nn.Module, **kwargs: Any) -> None:
        if self._step != state.best_global_step:
            self._best = None
        if self._best is not None:
            for tensor, best in zip(_changing(model), self._best, strict=True):
                tensor.copy_(best)
        if self._link.whole_nodes and state.best_global_step is not None:
            self._link.surviving(partial(self._pass_on, model))
        self._best = None

    def _pass_on(self, model: nn.Module) -> None:
        """To the nodes of an open run that were not there at the best step."""
        holds = [own for (own,) in self._link.gather_numbers([self._best is not None])]
        if not any(holds):
            warnings.warn("The model keeps its last weights, as no node that is left has the best.", stacklevel=1)
        elif not all(holds):
            reshard(model)
            trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
            chain = [holds.index(1), *(node for node, own in enumerate(holds) if not own)]
            agreement.equalise(self._link, list(map(local, trainable)), are_sharded(trainable), chain)


def _changing(model: nn.Module) -> list[Tensor]:
    reshard(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [local(tensor) for tensor in (*trainable, *model.buffers())]
