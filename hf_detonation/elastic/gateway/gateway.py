"""All that a gateway runs to deal with the other nodes and the coordinator."""

import shutil
import tempfile
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..joining.folder_copies import FolderCopies
from ..joining.follower import Follower
from ..joining.source import Source
from ..launching.seat import Seat
from ..protocol.history import Commit, History
from ..protocol.peer_table import PeerTable
from ..protocol.rounds import Round
from ..transport.calls import Address, Client
from ..transport.keys import secret
from ..transport.node_group import Dialler, meet
from ..transport.seal import MessageSeal
from .reporter import Reporter

_CALL_SECONDS, _PRINTING_SECONDS = 5.0, 10.0
# A node is put out at so many unfit payloads among so many commits.
_STRIKES, _RECENT_COMMITS = 3, 100


class Gateway:
    """It is the lanes' `Outside`. A founding node waits here for the others' scripts."""

    def __init__(
        self, seat: Seat, facts: dict[str, Any], timeout_seconds: float, superseded: Callable[[], None]
    ) -> None:
        client = Client(Address.parse(seat.coordinator), _CALL_SECONDS)
        if not seat.late and len(seat.nodes) > 1:
            meet(client, seat, timeout_seconds)
        self.folder = Path(tempfile.mkdtemp(dir=seat.folder))
        """For snapshots."""
        self.history = History(whole=not seat.late)
        dialler, seal = Dialler(client, seat.run, seat.interface), MessageSeal(secret(), seat.run)
        self.peer_table = PeerTable(dialler, seal, timeout_seconds)
        self.source = Source(self.peer_table, self.history, facts)
        self.follower = Follower(client, seat, self.peer_table, self.history, self.folder, self._show_progress)
        self.folders = FolderCopies(self.peer_table, seat.names[seat.node], self.source.let_payloads_pass)
        self.peer_table.on_view = self.source.tidy
        if not seat.late:
            self.peer_table.begin(seat.id, seat.first_view, holds=True)
        self.reporter = Reporter(client, self.peer_table, facts, superseded)
        if not seat.is_trial:
            self.reporter.start()
        self._strikes: deque[tuple[int, str]] = deque()
        self._printed = 0.0

    def start(self, round: Round, bodies: Mapping[str, np.ndarray]) -> None:
        self.peer_table.start(round, bodies)

    def cause_of(self, absent: str) -> str:
        return self.peer_table.causes.get(absent, ("it has gone",))[0]

    def record(self, messages: Mapping[str, np.ndarray]) -> None:
        self.history.add_commit(Commit(self.history.hash, messages))

    def recall(self, nbytes: int, merged_bytes: int) -> Mapping[str, np.ndarray] | None:
        return self.follower.recall(nbytes, merged_bytes)

    def leave_out(self, node: str, name: str, fault: str) -> None:
        warnings.warn(f"A payload of node {name} is left out by all, since {fault}.", stacklevel=1)
        self._strikes.append((self.history.commits, node))
        while self._strikes[0][0] < self.history.commits - _RECENT_COMMITS:
            self._strikes.popleft()
        if Counter(each for _, each in self._strikes)[node] >= _STRIKES:
            self.peer_table.accuse(node, f"{_STRIKES} of its payloads were left out, the last since {fault}", sick=True)

    def close(self, cause: str) -> None:
        self.reporter.close()
        self.peer_table.close(cause)
        self.source.close()
        self.folders.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _show_progress(self, text: str, worth_printing: bool) -> None:
        self.reporter.activity = f"joining: {text}"
        if worth_printing or time.monotonic() - self._printed > _PRINTING_SECONDS:
            self._printed = time.monotonic()
            print(f"hf_detonation: This node is {text}.", flush=True)
