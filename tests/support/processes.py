"""Runs a function on real processes, with the environment that torchrun would give them."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from workers import Failure, Workers
from workers import attempt as attempt

ROOT = Path(__file__).parents[2]
_CHANCE = random.SystemRandom()  # tests seed the global generator
_pools = None


@contextmanager
def reusing_workers():
    """`run` then keeps a group for each layout, which spares a third of a second per process and call."""
    global _pools
    _pools = {}
    try:
        yield
    finally:
        for workers in _pools.values():
            workers.close()
        _pools = None


def run(function, *args, nodes=1, per_node=1, may_fail=False, cuda=False, timeout=150):
    """What `function(*args)` returned on each rank. With `may_fail`, a rank that raised gives a `Failure`.

    `per_node` may be a list, for machines of unequal size.
    """
    sizes = tuple(per_node if isinstance(per_node, list) else [per_node] * nodes)
    reuse = _pools is not None and sum(sizes) > 1 and not (may_fail or cuda)
    workers = (reuse and _pools.pop(sizes, None)) or Workers(sizes, cuda)
    try:
        results = workers.call(function, args, timeout, last=not reuse)
    finally:
        if workers.reusable:
            _pools[sizes] = workers
        else:
            workers.close()
    failures = [result.trace for result in results if isinstance(result, Failure)]
    assert may_fail or not failures, "\n".join(failures)
    return results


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
    assert all(each.returncode == 0 for each in ended), "\n".join(each.stdout[-12000:] for each in ended)
    return [each.stdout for each in ended]


def starting_with(code, folder):
    """A PYTHONPATH with which every interpreter runs `code` first. It hides the tests' own start, and so repeats it."""
    start = str(ROOT / "tests/support/startup/sitecustomize.py")
    (folder / "sitecustomize.py").write_text(f"import runpy\nrunpy.run_path({start!r})\n{code}")
    return os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])


def launch(config, *flags):
    return [sys.executable, "-m", "accelerate.commands.launch", "--config_file", f"recipes/accelerate/{config}", *flags]


def free_port():
    """From below the range that the kernel hands out, where another test's socket could take it before its use."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", _CHANCE.randrange(20_000, 29_000))) as server:
            return server.getsockname()[1]
