"""The gateway of a node that is no member: it enters the view, and gets the run's state and history from one."""

import random
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from ..launching.applicant import RunOver
from ..launching.seat import Seat
from ..protocol.history import Commit, History
from ..protocol.peer import Header, Peer
from ..protocol.peer_table import PeerTable
from ..protocol.views import launch_of
from ..transport.calls import Caller
from .download import Download

Event = dict[str, Any]
_POLL_SECONDS, _SLICE_SECONDS, _JUDGING_SECONDS = 0.02, 1.0, 2.0
_NEAR_CALLS = 2
# Where following cannot gain on the run, the members wait for a node instead, if that takes no longer than this.
_WAITED_FOR_SECONDS = 10.0
_MOST_ATTEMPTS = 8
_SENSELESS = (LookupError, TypeError, ValueError, OverflowError)


class TurnedAway(ValueError):
    """The message says why."""


class Follower:
    """`tell` gets a line on the progress, and whether it is worth printing."""

    def __init__(
        self,
        client: Caller,
        seat: Seat,
        peer_table: PeerTable,
        history: History,
        folder: Path,
        tell: Callable[[str, bool], None],
    ) -> None:
        self._client, self._seat, self._peer_table, self._history = client, seat, peer_table, history
        self._path, self._tell = folder / "incoming", tell
        self._node, self._entries = seat.nodes[seat.node], 0
        self._entering: str | None = None
        self._source: Peer | None = None
        self._answers: SimpleQueue[tuple[Peer, Header, np.ndarray]] = SimpleQueue()
        self._lock, self._chance = threading.Lock(), random.Random()
        self._attempts, self._copied, self._replayed = 0, 0, 0
        self._last_trouble, self._without_room = "", set[str]()
        self._alone_since = self._answered = time.monotonic()
        self._forget()
        peer_table.handlers["answer"] = lambda *answer: self._answers.put(answer)

    def next_event(self, request: Mapping[str, Any]) -> Event:
        """A `snapshot` to load, a `call` to replay, a `welcome`, or after a while nothing."""
        deadline = time.monotonic() + _SLICE_SECONDS
        while time.monotonic() < deadline:
            with self._lock:
                if event := self._guarded(self._advance, request):
                    return event
        return {}

    def recall(self, nbytes: int, merged_bytes: int) -> Mapping[str, np.ndarray] | None:
        """The next commit. Without it, this node's state is no longer the run's."""
        history, began = self._history, time.monotonic()
        while history.whole:
            with self._lock:
                if time.monotonic() - max(began, self._peer_table.detector.woke) > self._peer_table.timeout_seconds:
                    self._start_over("an exchange that it needs has not come")
                elif (commit := self._commits.pop(history.commits, None)) is None:
                    try:
                        self._guarded(self._fetch, None)
                    except (RunOver, TurnedAway, TimeoutError):  # the next event raises it again
                        history.whole = False
                elif history.hash == commit.before and commit.fits(nbytes, merged_bytes):
                    history.add_commit(commit)
                    return commit.messages
                else:
                    self._start_over("its history is not the run's")
        return None

    def start_over(self, trouble: str) -> None:
        with self._lock:
            self._start_over(trouble)

    def arrive(self) -> None:
        """It has taken its welcome."""
        with self._lock, self._peer_table.lock:
            self._peer_table.holds = self._peer_table.view is not None and self._peer_table.id == self._welcomed
            self._attempts = self._copied = self._replayed = 0

    def _start_over(self, trouble: str) -> None:
        """Under a new id, since the members may have admitted the old one and be waiting for it."""
        self._history.whole, self._last_trouble = False, trouble
        self._tell(f"starting over, since {trouble}", True)
        self._peer_table.step_out()
        self._forget()

    def _forget(self) -> None:
        self._source, self._asked, self._hurried, self._welcomed = None, False, False, ""
        self._download: Download | None = None
        self._welcome: Event | None = None
        self._calls: deque[Any] = deque()
        self._commits: dict[int, Commit] = {}
        self._gaps: deque[tuple[float, int, int]] = deque(maxlen=2)
        self._declined: set[str] = set()

    def _guarded(self, work: Callable[..., Event | None], *args: Any) -> Event | None:
        if not self._has_source():
            return None
        try:
            return work(*args)
        except TurnedAway:
            raise
        except _SENSELESS as error:
            self._start_over(f"its source's answer was of no use ({error})")
            return None

    def _has_source(self) -> bool:
        peer_table, source = self._peer_table, self._source
        if peer_table.view is not None and source is not None and self._is_fit(source):
            self._alone_since = time.monotonic()
            return True
        if peer_table.view is not None and source is not None and not self._history.whole:
            self._start_over(f"its source, node {source.name}, has gone")
        if not (candidates := self._candidates()):
            self._declined.clear()
            self._enter()
            return False
        self._source, self._asked = self._chance.choice(candidates), False
        self._answered = time.monotonic()
        return True

    def _candidates(self) -> list[Peer]:
        """A node may have become a member since the view was made."""
        peer_table = self._peer_table
        with peer_table.lock:
            fit = [each for each in peer_table.peers.values() if self._is_fit(each) and each.id not in self._declined]
            fit = [each for each in fit if self._history.whole or each.id not in self._without_room]
            return [each for each in fit if peer_table.view and each.id in peer_table.view["holders"]] or fit

    def _is_fit(self, peer: Peer) -> bool:
        return (
            self._peer_table.peers.get(peer.id) is peer
            and peer.id not in self._peer_table.suspects
            and not peer.goodbye
        )

    def _enter(self) -> None:
        """Or if it is in the view already, find out whether the run is over."""
        peer_table = self._peer_table
        if peer_table.view is None and self._entering is None:
            cause, sick, _ = peer_table.causes.get(peer_table.id, (self._last_trouble, False, 0))
            if sick:
                raise TurnedAway(f"The other nodes have put this one out: {cause}. Check its script and its hardware.")
            if self._attempts >= _MOST_ATTEMPTS:
                raise TurnedAway(f"This node has failed to join {self._attempts} times. The last time, {cause}.")
            if peer_table.id in peer_table.causes:
                self._tell(f"coming back, after it was put out: {cause}", True)
            self._forget()
            self._entries, self._attempts = self._entries + 1, self._attempts + 1
            self._entering, self._alone_since = f"{launch_of(self._seat.id)}.{self._entries}", time.monotonic()
        own = self._entering or peer_table.id
        try:
            answer = self._client.call("enter", run=self._seat.run, node=self._node | {"id": own})
        except (OSError, ValueError):
            answer = {}
        if "over" in answer:
            raise RunOver(answer["over"])
        if answer.get("out"):
            self._entering = None
        elif "view" in answer and self._entering:
            self._node, self._entering = next(each for each in answer["view"]["members"] if each["id"] == own), None
            peer_table.begin(own, answer["view"], holds=False)
            return
        if time.monotonic() - self._alone_since > peer_table.timeout_seconds:
            raise TimeoutError(
                f"This node has reached no member of the run for {peer_table.timeout_seconds:.0f} s. See that the "
                f"coordinator at {self._seat.coordinator} runs, and check the network."
            )
        time.sleep(10 * _POLL_SECONDS)

    def _advance(self, request: Mapping[str, Any]) -> Event | None:
        history = self._history
        if not history.whole:
            return self._copy(request)
        if self._welcome is not None and self._welcome["calls"] <= history.calls:
            welcome, self._welcome, self._welcomed = self._welcome, None, self._peer_table.id
            self._calls.clear()
            return {"welcome": welcome, "id": self._welcomed}
        if self._calls:
            self._replayed += 1
            return {"call": self._calls.popleft()}
        self._fetch(history.calls)
        return None

    def _answer(self) -> tuple[Header, np.ndarray] | None:
        assert self._source is not None
        try:
            peer, header, body = self._answers.get(timeout=5 * _POLL_SECONDS)
        except Empty:
            if (
                time.monotonic() - max(self._answered, self._peer_table.detector.woke)
                > self._peer_table.timeout_seconds
            ):
                raise ValueError(f"none has come for {self._peer_table.timeout_seconds:.0f} s") from None
            return None
        if peer is not self._source:
            return None
        self._answered = time.monotonic()
        if header["what"] != "history" or header["calls"] or header["commits"]:
            self._peer_table.note_catching_up()
        if header["what"] == "not me":
            self._declined.add(peer.id)
            if self._download is not None:
                raise ValueError("it is no longer a member")
            self._source = None
            return None
        return header, body

    def _copy(self, request: Mapping[str, Any]) -> Event | None:
        source, download = self._source, self._download
        assert source is not None
        if not self._asked:
            self._asked, self._answered = True, time.monotonic()
            self._peer_table.send(source, {"kind": "ask", **request})
        for offset in download.to_ask_for() if download else ():
            self._peer_table.send(source, {"kind": "pull", "offset": offset, "near": self._hurried and self._how()})
        if (answer := self._answer()) is None:
            return None
        header, body = answer
        if header["what"] == "part" and download is not None:
            if not download.take(header, body):
                self._judge_download(download)
                return None
            self._download, self._asked, offer = None, False, download.offer
            self._history.restart(int(offer["calls"]), int(offer["commits"]), str(offer["hash"]))
            return {"snapshot": str(download.path), "state": offer["state"], "commits": self._history.commits}
        if header["what"] == "difference":
            raise TurnedAway(difference(header["name"], header["value"], request["facts"][header["name"]]))
        if header["what"] == "refusal":
            raise TurnedAway(f"This node cannot join: {header['why']}")
        if header["what"] == "outranked":
            return {"outranked": True}
        if header["what"] == "no room":
            self._without_room.add(source.id)
            if not self._candidates():
                raise TurnedAway(f"This node cannot join: no member can write a snapshot in TMPDIR ({header['why']}).")
            self._start_over(f"node {source.name} could not write a snapshot")
            return None
        if header["what"] == "offer":
            if not 0 < header["bytes"] <= shutil.disk_usage(self._path.parent).free:
                raise TurnedAway(
                    f"The run's snapshot takes {header['bytes'] / 1e6:,.0f} MB, and {self._path.parent} has less room. "
                    "Set TMPDIR to a folder on a larger disk."
                )
            self._download, self._replayed = Download(header, self._path), 0
            self._copied = self._download.size
            self._tell(f"copying a snapshot of {self._copied / 1e6:,.1f} MB from node {source.name}", True)
            return None
        raise ValueError("it is not the one expected")

    def _judge_download(self, download: Download) -> None:
        rate, needed = download.bytes_per_second, float(download.offer["bytes_per_second"])
        left = (download.size - download.received) / rate
        self._tell(f"copying a snapshot, {download.received / download.size:.0%}, {left:.0f} s left", False)
        if time.monotonic() - download.began > _JUDGING_SECONDS and rate < needed and not self._hurried:
            backlog = needed * (time.monotonic() - download.began) / rate
            self._hurry(left + backlog, f"it gets {8e-6 * rate:.3g} Mbit/s, and the exchanges take {8e-6 * needed:.3g}")

    def _hurry(self, seconds: float, figures: str) -> None:
        if seconds > _WAITED_FOR_SECONDS:
            raise TurnedAway(
                f"This node can never catch up with the run: {figures}. Give it a faster link. Or stop all nodes with "
                "SIGTERM, and resume with a --start_nodes that counts this one."
            )
        self._hurried = True

    def _how(self) -> str:
        copied = f"copied a snapshot of {self._copied / 1e6:,.1f} MB and " if self._copied else ""
        return f"it {copied}replayed {self._replayed} steps"

    def _fetch(self, calls: int | None) -> None:
        """The commits that come next, and the calls after so many."""
        source, first = self._source, self._history.commits
        assert source is not None
        while first in self._commits:
            first += 1
        wanted = first if first == self._history.commits else None  # it has some in stock
        near = calls is not None and (self._hurried or (bool(self._gaps) and self._gaps[-1][2] <= _NEAR_CALLS))
        self._peer_table.send(
            source, {"kind": "recall", "calls": calls, "commits": wanted, "near": near and self._how()}
        )
        self._answered = time.monotonic()
        while (answer := self._answer()) is None:
            if self._source is None or not self._is_fit(source):
                return
        header, body = answer
        if header["what"] == "forgotten":  # a member that has been there for longer may remember
            self._declined.add(source.id)
            self._source = None
            return None if self._candidates() else self._start_over("the run has gone further than its history reaches")
        start = 0
        for number, (before, senders, size) in enumerate(header["commits"], first):
            bodies = [body[start + place * size :][:size] for place in range(len(senders))]
            self._commits[number] = Commit(str(before), dict(zip(map(str, senders), bodies, strict=True)))
            start += size * len(senders)
        if calls is not None:
            self._calls.extend(header["calls"])
            self._welcome = header["welcome"]
            self._judge_replay(calls, len(header["calls"]))
        if not (header["commits"] or header["calls"] or header["welcome"]):
            time.sleep(_POLL_SECONDS)
        return None

    def _judge_replay(self, calls: int, behind: int) -> None:
        """Each fetch gives all the calls that there are, so their number shrinks as long as this node gains."""
        now = time.monotonic()
        self._tell(f"replaying, {behind} steps behind", False)
        if self._gaps and behind >= self._gaps[-1][2] > _NEAR_CALLS and not (self._hurried or self._welcome):
            then, _, before = self._gaps[-1]
            figures = f"it has replayed {before} steps while the run took {behind}"
            self._hurry((now - then) / before * behind, figures)
        self._gaps.append((now, calls, behind))


def difference(name: str, theirs: Any, ours: Any) -> str:
    return (
        f"This node is turned away, since it differs in {name}: the run has {theirs}, and this node has {ours}. "
        "Start every node with the same packages, script, settings, model and data."
    )
