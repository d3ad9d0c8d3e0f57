"""Grouping a launcher's processes into replicas."""

import torch.distributed as dist
from processes import assert_all_refuse, attempt, rank, run

from hf_detonation.distributed.run import current_run


def members(own_replica):
    topology = current_run().connect_replicas(current_run().connect_world(60), own_replica, 60, "test")
    return [[own for (own,) in channel.gather_numbers([rank()])] for channel in (topology.replica, topology.link)]


def group_in_several_ways():
    dist.init_process_group("gloo")
    first = rank() - rank() % 2
    unequal = [0, 1] if rank() < 2 else [rank()]
    return members([first, first + 1]), attempt(members, unequal), attempt(members, range(6))


def test_a_replica_is_a_machines_ranks_and_the_link_joins_the_holders_of_one_shard():
    by_machine, unequal, across = zip(*run(group_in_several_ways, nodes=3, per_node=2), strict=True)
    assert by_machine[0] == [[0, 1], [0, 2, 4]] and by_machine[3] == [[2, 3], [1, 3, 5]]
    assert_all_refuse(unequal, "not equal, separate replicas")
    assert_all_refuse(across, "would span machines", "choose 1 or 2")
