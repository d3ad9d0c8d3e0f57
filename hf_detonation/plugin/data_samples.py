"""Compares the processes' data sets, since each machine may have fetched its own copy."""

from typing import Any

from ..distributed import agreement
from ..distributed.channel import Channel
from ..distributed.topology import Topology
from .data_digests import digest, digest_of, facts_of, spread_rows

UNEQUAL_NODES = (
    "The script divides its data by torch.distributed's rank, which in an open run counts within a node, and the nodes "
    "have unequal numbers of processes. Give every node the same --num_processes. Or give every process the whole "
    "data, which is then dealt among all."
)


def compare_rows(world: Channel, dataset: Any, name: str, lasting: bool = True) -> None:
    """Stop unless all processes hold the same rows. Every process must call this."""
    agreement.agree(world, _facts(world, dataset, name), lasting)


def compare_launched_rows(topology: Topology, dataset: Any, name: str) -> None:
    """Compare a launcher's training rows. A script may give each process a part of its own."""
    if topology.link.size > 1:
        world, facts = topology.world, _facts(topology.world, dataset, name)
        if len(set(world.gather_json(digest_of(facts)))) > 1 and _are_copies(world, dataset):
            agreement.agree(world, facts)


def compare_rows_of_nodes(topology: Topology, dataset: Any, name: str) -> None:
    """Compare an open run's training rows. A script may divide them inside a node, if every node does so alike."""
    world, facts = topology.world, _facts(topology.world, dataset, name)
    of_node = topology.replica.gather_json(facts)
    is_divided = any(each != facts for each in of_node)
    if world.anywhere(is_divided) and len(set(topology.shard_sizes)) > 1:
        raise ValueError(UNEQUAL_NODES)
    if is_divided:
        facts = {f"{key}, by torch.distributed's rank": [each.get(key) for each in of_node] for key in of_node[0]}
    agreement.agree(world, facts)


def _facts(world: Channel, dataset: Any, name: str) -> dict[str, Any]:
    own = digest(dataset)
    return facts_of(own, name, {key for theirs in world.gather_json(own.changing) for key in theirs})


def _are_copies(world: Channel, dataset: Any) -> bool:
    """Whether two data sets that differ were meant to be the same: they hold the same rows, or mostly."""
    own = digest(dataset)
    everyone = world.gather_json([digest_of(own.columns), own.unordered, spread_rows(dataset) if own.rows else []])
    kinds = list({key: (unordered, rows) for key, unordered, rows in everyone}.values())
    (first, rows), *others = kinds
    return any(
        (first and first == unordered) or 2 * len(set(rows) & set(theirs)) > max(len(rows), len(theirs))
        for unordered, theirs in others
    )
