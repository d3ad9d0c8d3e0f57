"""A group of real processes, with the environment that torchrun would give them. It can run several functions."""

import faulthandler
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

# Workers fork from a server that has run preload.py, and so start in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preload"])


@dataclass
class Failure:
    kind: str
    message: str
    trace: str


def attempt(function, *args, **kwargs):
    """The result, or a `Failure`."""
    try:
        return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        return Failure(type(error).__name__, str(error), traceback.format_exc())


class Workers:
    """`sizes` has the processes of each node. A process ends after a failure, or after the `last` function."""

    def __init__(self, sizes, cuda=False, variables=()):
        places = [(local_rank, size) for size in sizes for local_rank in range(size)]
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._pipes, self._processes, self.reusable = [], [], True
        for rank, (local_rank, size) in enumerate(places):
            environment = {
                "RANK": rank,
                "WORLD_SIZE": len(places),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": size,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": self._store.port,
                "TORCHELASTIC_USE_AGENT_STORE": True,
            }
            environment = (environment if len(places) > 1 else {}) | {"GLOO_SOCKET_IFNAME": "lo"} | dict(variables)
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            environment |= {"NCCL_HOSTID": rank, "NCCL_SOCKET_IFNAME": "lo"} if cuda else {"CUDA_VISIBLE_DEVICES": ""}
            ours, theirs = _CONTEXT.Pipe()
            self._pipes.append(ours)
            self._processes.append(_CONTEXT.Process(target=_serve, args=(theirs, environment)))
            self._processes[-1].start()
            theirs.close()

    @property
    def pids(self):
        return [process.pid for process in self._processes]

    def call(self, function, args, timeout, last):
        """What each rank returned, or its `Failure`."""
        deadline, self.reusable = time.monotonic() + timeout, False
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, str(rank)) for rank in range(len(self._pipes))]
            for pipe, path in zip(self._pipes, paths, strict=True):
                pipe.send((function, args, path, timeout, last))
            ready = [self._wait(rank, deadline, last) for rank in range(len(paths))]
            results = [
                torch.load(path, weights_only=False) if path.exists() else Failure("Died", "", f"{own} gave no result")
                for path, own in zip(paths, self._processes, strict=True)
            ]
        hung = [rank for rank, process in enumerate(self._processes) if ready[rank] is None and process.is_alive()]
        assert not hung, f"ranks {hung} hung; {[result.trace for result in results if isinstance(result, Failure)]}"
        self.reusable = all(ready)
        return results

    def _wait(self, rank, deadline, last):
        """Whether the rank is fit for another function; `None` if it has ended, or should have."""
        with suppress(EOFError, ConnectionError):
            if not last and self._pipes[rank].poll(max(0, deadline - time.monotonic())):
                return self._pipes[rank].recv()
        self._processes[rank].join(max(0, deadline - time.monotonic()))
        return None

    def close(self):
        for process in self._processes:
            process.kill()


def _serve(pipe, environment):
    os.environ.update({name: str(value) for name, value in environment.items()})
    multiprocessing.set_start_method(None, force=True)  # or a DataLoader would start a fork server of its own
    torch.set_num_threads(1)
    while True:
        function, args, path, timeout, last = pipe.recv()
        faulthandler.dump_traceback_later(0.9 * timeout)  # shows where a rank hangs
        os.chdir(path.parent)
        before = None if last else (dict(os.environ), _definitions())
        torch.save(result := attempt(function, *args), path, pickle_protocol=5)  # the default is slow on arrays
        sys.stdout.flush()
        if last or isinstance(result, Failure):  # leaving breaks the collectives in which the others wait
            return
        faulthandler.cancel_dump_traceback_later()
        del function, args, result
        pipe.send(_reset(*before))


def _definitions():
    """All that this package's modules and classes hold, and the modules of `os` and `torch.distributed`."""
    modules = [module for name, module in sys.modules.items() if name.startswith("hf_detonation")]
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    return [(owner, dict(vars(owner))) for owner in (*modules, *classes, os, dist)]


def _reset(environment, definitions):
    """Whether the process is as new, but for its process groups and its caches: not if something was patched."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)
    gc.collect()
    return all(vars(owner).get(name) is value for owner, names in definitions for name, value in names.items())
