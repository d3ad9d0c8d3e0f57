"""A node's way to a seat in an open run."""

import secrets
import time
from collections.abc import Callable

from .calls import Client, Unreachable
from .seat import Seat

_PAUSE_SECONDS = 0.2


class RunOver(RuntimeError):
    """`ending` is "finished" or "stopped"."""

    def __init__(self, ending: str) -> None:
        super().__init__(f"The run has {ending} without this node.")
        self.ending = ending


class Applicant:
    def __init__(self, client: Client, name: str, processes: int, start_nodes: int, min_nodes: int = 1) -> None:
        self._client, self.id = client, secrets.token_hex(8)
        self._own = {"name": name, "processes": processes, "start_nodes": start_nodes, "min_nodes": min_nodes}

    def wait_for_seat(self, say: Callable[[str], None], founds: str = "always") -> Seat:
        """For as long as it takes: the coordinator and the other nodes may be started later.

        Where no run goes on, it `founds` one "always", "unless finished" or "never"; otherwise it raises `RunOver`.
        """
        said = ""
        while True:
            try:
                answer = self._client.call("join", node=self.id, founds=founds, **self._own)
                if "over" in answer:
                    raise RunOver(answer["over"])
                if "run" in answer:
                    place = [each["id"] for each in answer["nodes"]].index(self.id)
                    return Seat(str(self._client.address), node=place, **answer)
                text = f"Waiting for the other nodes; {answer['waiting']} of {self._own['start_nodes']} are here."
            except Unreachable as error:
                text = f"{error} This node waits for it."
            if text != said:
                say(said := text)
            time.sleep(_PAUSE_SECONDS)
