"""Runs a Trainer's batches where the processes have unequally many rows, as at the end of an epoch."""

from collections import deque
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformers import Trainer

from ..._upstream import trainer_internals
from ..._upstream.patching import changed
from ...plugin.streams.unequal_batches import Share, gather_real_rows, gather_unequal


class UnequalSteps:
    """Weights each process's loss by its rows, and lets gathers take batches of unequal sizes."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._waiting = trainer, deque[Share]()

    def count(self, get_batch_samples: Callable[..., Any], shares: Sequence[Share], device: Any) -> Any:
        """Call Trainer's `get_batch_samples`, and hide the rows of stand-ins, so that it counts no token of theirs."""
        hides = not trainer_internals.is_overridden(self._trainer, "get_batch_samples")  # that may need the rows
        stand_ins = [
            each.batch for each in shares if hides and not each.rows and isinstance(each.batch, MutableMapping)
        ]
        whole = [dict(each) for each in stand_ins]
        for each in stand_ins:
            each.update({key: own[:0] for key, own in each.items() if isinstance(own, Tensor) and own.ndim})
        batches, labels = get_batch_samples((each.batch for each in shares), len(shares), device)
        for each, own in zip(stand_ins, whole, strict=True):
            each.update(own)
        self._waiting = deque(each._replace(batch=None) for each in shares)
        return batches, labels

    def run(self, training_step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Run `training_step` on the next batch, with that batch's weight."""
        if not (self._waiting and (share := self._waiting.popleft()).is_unequal):
            return training_step(*args, **kwargs)
        accelerator, counts = self._trainer.accelerator, self._trainer._step_counts
        backward = accelerator.backward
        with (
            changed(counts, "row_weight", share.weight),
            changed(accelerator, "backward", lambda loss, **options: backward(loss * counts.row_weight, **options)),
            changed(accelerator, "gather", partial(gather_unequal, accelerator.gather)),
            changed(
                accelerator, "gather_for_metrics", partial(gather_real_rows, accelerator.gather_for_metrics, share.rows)
            ),
        ):
            return training_step(*args, **kwargs)
