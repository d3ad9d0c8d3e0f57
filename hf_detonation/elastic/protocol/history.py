"""What a run's shared state has lately gone through, so that another node can follow it there."""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...distributed.agreement import text_checksum

LEAST_BYTES = 1 << 26
_MOST_CALLS = 1 << 14
_MERGED = "merged by"


def name_of(owners: Iterable[str]) -> str:
    """Give the name that a merged message has in place of a sender. It is the same on all nodes."""
    return f"{_MERGED} {text_checksum(' '.join(owners))}"


def is_merged(senders: Iterable[str]) -> bool:
    """Whether these are the senders of an exchange that was merged in stages."""
    return any(each.startswith(_MERGED) for each in senders)


class Commit(NamedTuple):
    """One committed round of an exchange."""

    before: str
    """The hash of all commits before it."""
    messages: Mapping[str, np.ndarray]
    """By node, in the order in which they are merged."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.messages.values()))

    def fits(self, nbytes: int, merged_bytes: int) -> bool:
        """Whether it holds messages of the first size, or one that was merged in stages of the second."""
        sizes = list(map(len, self.messages.values()))
        return sizes == [merged_bytes] if is_merged(self.messages) else set(sizes) == {nbytes}

    @property
    def after(self) -> str:
        return text_checksum(" ".join([self.before, *self.messages]))


class History:
    """The optimizer's calls and the commits, each numbered from the run's first. The oldest are forgotten."""

    def __init__(self, whole: bool) -> None:
        self.whole = whole
        """Whether this node's shared state is the one that they lead to."""
        self.calls = self.commits = self.total_bytes = 0
        """How many there have been."""
        self.hash = ""
        self.most_bytes, self.least_commits = LEAST_BYTES, 0
        self.welcomes: dict[str, dict[str, Any]] = {}
        """For the nodes that were admitted: after how many `calls`, and what they need to take part."""
        self._calls: deque[Any] = deque(maxlen=_MOST_CALLS)
        self._commits: deque[Commit] = deque()
        self._bytes, self._lock = 0, threading.Lock()

    def restart(self, calls: int, commits: int, hash: str) -> None:
        """From a snapshot."""
        with self._lock:
            self._calls.clear()
            self._commits.clear()
            self.whole, self.calls, self.commits, self.hash, self._bytes = True, calls, commits, hash, 0

    def hash_after(self, commits: int) -> str:
        """That of the run's first so many, of which all later ones must still be remembered."""
        with self._lock:
            return self._commits[commits - self.commits].before if commits < self.commits else self.hash

    def add_call(self, call: Any) -> None:
        with self._lock:
            self._calls.append(call)
            self.calls += 1

    def add_commit(self, commit: Commit) -> None:
        with self._lock:
            self._commits.append(commit)
            self.commits, self.hash = self.commits + 1, commit.after
            self._bytes, self.total_bytes = self._bytes + commit.nbytes, self.total_bytes + commit.nbytes
            too_many = len(self._commits) > max(self.least_commits, _MOST_CALLS)
            while too_many or (self._bytes > self.most_bytes and len(self._commits) > self.least_commits):
                self._bytes, too_many = self._bytes - self._commits.popleft().nbytes, False

    def since(self, calls: int, commits: int, most_bytes: int) -> tuple[list[Any], list[Commit]] | None:
        """Some of what follows so many of each. `None` if that is forgotten."""
        with self._lock:
            first_call, first_commit = self.calls - len(self._calls), self.commits - len(self._commits)
            if calls < first_call or commits < first_commit:
                return None
            found: list[Commit] = []
            for commit in islice(self._commits, min(commits, self.commits) - first_commit, None):
                if most_bytes <= 0:
                    break
                found.append(commit)
                most_bytes -= commit.nbytes
            return list(islice(self._calls, min(calls, self.calls) - first_call, None)), found
