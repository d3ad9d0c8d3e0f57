"""Runs scripts on workers that outlive them, and makes a failing script as small as it can."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import psutil
from workers import Failure, Workers

from .comparison import Difference, differences, has_trained
from .run import perform
from .script import Script

# Every Trainer leaves process groups behind, with their threads and sockets.
SCRIPTS_PER_WORKER = 50
# A run hangs once none of its processes has computed for so long. A short deadline would fail on a busy machine.
IDLE_SECONDS = 3
TIMEOUT_SECONDS = 120
HANG = Failure("Hang", "no process computes", "Each process has printed where it waits.")


class Fault(NamedTuple):
    script: Script
    """With the one layout that failed."""
    kind: str
    detail: str

    def __str__(self):
        return f"{self.kind}: {self.detail}\n{self.script}"


class Unfit(Exception):
    """The stock Trainer fails on this script, diverges or moves no weight, so there is nothing to compare with."""


class Checker:
    def __init__(self):
        self._idle, self._threads = {}, ThreadPoolExecutor(max_workers=16)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._threads.shutdown()
        for workers, _ in self._idle.values():
            workers.close()

    def faults(self, script):
        """The first difference of each layout that has one. The stock Trainer and the layouts run at once."""
        (stock,), *results = self._threads.map(lambda layout: self._run(script, layout), ["stock", *script.layouts])
        if isinstance(stock, Failure):
            raise Unfit(stock.trace)
        if not has_trained(stock[0]):
            raise Unfit("The weights have diverged, or none has moved.")
        faults = []
        for layout, ranks in zip(script.layouts, results, strict=True):
            if found := _error(ranks) or next(differences(stock, ranks, replicas=int(layout[0])), None):
                faults.append(Fault(script._replace(layouts=[layout]), *found))
        return faults

    def minimise(self, fault, seconds):
        """Drops every action that the script fails without. Hypothesis's own shrinking would need far more runs."""
        deadline = time.monotonic() + seconds
        for name in list(fault.script.actions):
            if time.monotonic() < deadline:
                others = {other: options for other, options in fault.script.actions.items() if other != name}
                try:
                    fault = next(iter(self.faults(fault.script._replace(actions=others))), fault)
                except Unfit:
                    continue
        return fault

    def _run(self, script, layout):
        replicas, shards = (1, 1) if layout == "stock" else map(int, layout.split("x"))
        workers, uses = self._idle.pop(layout, None) or (Workers((shards,) * replicas), 0)
        call = self._threads.submit(workers.call, perform, (script, layout == "stock"), TIMEOUT_SECONDS, last=False)
        try:
            hangs = _end_if_idle(workers.pids, call)
            results = call.result()
            return [*(each for each in results if getattr(each, "kind", "") != "Died"), HANG] if hangs else results
        except AssertionError:
            return [HANG]
        finally:
            if workers.reusable and uses < SCRIPTS_PER_WORKER:
                self._idle[layout] = workers, uses + 1
            else:
                workers.close()


def _end_if_idle(pids, call):
    """Waits for the `call`, and tells whether its processes had to be ended. Only their main threads count."""
    before = None
    while not wait([call], IDLE_SECONDS).done:
        seconds = {}
        for pid in pids:
            with suppress(psutil.Error, ValueError):
                (main,) = (each for each in psutil.Process(pid).threads() if each.id == pid)
                seconds[pid] = main.user_time + main.system_time
        if before is not None and all(each - before.get(pid, 0) < 0.015 for pid, each in seconds.items()):
            for pid in seconds:
                with suppress(psutil.Error):
                    psutil.Process(pid).send_signal(signal.SIGUSR1)
            return True
        before = seconds
    return False


def _error(ranks):
    """Of the process that failed first. The others have lost their connection to it."""
    failures = [each for each in ranks if isinstance(each, Failure)]
    if not failures:
        return None
    first = min(failures, key=lambda each: each.kind == "Died" or bool(re.search("gloo|[Cc]onnection", each.trace)))
    return Difference(f"{first.kind}: {re.sub(r'[0-9]+', 'N', first.message.strip())[:70]}", first.trace)
