"""The ways in which a node gets out of an open run, and what each tells its `launch` and the coordinator."""

from contextlib import suppress
from typing import NoReturn

from .launching.run_record import FINISHED_ELSEWHERE
from .node_lanes import FAREWELL_SECONDS, NodeLanes
from .own_node import OwnNode


class Exits:
    """Every process of the node must take the same one."""

    def __init__(self, node: OwnNode, lanes: NodeLanes) -> None:
        self._node, self._lanes = node, lanes

    def leave(self, why: str, code: int) -> NoReturn:
        """End the script. The node's `launch` exits with the `code`, which torchrun would report as a crash."""
        node = self._node
        node.say(why)
        if node.files and node.process == 0:
            node.files.put(node.files.left, str(code))
        if node.gateway is not None:
            node.gateway.folders.finish_serving()
        self._lanes.close("it has left")
        if node.process == 0 and not node.seat.is_trial:
            with suppress(OSError, ValueError):
                node.client.call("end", node=node.seat.id, ending="left")
        raise SystemExit(0 if node.files else code)

    def fail(self, why: str) -> NoReturn:
        """End with an error that starting the node again would not mend."""
        self._node.notes.unfit(why)
        self.leave(why, 1)

    def start_again(self, why: str) -> NoReturn:
        """End the script. The node's `launch` then waits for a seat in another run."""
        if not self._node.files:
            raise RuntimeError(f"{why} Start this node again.")
        self._node.say(why)
        self._lanes.close("its script has failed")
        self._node.files.start_again()

    def withdraw(self, why: str) -> None:
        """Leave the run but let the script go on, with collectives that cover this node alone."""
        node = self._node
        node.say(why)
        self._lanes.disconnect("it has left", FAREWELL_SECONDS)
        node.is_over = True
        node.roster.step_aside()
        node.notes.unfinished()

    def outrank(self, steps: int) -> NoReturn:
        """Have the run start again from this node's checkpoint, which is further on than the members are."""
        if self._node.process == 0:
            self._node.tell("outrank", name=self._node.roster.own.name, step=steps)
        self.start_again(f"This node has a checkpoint of step {steps}, which the run has not reached.")

    def end_without_run(self, ending: str) -> NoReturn:
        """End a node that wanted to join a run whose members have all gone."""
        if ending != "finished" or (self._node.seat.has_model and self._node.is_arriving):
            self.start_again(f"The run has {ending}, and all its members are gone.")
        self.fail(FINISHED_ELSEWHERE)
