"""Runs a function on real processes, with the environment that torchrun would give them."""

import faulthandler
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
# Workers fork from a server that has run preload.py, and so start in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preload"])
_CHANCE = random.SystemRandom()  # tests seed the global generator


@dataclass
class Failure:
    kind: str
    message: str
    trace: str


def run(function, *args, nodes=1, per_node=1, may_fail=False, cuda=False, timeout=150):
    """What `function(*args)` returned on each rank. With `may_fail`, a rank that raised gives a `Failure`.

    `per_node` may be a list, for machines of unequal size.
    """
    sizes = per_node if isinstance(per_node, list) else [per_node] * nodes
    places = [(local_rank, size) for size in sizes for local_rank in range(size)]
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as folder:
        workers = []
        for rank, (local_rank, size) in enumerate(places):
            environment = {
                "RANK": rank,
                "WORLD_SIZE": len(places),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": size,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": store.port,
                "TORCHELASTIC_USE_AGENT_STORE": True,
            }
            environment = (environment if len(places) > 1 else {}) | {"GLOO_SOCKET_IFNAME": "lo"}
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            environment |= {"NCCL_HOSTID": rank, "NCCL_SOCKET_IFNAME": "lo"} if cuda else {"CUDA_VISIBLE_DEVICES": ""}
            work = function, args, environment, Path(folder, str(rank)), timeout
            workers.append(_CONTEXT.Process(target=_work, args=work))
            workers[-1].start()
        results = _collect(workers, Path(folder), timeout)
    failures = [result.trace for result in results if isinstance(result, Failure)]
    assert may_fail or not failures, "\n".join(failures)
    return results


def _work(function, args, environment, path, timeout):
    faulthandler.dump_traceback_later(0.9 * timeout)  # shows where a rank hangs
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.chdir(path.parent)
    multiprocessing.set_start_method(None, force=True)  # or a DataLoader would start a fork server of its own
    torch.set_num_threads(1)
    torch.save(attempt(function, *args), path)
    sys.stdout.flush()


def attempt(function, *args, **kwargs):
    """The result, or a `Failure`."""
    try:
        return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        return Failure(type(error).__name__, str(error), traceback.format_exc())


def _collect(workers, folder, timeout):
    deadline = time.monotonic() + timeout
    try:
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
        paths = [folder / str(rank) for rank in range(len(workers))]
        results = [
            torch.load(path, weights_only=False) if path.exists() else Failure("Died", "", f"{worker} gave no result")
            for path, worker in zip(paths, workers, strict=True)
        ]
        hung = [rank for rank, worker in enumerate(workers) if worker.is_alive()]
        assert not hung, f"ranks {hung} hung; {[result.trace for result in results if isinstance(result, Failure)]}"
        return results
    finally:
        for worker in workers:
            worker.kill()


def rank():
    return int(os.environ.get("RANK", 0))


def assert_all_refuse(results, *words, kind="ValueError"):
    for result in results:
        assert isinstance(result, Failure), f"a rank went on, and returned {result!r}"
        assert result.kind == kind and all(word in result.message for word in words), result.trace


def run_commands(*commands, timeout=280, patient=False, **options):
    """Start the commands together, and return what each ended with. Nothing that they started outlives the call.

    One that fails ends the others, unless `patient`.
    """
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
        options = {"stderr": subprocess.STDOUT, "start_new_session": True, "cwd": ROOT} | options
        started = [
            subprocess.Popen(list(map(str, command)), stdout=log, **options)
            for command, log in zip(commands, logs, strict=True)
        ]
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and None in (codes := [process.poll() for process in started]):
            if any(codes) and not patient:
                break
            time.sleep(0.1)
        for process in started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)  # a launcher passes this on to its workers
        ended = []
        for process, log in zip(started, logs, strict=True):
            code = process.wait(timeout=60)
            log.seek(0)
            ended.append(subprocess.CompletedProcess(process.args, code, log.read()))
        return ended


def succeed(*commands, **options):
    ended = run_commands(*commands, **options)
    assert all(each.returncode == 0 for each in ended), "\n".join(each.stdout[-5000:] for each in ended)
    return [each.stdout for each in ended]


def launch(config, *flags):
    return [sys.executable, "-m", "accelerate.commands.launch", "--config_file", f"recipes/accelerate/{config}", *flags]


def free_port():
    """From below the range that the kernel hands out, where another test's socket could take it before its use."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", _CHANCE.randrange(20_000, 29_000))) as server:
            return server.getsockname()[1]
