"""The part of our Trainers that makes an evaluation give what one process would."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from .._upstream import _compat
from .._upstream.patching import changed
from ..distributed import agreement
from ..distributed.topology import Topology
from .callbacks import shared_weights
from .step_counts import is_stock


class EvaluatingTrainer(Trainer):
    _topology: Topology
    gather_function: Any

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        if not is_training and isinstance(dataset, IterableDataset) and not self.accelerator.dispatch_batches:
            # Only with a length can every row count once, though the processes' shares of them are unequal.
            dataset = list(dataset)
        return super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        world = self._topology.world
        agreement.agree(world, {"evaluation batches": len(dataloader) if has_length(dataloader) else None})
        self.accelerator.state.fsdp_plugin.set_auto_wrap_policy(self.model)
        _compat.mark_prepared(self.accelerator, self.model)
        self._share_buffers()
        if self.gather_function == self.accelerator.gather:  # Seq2SeqTrainer's, which keeps the rows that pad
            self.gather_function = self.accelerator.gather_for_metrics
        step: Any = self.prediction_step
        # A subclass's own loss may gather a value for each row, and then needs batches of one size.
        if is_stock(self, "compute_loss", "prediction_step"):
            step = partial(self._step_without_padding, step)
        with (
            changed(self.args, "average_tokens_across_devices", False),  # each batch gets its own mean
            changed(self, "prediction_step", step),
            shared_weights(self.optimizer),
        ):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._share_buffers()
        return super()._finalize_training(*args, **kwargs)

    def _share_buffers(self) -> None:
        """Statistics such as BatchNorm's differ by process. Rank 0's are the ones that get evaluated and saved."""
        saved = self.model.state_dict().keys()
        agreement.equalise(self._topology.world, [each for name, each in self.model.named_buffers() if name in saved])

    def _step_without_padding(
        self, step: Any, model: Any, inputs: Any, loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """The last batches are filled with rows from the first. Trainer drops their outputs, but not their loss."""
        reading, size = self.accelerator.gradient_state, self.args.eval_batch_size
        if not (reading.end_of_dataloader and reading.remainder > 0 and reading.remainder % size):
            return step(model, inputs, loss_only, *args, **kwargs)
        # Outputs must have one shape on all processes, and all of a node must run the model equally often.
        outputs = (None, None) if loss_only else step(model, inputs, False, *args, **kwargs)[1:]
        own = reading.remainder - self.args.process_index * size
        by_row = all(
            value.shape[:1] == (size,) if isinstance(value, Tensor) else _is_switch(value) for value in inputs.values()
        )
        if 0 < own < size and by_row:
            inputs = {key: value if _is_switch(value) else value[:own] for key, value in inputs.items()}
        return step(model, inputs, True, *args, **kwargs)[0], *outputs


def _is_switch(value: Any) -> bool:
    return value is None or isinstance(value, bool)
