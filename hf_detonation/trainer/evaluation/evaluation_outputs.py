"""Sends an evaluation's logits and labels to where they are used, and counts their bytes."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer

from ..._upstream import torch_internals
from ..._upstream.patching import changed
from ...distributed import agreement
from ...distributed.topology import Topology

_PADDING = -100  # as Trainer joins batches of unequal lengths


class EvaluationOutputs:
    """Gathers the outputs on every process, as Trainer does, or with `to_first` on rank 0, which shares the metrics."""

    def __init__(self, trainer: Trainer, topology: Topology, to_first: bool) -> None:
        self._trainer, self._topology = trainer, topology
        self._to_first = to_first and topology.link.size > 1
        self._failure: Exception | None = None
        self.bytes_sent = 0
        """What all nodes together have sent for this evaluation."""

    def collect(self, loop: Callable[[], Any]) -> Any:
        """Run Trainer's evaluation loop. Every process must call this."""
        trainer, world = self._trainer, self._topology.world
        compute = partial(self._compute, trainer.compute_metrics) if self._to_first else trainer.compute_metrics
        with (
            changed(trainer, "gather_function", partial(self._gather, trainer.gather_function)),
            changed(trainer, "compute_metrics", compute),
        ):
            result = loop()
        if not self._to_first:
            return result
        with agreement.together(world):
            if self._failure is not None:
                raise self._failure
            text = json.dumps(result.metrics, default=plain)
        metrics = json.loads(world.relay_bytes(text.encode(), range(world.size)))
        return result._replace(predictions=None, label_ids=None, metrics=metrics) if world.index else result

    def _gather(self, original: Callable[[Any], Any], outputs: Any) -> Any:
        world, replica, link = self._topology.world, self._topology.replica, self._topology.link
        own_bytes = sum(tensor.nbytes for tensor in torch_internals.tensors_in(outputs))
        if not self._to_first or self._trainer.args.eval_use_gather_object:
            self.bytes_sent += own_bytes * (world.size - 1) * link.size  # a ring, which leaves each node once
            return self._gather_objects(outputs) if self._trainer.args.eval_use_gather_object else original(outputs)
        self.bytes_sent += own_bytes * (world.size - replica.size)
        # In place of the gather within, so that Accelerate still drops the rows that pad the last batch.
        with changed(self._trainer.accelerator, "gather", partial(recursively_apply, self._send_to_first)):
            return original(outputs)

    def _gather_objects(self, outputs: Any) -> Any:
        """Gather under `eval_use_gather_object`, where Accelerate takes whatever it gets for a list of rows."""
        if isinstance(outputs, tuple):
            return tuple(map(self._gather_objects, outputs))
        if isinstance(outputs, Mapping):
            return {name: self._gather_objects(each) for name, each in outputs.items()}
        gather = partial(self._trainer.accelerator.gather_for_metrics, use_gather_object=True)
        if not isinstance(outputs, Tensor):
            return None if outputs is None else gather(outputs)
        own = torch.atleast_1d(outputs).to("cpu", copy=True)  # a view would travel with all that it is a view of
        rows = [row.to(outputs.device) for row in gather(own)]
        if len({row.shape for row in rows}) == 1:
            return torch.stack(rows)
        return pad_sequence(rows, True, _PADDING) if self._trainer.args.eval_do_concat_batches else rows

    def _send_to_first(self, tensor: Tensor) -> Tensor:
        """The other processes keep a row, so that Trainer's loop runs alike on all."""
        rows = torch.atleast_1d(tensor)
        everyone = self._topology.world.gather_to_first(rows)
        return rows[:1].clone() if everyone is None else everyone.flatten(0, 1)

    def _compute(self, compute_metrics: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._topology.world.index == 0 and self._failure is None:
            try:
                return compute_metrics(*args, **kwargs)
            except Exception as error:  # the others may be amid the loop, and hear of it at its end
                self._failure = error
        return {}


def plain(value: Any) -> Any:
    """JSON gets this in place of a metric that it has no type for."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
