"""Divides an evaluation among an open run's present nodes, or leaves it to the fastest if another is far slower."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.data_loader import DataLoaderShard
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..._upstream import accelerate_dealing, accelerate_internals, trainer_internals, trl_internals
from ..._upstream.accelerate_gathers import gathering_in_replica
from ..._upstream.patching import changed
from ...distributed import agreement
from ...distributed.channel import Channel
from ...distributed.topology import Topology
from ...elastic.figures import FIGURES
from ...plugin.data_samples import compare_rows
from ...plugin.streams.shares import ListedStream
from ..evaluation.evaluation import Evaluation
from ..evaluation.evaluation_outputs import EvaluationOutputs, plain

# The speeds are those of training, so only a clear gain counts.
_LEAST_GAIN = 2


class OpenEvaluation(Evaluation):
    """Divides and compares the rows each time, since the nodes change, and each has fetched its own copy."""

    def _divide_rows(self, loader: Any) -> None:
        world, rows = self._topology.world, getattr(loader, "dataset", None)
        accelerate_dealing.deal(loader, world.index, world.size)
        if isinstance(rows, ListedStream):
            rows.compare(world)
        else:
            compare_rows(world, rows, "evaluation rows", lasting=False)

    def _measure(self, outputs: EvaluationOutputs, loop: Callable[[], Any], loader: Any) -> Any:
        trainer, topology, node = self._trainer, self._topology, None
        # A subclass's own step may keep something that every node needs afterwards.
        own_step = trainer_internals.is_overridden(trainer, "prediction_step", known=(trl_internals.STABLE_MODULES,))
        if topology.link.size > 1 and isinstance(loader, DataLoaderShard) and not own_step:
            node = _node_to_evaluate(topology, self.speed, rests=FIGURES.resting is not None)
        return outputs.collect(loop) if node is None else _evaluate_on(node, trainer, topology, loader, loop)


def _node_to_evaluate(topology: Topology, speed: float, rests: bool) -> int | None:
    """Give `None` if all are to share the work. A collective, to which each node gives its own rows per second."""
    speeds, resting = zip(*topology.link.gather_json([speed, rests]), strict=True)
    of_processes = [own / size for own, size in zip(speeds, topology.shard_sizes, strict=True) if own]
    if any(resting) and of_processes and max(speeds) > _LEAST_GAIN * min(of_processes) * topology.world.size:
        return speeds.index(max(speeds))
    return None


def _evaluate_on(node: int, trainer: Trainer, topology: Topology, loader: Any, loop: Callable[[], Any]) -> Any:
    """Run Trainer's `loop` on one node. Every process gets the metrics, and none the predictions."""
    world, first, text = topology.world, topology.replica_ranks[node][0], ""
    of_trl = trl_internals.evaluation_metrics(trainer)
    trainer.model.eval()  # on every node, since TRL tells by this which metrics to log
    with agreement.together(world):
        if topology.link.index == node:
            with _as_whole_run(trainer, topology.replica, loader):
                result = loop()
            text = json.dumps([result.metrics, result.num_samples, of_trl], default=plain)
    chain = sorted(range(world.size), key=lambda rank: rank != first)
    metrics, rows, theirs = json.loads(world.relay_bytes(text.encode(), chain))
    of_trl.update(theirs)
    return EvalLoopOutput(None, None, metrics, rows)


@contextmanager
def _as_whole_run(trainer: Trainer, replica: Channel, loader: Any) -> Iterator[None]:
    alone = Topology.alone(replica)
    accelerate_dealing.deal(loader, replica.index, replica.size)
    with (
        accelerate_internals.showing_node_alone(replica.size, replica.index),
        gathering_in_replica(trainer.accelerator, alone, callers=None),
        changed(loader, "rng_types", None),  # or it would wait for the first node's generator
    ):
        yield
