"""Opens and closes a process's lanes to the other nodes, and the gateway through which they lead."""

import atexit
import sys
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ..distributed import agreement, launcher
from ..distributed.channel import Channel
from ..distributed.pairwise import break_off
from ..distributed.waiting import THIS_NODE, NoAnswer, waiting_for
from .gateway.lanes import Connections, Lane
from .own_node import OwnNode
from .protocol.peer import FINISHED
from .protocol.roster import Departed

FAREWELL_SECONDS = 10.0
# In these a script may keep the others waiting for as long as it likes.
_UNPACED = ("accelerate", "roll call", "dispute")


class NodeLanes:
    """The lanes of one process. Every process of the node must make the same calls."""

    def __init__(self, node: OwnNode) -> None:
        self._node, self._closed = node, False
        self._lanes: dict[str, Lane] = {}
        self._connections: Connections | None = None

    def lane(self, name: str, timeout_seconds: float) -> Lane:
        """Give the lane of this name. The first call connects the node."""
        self._connections = self._connections or self._connect(timeout_seconds)
        if name not in self._lanes:
            self._lanes[name] = Lane(name, self._connections, timeout_seconds, paced=not name.startswith(_UNPACED))
        self._lanes[name].timeout_seconds = timeout_seconds
        if self._node.gateway is not None and not name.startswith(_UNPACED):
            self._node.gateway.peer_table.timeout_seconds = timeout_seconds
        return self._lanes[name]

    def inside(self, timeout_seconds: float, lane: str) -> Any:
        """Give a group of this node's processes, unless it has only one."""
        processes = self._node.node_size
        if processes == 1:
            return None
        if not dist.is_initialized():
            launcher.check_launch()
        with waiting_for(THIS_NODE):
            return launcher.own_group([list(range(processes))], timeout_seconds, "gloo", lane)

    def disconnect(self, cause: str, seconds: float) -> None:
        """Send what is still underway, for so many `seconds` at most, and tell the other nodes the `cause`."""
        deadline = time.monotonic() + seconds
        for lane in self._lanes.values():
            lane.drain(deadline - time.monotonic())
        if self._node.gateway is not None:
            self._node.gateway.close(cause)

    def close(self, cause: str | None = None) -> None:
        """Disconnect, and close the groups inside the node too. This also runs as the process exits."""
        node = self._node
        if self._closed or self._connections is None:
            return
        self._closed, error = True, getattr(sys, "last_value", None)  # which an uncaught error leaves
        ending = "its script has failed" if error else FINISHED if node.notes.is_finished else "its script has stopped"
        self.disconnect(cause or ending, 0.5 if error else FAREWELL_SECONDS)
        if self._connections.inside is not None:
            # gloo drops what it has not sent yet as it closes a connection.
            with suppress(RuntimeError, ValueError):  # the script may have destroyed all groups
                Channel(self._connections.inside, THIS_NODE).meet(1.0 if error else FAREWELL_SECONDS)
            break_off(self._connections.inside)
        for lane in self._lanes.values():
            lane.close()
        if node.files:
            node.files.running(node.process).unlink(missing_ok=True)
            if not node.is_training and node.process == 0 and _is_about_other_nodes(error):
                node.files.again.touch()

    def _connect(self, timeout_seconds: float) -> Connections:
        from .gateway.gateway import Gateway

        node = self._node
        if node.files:
            node.files.connected.touch()
        inside = self.inside(timeout_seconds, "gateway")
        try:
            with agreement.together(Channel(inside, THIS_NODE)):
                if node.process == 0:
                    node.gateway = Gateway(node.seat, node.facts, timeout_seconds, self._superseded)
        except RuntimeError as error:
            if node.files and node.process == 0 and _is_about_other_nodes(error):
                node.files.again.touch()
            raise
        atexit.register(self.close)
        return Connections(node.roster, node.process, inside, node.gateway)

    def _superseded(self) -> None:
        """The gateway calls this from another thread."""
        node = self._node
        assert node.gateway is not None
        why = "Another run, with more steps behind it, has taken this one's place."
        if node.files and node.is_training and not self._closed:
            node.say(why)
            node.files.start_again()
        node.gateway.peer_table.step_out(error=NoAnswer(why))


def _is_about_other_nodes(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, Departed | NoAnswer):
        error = error.__cause__
    return error is not None and THIS_NODE not in str(error) and "timeout" not in str(error)
