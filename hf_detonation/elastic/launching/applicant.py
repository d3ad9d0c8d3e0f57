"""A node's way to a seat in an open run."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from ..transport.calls import Client, Unreachable
from .seat import Seat

_PAUSE_SECONDS = 0.2


class RunOver(RuntimeError):
    """`ending` is "finished" or "stopped"."""

    def __init__(self, ending: str) -> None:
        super().__init__(f"The run has {ending} without this node.")
        self.ending = ending


class Applicant:
    """Asks for one seat. Its `id` is that of the node's `launch`, for this one start of the script."""

    def __init__(self, client: Client, name: str, processes: int, start_nodes: int, min_nodes: int = 1) -> None:
        self._client, self.id = client, secrets.token_hex(8)
        self._own: dict[str, Any] = {
            "name": name,
            "processes": processes,
            "start_nodes": start_nodes,
            "min_nodes": min_nodes,
        }

    def trial_seat(self, first_rank: int, founding: int) -> Seat:
        """For a script that is to run by itself, unknown to the coordinator."""
        own = {"id": self.id} | {name: self._own[name] for name in ("name", "processes", "min_nodes")}
        return Seat(str(self._client.address), secrets.token_hex(8), [own], 0, founding, trial_rank=first_rank)

    def wait_for_seat(self, say: Callable[[str], None], founds: str = "always", earlier: str = "") -> Seat:
        """For as long as it takes: the coordinator and the other nodes may be started later.

        Where no run goes on, it `founds` one "always", "anew", "unless finished", "with others" that wait to start
        anew, or "never"; otherwise it raises `RunOver`. "with others" does not wait for a coordinator either.
        Nor does a node found one by itself if the run in which it had a seat `earlier` has finished.
        """
        said = ""
        while True:
            try:
                answer = self._client.call("join", node=self.id, founds=founds, earlier=earlier, **self._own)
                if "over" in answer:
                    raise RunOver(answer["over"])
                if "run" in answer:
                    place = [each["id"] for each in answer["nodes"]].index(self.id)
                    return Seat(str(self._client.address), node=place, **answer)
                text = f"Waiting for the other nodes; {answer['waiting']} of {self._own['start_nodes']} are here."
            except Unreachable as error:
                if founds == "with others":
                    raise RunOver("stopped") from None
                text = f"{error} This node waits for it."
            if text != said:
                say(said := text)
            time.sleep(_PAUSE_SECONDS)
