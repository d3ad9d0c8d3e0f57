"""Under a launcher, finds the node that the others wait for. gloo's own errors name an address at best.

A process that has waited for long, or in vain, says so in the launcher's store. A node is absent if one of its
processes does not. So nothing is sent while all is well.
"""

import os
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch.distributed as dist

from .waiting import OTHER_NODES, WAITS, silence_warning

_TICK_SECONDS = 0.5
# How long the other processes get to show that they wait too.
_ANSWER_SECONDS = 3.0
_STORE_SECONDS = 5.0
_FAILED = "failed"


class Absence:
    """`ranks` are those of each node, and `hosts` their names."""

    def __init__(self, ranks: Sequence[Sequence[int]], hosts: Sequence[str]) -> None:
        self._ranks, self._hosts, self._rank = ranks, hosts, dist.get_rank()
        self._node = next(node for node, own in enumerate(ranks) if self._rank in own)
        self._default_store: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        self._prefix = f"hf_detonation/waiting/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self._ticks, self._failed = 0, False
        WAITS.name_absent = self._after_failure
        threading.Thread(target=self._watch, name="hf_detonation absence", daemon=True).start()

    @cached_property
    def _store(self) -> Any:
        """A connection of its own, since the main thread may be waiting in the other."""
        return self._default_store.clone()

    def _watch(self) -> None:
        warned_of = None
        while WAITS.name_absent == self._after_failure and not self._failed:
            time.sleep(_TICK_SECONDS)
            waited = time.perf_counter() - since if (since := WAITS.since) else 0.0
            if waited > WAITS.patience_seconds and warned_of != since and self._rank == self._ranks[self._node][0]:
                warned_of = since
                if (absent := self._find()) and WAITS.since == since:
                    warnings.warn(silence_warning(absent, waited), stacklevel=1)
            elif waited > WAITS.patience_seconds / 6:
                with suppress(RuntimeError):
                    self._show_presence()

    def _after_failure(self, peers: str) -> str:
        self._failed = True
        only_one = len(self._ranks) == 2 and (peers == OTHER_NODES or len(self._ranks[self._node]) == 1)
        absent = self._name([1 - self._node]) if only_one else self._find()
        return f"Missing is {absent}. " if absent else ""

    def _find(self) -> str:
        """In a thread, since a store whose machine is frozen or cut off does not answer either."""
        found = [[0]]  # that machine holds the store

        def ask() -> None:
            with suppress(RuntimeError):
                found.append(self._absent_nodes())

        asking = threading.Thread(target=ask, daemon=True)
        asking.start()
        asking.join(_ANSWER_SECONDS + _STORE_SECONDS)
        return self._name([node for node in found[-1] if node != self._node])

    def _absent_nodes(self) -> list[int]:
        before, deadline = self._read(), time.monotonic() + _ANSWER_SECONDS
        while True:
            self._show_presence()
            time.sleep(_TICK_SECONDS)
            present = {rank for rank, said in self._read().items() if said == _FAILED or said != before.get(rank)}
            if time.monotonic() > deadline:
                return [node for node, own in enumerate(self._ranks) if not present.issuperset(own)]

    def _show_presence(self) -> None:
        self._ticks += 1
        self._store.set(f"{self._prefix}/{self._rank}", _FAILED if self._failed else str(self._ticks))

    def _read(self) -> dict[int, str]:
        ranks = [rank for own in self._ranks for rank in own]
        keys = [f"{self._prefix}/{rank}" for rank in ranks]
        for key in () if self._store.check(keys) else keys:
            self._store.compare_set(key, "", "0")
        return {rank: value.decode() for rank, value in zip(ranks, self._store.multi_get(keys), strict=True)}

    def _name(self, nodes: Sequence[int]) -> str:
        return " and ".join(f"node {node} ({self._hosts[node]})" for node in nodes)
