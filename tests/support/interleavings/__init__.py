"""Drives the protocol's own code through a seeded order of messages, calls and faults, in one thread.

`world` has the clock and the network, `nodes` what stands around a peer table, `faults` what goes wrong, and `referee`
what must hold all the same.
"""

from .faults import Faults
from .nodes import Node
from .world import World

_RECOVERY_SECONDS = 120


def simulate(seed):
    """Gives the referee of a run that has passed. Any error comes with the seed and the trace."""
    world = World(seed)
    try:
        founders = [Node(world) for _ in range(world.chance.choice([2, 3, 3, 3, 4]))]
        view = world.coordinator.found([node.describe() for node in founders])
        for node in founders:
            node.found(view)
        faults = Faults(world)
        world.run_until(lambda: world.now > world.calm_from)
        world.note("the faults are over")
        goal, deadline = max(node.epoch for node in world.nodes) + 2, world.now + _RECOVERY_SECONDS

        def has_ended():
            assert world.now < deadline, f"the run hangs: {[(n.id, n.epoch, n.table.awaited()) for n in living()]}"
            is_whole = all(node.table.holds and node.epoch >= goal for node in living())
            return is_whole or not any(node.table.holds for node in living())

        def living():
            return [node for node in world.nodes if node.is_alive]

        world.run_until(has_ended)
        world.referee.judge([node for node in living() if node.table.holds], faults.spares_nodes)
    except Exception as error:
        error.add_note("\n".join([f"The trace of seed {seed}:", *world.trace, f"SEEDS={seed}:{seed + 1} repeats it."]))
        raise
    return world.referee
