"""Has the fastest node of an open run evaluate alone, where an even split would wait for one that is far slower."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..._upstream import accelerate_dealing, accelerate_internals, trl_internals
from ..._upstream.accelerate_gathers import gathering_in_replica
from ..._upstream.patching import changed
from ...distributed import agreement
from ...distributed.channel import Channel
from ...distributed.topology import Topology
from ...distributed.waiting import OTHER_NODES
from .evaluation_outputs import plain

# The speeds are those of training, so only a clear gain counts.
_LEAST_GAIN = 2


def node_to_evaluate(topology: Topology, speed: float, rests: bool) -> int | None:
    """`None` if all are to share the work. A collective, to which each node gives its own rows per second."""
    speeds, resting = zip(*topology.link.gather_json([speed, rests]), strict=True)
    of_processes = [own / size for own, size in zip(speeds, topology.shard_sizes, strict=True) if own]
    if any(resting) and of_processes and max(speeds) > _LEAST_GAIN * min(of_processes) * topology.world.size:
        return speeds.index(max(speeds))
    return None


def evaluate_on(node: int, trainer: Trainer, topology: Topology, loader: Any, loop: Callable[[], Any]) -> Any:
    """Every process gets the metrics, and none the predictions. `loop` is Trainer's."""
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
    alone = Topology(replica, replica, Channel(None, OTHER_NODES), [list(range(replica.size))])
    accelerate_dealing.deal(loader, replica.index, replica.size)
    with (
        accelerate_internals.showing_node_alone(replica.size, replica.index),
        gathering_in_replica(trainer.accelerator, alone, callers=None),
        changed(loader, "rng_types", None),  # or it would wait for the first node's generator
    ):
        yield
