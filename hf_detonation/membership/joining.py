"""A node's way into an open run."""

import secrets
import time
from collections.abc import Callable

from .calls import Client, Unreachable
from .seat import Seat

_PAUSE_SECONDS = 0.2


class Applicant:
    def __init__(self, client: Client, name: str, processes: int, start_nodes: int) -> None:
        self._client, self._start_nodes = client, start_nodes
        self.id = secrets.token_hex(8)
        self._own = {"id": self.id, "name": name, "processes": processes}

    def wait_for_seat(self, say: Callable[[str], None]) -> Seat:
        """For as long as it takes: the coordinator and the other nodes may be started later."""
        own, said = self._own, ""
        while True:
            try:
                answer = self._client.call(
                    "join", node=self.id, name=own["name"], processes=own["processes"], start_nodes=self._start_nodes
                )
                if "run" in answer:
                    break
                text = f"Waiting for the other nodes; {answer['waiting']} of {self._start_nodes} are here."
            except Unreachable as error:
                text = f"{error} This node waits for it."
            if text != said:
                say(said := text)
            time.sleep(_PAUSE_SECONDS)
        ids = [each["id"] for each in answer["nodes"]]
        if self.id in ids:
            return Seat(str(self._client.address), answer["run"], answer["nodes"], ids.index(self.id))
        return Seat(str(self._client.address), answer["run"], [own], 0, late=True)
