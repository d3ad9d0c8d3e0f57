"""Makes a Trainer's evaluation give what one process would."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from accelerate.data_loader import DataLoaderShard
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from ..._upstream import accelerate_dealing, accelerate_internals, trainer_internals
from ..._upstream.patching import changed
from ..._upstream.trl_internals import STABLE_MODULES
from ...distributed import agreement
from ...distributed.topology import Topology
from ...elastic.figures import FIGURES
from ...optimizer.model.model_buffers import ModelBuffers
from ...plugin.data_samples import compare_rows
from ...plugin.streams.shares import ListedStream
from ..callbacks import flexdemo_in, shared_weights
from ..losses.loss_scales import gathers_in_loss
from .evaluating_alone import evaluate_on, node_to_evaluate
from .evaluation_outputs import EvaluationOutputs
from .side_draws import SideDraws


class Evaluation:
    def __init__(self, trainer: Trainer, topology: Topology) -> None:
        self._trainer, self._topology = trainer, topology
        self._training_bytes = 0.0
        """What this node's optimizer had sent at the last evaluation."""
        self._warned = False
        self.draws = SideDraws(trainer)
        self.speed = 0.0
        """This node's rows per second, once a run that splits its rows has measured them."""

    def with_length(self, dataset: Any) -> Any:
        """Only with a length can every row count once, though the processes' shares of them are unequal."""
        is_stream = isinstance(dataset, IterableDataset) and not self._trainer.accelerator.dispatch_batches
        return ListedStream.of(dataset, self._topology.world) if is_stream else dataset

    def run(self, loop: Callable[[], Any], loader: Any, predicting: bool, prefix: str) -> Any:
        """`loop` is Trainer's. If it is not `predicting`, its outputs serve `compute_metrics` alone."""
        with self.draws.evaluating():
            return self._topology.world.retry_on_departure(partial(self._run, loop, loader, predicting, prefix))

    def _run(self, loop: Callable[[], Any], loader: Any, predicting: bool, prefix: str) -> Any:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        if self._topology.link.whole_nodes:
            accelerate_dealing.deal(loader, self._topology.world.index, self._topology.world.size)
        if isinstance(rows := getattr(loader, "dataset", None), ListedStream):
            rows.compare(self._topology.world)
        elif self._topology.link.whole_nodes:
            compare_rows(self._topology.world, rows, "evaluation rows", lasting=False)
        batches = {"evaluation batches": len(loader) if has_length(loader) else None}
        agreement.agree(self._topology.world, batches, lasting=False)
        accelerator.state.fsdp_plugin.set_auto_wrap_policy(trainer.model)
        accelerate_internals.mark_prepared(accelerator, trainer.model)
        if trainer.gather_function == accelerator.gather:  # Seq2SeqTrainer's, which keeps the rows that pad
            trainer.gather_function = accelerator.gather_for_metrics
        step = trainer.prediction_step
        if not trainer_internals.is_overridden(trainer, "prediction_step") and not gathers_in_loss(trainer):
            step = partial(self._step_without_padding, step)
        # A subclass may use the predictions on any process. TRL's trainers do not.
        own_use = trainer_internals.is_overridden(trainer, "evaluate", "evaluation_loop", known=(STABLE_MODULES,))
        used_by_all = predicting or own_use or not trainer.compute_metrics
        outputs = EvaluationOutputs(trainer, self._topology, to_first=not used_by_all)
        with (
            changed(trainer.args, "average_tokens_across_devices", False),  # each batch gets its own mean
            changed(trainer, "prediction_step", step),
            shared_weights(trainer.optimizer),
            self._buffers_of_first_process(),
        ):
            node = None if predicting or own_use else self._node_to_evaluate(loader)
            result = outputs.collect(loop) if node is None else evaluate_on(node, trainer, self._topology, loader, loop)
        if self._topology.link.size > 1:
            result.metrics[f"{prefix}_bytes_sent"] = outputs.bytes_sent
            self._warn_of_traffic(outputs.bytes_sent)
        return result

    def _node_to_evaluate(self, loader: Any) -> int | None:
        """A subclass's own step may keep something that every node needs afterwards."""
        trainer, link = self._trainer, self._topology.link
        own_step = trainer_internals.is_overridden(trainer, "prediction_step", known=(STABLE_MODULES,))
        if not (link.whole_nodes and link.size > 1 and isinstance(loader, DataLoaderShard)) or own_step:
            return None
        return node_to_evaluate(self._topology, self.speed, rests=FIGURES.resting is not None)

    def _warn_of_traffic(self, evaluation_bytes: int) -> None:
        flexdemo, before = flexdemo_in(self._trainer.optimizer), self._training_bytes
        self._training_bytes = flexdemo.metrics()["bytes_sent"] if flexdemo else 0
        training_bytes = (self._training_bytes - before) * self._topology.link.size
        if evaluation_bytes > training_bytes > 0 and not self._warned:
            self._warned = True
            warnings.warn(
                f"This evaluation sent {evaluation_bytes / 1e6:.3g} MB between the nodes, more than the "
                f"{training_bytes / 1e6:.3g} MB of the training before it. Pass preprocess_logits_for_metrics to the "
                "Trainer, to shrink the logits before they are sent: for example to logits.argmax(-1).",
                stacklevel=2,
            )

    def _buffers_of_first_process(self) -> ExitStack:
        """They are lent, for a callback may have changed a process's own. Nothing that the passes do to them stays."""
        world, replica, buffers = self._topology.world, self._topology.replica, ModelBuffers([self._trainer.model])
        values, _ = buffers.compare(buffers.table() | buffers.frozen_table(replica), world, replica, but={})
        stack = ExitStack()
        stack.enter_context(buffers.showing(values))
        stack.enter_context(buffers.kept())
        return stack

    def _step_without_padding(
        self, step: Any, model: Any, inputs: Any, loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """The last batches are filled with rows from the first. Trainer drops their outputs, but not their loss."""
        reading, size = self._trainer.accelerator.gradient_state, self._trainer.args.eval_batch_size
        if not (reading.end_of_dataloader and reading.remainder > 0 and reading.remainder % size):
            return step(model, inputs, loss_only, *args, **kwargs)
        # Outputs must have one shape on all processes, and all of a node must run the model equally often.
        outputs = (None, None) if loss_only else step(model, inputs, False, *args, **kwargs)[1:]
        own = reading.remainder - self._trainer.args.process_index * size
        by_row = all(
            value.shape[:1] == (size,) if isinstance(value, Tensor) else _is_switch(value) for value in inputs.values()
        )
        if 0 < own < size and by_row:
            inputs = {key: value if _is_switch(value) else value[:own] for key, value in inputs.items()}
        return step(model, inputs, True, *args, **kwargs)[0], *outputs


def _is_switch(value: Any) -> bool:
    return value is None or isinstance(value, bool)
