"""Makes this process rank 0 of a cluster whose other ranks send just what it sends, and counts its collectives.

The groups are torch's fake ones. To follow another collective, add a row to `_COLLECTIVES`.
"""

import os
import threading
from functools import partial
from types import SimpleNamespace

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from hf_detonation.compression import wire
from hf_detonation.distributed import channel, checksums, launcher

_DONE = SimpleNamespace(wait=lambda *args: True, is_completed=lambda: True)


# Each fills in its result if that is on the host, and gives the bytes that this rank sends among `size` ranks.
def _all_gather(size, results, own):
    for result in results if own.is_cpu else ():
        result.copy_(own)
    return own.nbytes * (size - 1)


def _all_gather_single(size, result, own):
    return _all_gather(size, result.view(size, *own.shape) if own.is_cpu else (), own)


def _all_to_all_single(size, result, own, from_each=None, to_each=None):
    if own.is_cpu:
        first = own[: to_each[0] if to_each else len(own) // size]
        for part in result.split(from_each or len(first)):
            part.copy_(first)
    return own.nbytes - (own[: to_each[0]].nbytes if to_each else own.nbytes // size)


def _all_reduce(size, own):
    if own.is_cpu:
        own.view(-1)[-wire.TRAILER_BYTES :] *= size  # of a payload, only the trailer is read
    return 2 * own.nbytes * (size - 1) // size


_COLLECTIVES = {
    "all_gather": _all_gather,
    "all_gather_single": _all_gather_single,
    "all_gather_into_tensor": _all_gather_single,
    "all_to_all_single": _all_to_all_single,
    "all_reduce": _all_reduce,
    "reduce_scatter_single": lambda size, result, own: own.nbytes - result.nbytes,
    "reduce_scatter_tensor": lambda size, result, own: own.nbytes - result.nbytes,
    "send": lambda size, own: own.nbytes,
}


def join(nodes, per_node, gpu):
    """Adds to `gpu.counts` the calls and bytes of the `link`, and within the node those of `gpus` and `hosts`."""
    os.environ.update(LOCAL_WORLD_SIZE=str(per_node), LOCAL_RANK="0")
    dist.init_process_group("fake", rank=0, world_size=nodes * per_node, store=FakeStore())
    subgroups = dist.new_subgroups_by_enumeration
    dist.new_subgroups_by_enumeration = lambda ranks, timeout, backend: subgroups(ranks, timeout, "fake")
    dist.ProcessGroup.set_timeout = lambda *args: None
    # The one message in which the ranks must differ is that in which each names its replica.
    replicas = [list(range(node * per_node, (node + 1) * per_node)) for node in range(nodes)]
    launcher.LAUNCHED_RUN.connect_replicas = lambda world, own, *rest: launcher._connect_topology(
        world, replicas, *rest
    )

    def count(place, nbytes):
        gpu.counts.update({f"{place} calls": 1, f"{place} bytes": nbytes})

    def stand_in(collective, *args, group=None, async_op=False, op=None, group_dst=None, **tensors):
        ranks, args = dist.get_process_group_ranks(group), [*args, *tensors.values()]
        place = "link" if max(ranks) >= per_node else "hosts" if args[len(args) > 1].is_cpu else "gpus"
        count(place, collective(len(ranks), *args))
        return _DONE if async_op else None

    def pairwise(group, outgoing, incoming):
        """In a stage, what another replica sends has a length of its own, and marks every row."""
        place = "link" if max(dist.get_process_group_ranks(group)) >= per_node else "hosts"
        count(place, sum(each.nbytes for each in outgoing[1:]))
        for rank, part in enumerate(incoming):
            if not rank or (outgoing[0] is outgoing[-1] and threading.current_thread() is threading.main_thread()):
                part.copy_(outgoing[0])
            else:
                part.fill_(255)[-wire.TRAILER_BYTES :] = 0
                checksums.seal(part.numpy())
        return _DONE

    channel.Pairwise = pairwise
    for name, collective in _COLLECTIVES.items():
        setattr(dist, name, partial(stand_in, collective))
    gpu.on_collective = lambda tensor: count("gpus", _all_reduce(per_node, tensor))  # DTensor's, in clipping
