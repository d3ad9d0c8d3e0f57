"""Runs a node's processes once, through `accelerate launch`, and tells how they have ended."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..distributed import network
from ..distributed.sigterm import EXIT_CODE, stop_signals
from ..elastic.launching.launch_notes import LONGEST_CAUSE
from ..elastic.launching.status_files import StatusFiles
from ..takeover.sharding_options import environment_of_launch_config
from .node_output import NodeOutput

_POLL_SECONDS = 0.05
# By default, some versions of transformers would load no weights beyond the first process, even for a second model.
_FSDP = {"fsdp_version": 2, "fsdp_cpu_ram_efficient_loading": False}
FINISHED, LEFT = "finished", "left"


class Outcome(NamedTuple):
    code: int
    ending: str
    """`FINISHED`, `LEFT`, or how it has failed."""
    again: bool = False
    """Whether it is to wait for other nodes."""
    crashed: bool = False
    """Whether it has failed after it had begun to train, and might do better another time."""
    killed: bool = False

    @classmethod
    def of(cls, code: int, files: StatusFiles, was_stopped: bool = False) -> "Outcome":
        if (left := files.read(files.left)) is not None:
            code = int(left)
            return cls(code, LEFT if code in (0, EXIT_CODE) else _failure(code, files))
        if files.again.exists() or (was_stopped and (code or not files.records)):
            return cls(EXIT_CODE if was_stopped and code else code, LEFT, again=not was_stopped)
        if code == 0:
            return cls(0, FINISHED if files.member.exists() and not files.amid_training.exists() else LEFT)
        crashed = files.trained.exists() and not files.unfit.exists()
        return cls(code, _failure(code, files), crashed=crashed, killed=bool(files.processes))


def _failure(code: int, files: StatusFiles) -> str:
    cause = " ".join((files.read(files.cause) or "").split()).rstrip(".")
    return ("gave up" if files.unfit.exists() else f"failed with exit code {code}") + (f": {cause}" if cause else "")


def node_command(processes: int, config: Mapping[str, Any] | None, folder: Path) -> tuple[list[str], dict[str, str]]:
    """`accelerate launch` for this machine alone, and its environment. Nothing of it listens beyond the loopback."""
    translated = environment_of_launch_config(config or {})
    # Any other type would not start torchrun, or would need a library.
    config = {"fsdp_config": _FSDP, **(config or {}), "distributed_type": "FSDP"}
    layout = {"num_processes": processes, "num_machines": 1, "machine_rank": 0, "rdzv_backend": "static"}
    config = {
        key: value for key, value in config.items() if not key.startswith(("main_process", "parallel", "deepspeed"))
    }
    (path := folder / "launch.json").write_text(json.dumps({"compute_environment": "LOCAL_MACHINE"} | config | layout))
    command = [sys.executable, "-m", f"{__package__}.loopback_launch", "--config_file", str(path)]
    loopback = network.loopback()
    return command, os.environ | translated | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


def run_node(
    command: Sequence[str],
    environment: Mapping[str, str],
    files: StatusFiles,
    is_asked_to_leave: Callable[[], bool],
    output: NodeOutput,
) -> Outcome:
    """Runs the command to its end. A signal, or a request to leave, is passed on once the node's work is safe."""
    received: list[int] = []
    was_stopped = False

    def stop(number: int, frame: Any = None) -> None:
        nonlocal was_stopped
        if number == signal.SIGINT and number in received:
            _kill(child.pid)
        elif number == signal.SIGTERM and number in received:
            was_stopped = True
            child.terminate()  # torchrun then kills the processes after 30 seconds
        received.append(number)

    with ExitStack() as stack:
        stdout, stderr = stack.enter_context(output.capturing())
        stack.callback(lambda: files.again.exists() and child.wait())  # it ends once the leash is let go
        stack.enter_context(files.holding_leash())
        # In a session of its own, so that the terminal's signals reach this process alone.
        child = subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr, start_new_session=True)
        before, has_told = {number: signal.signal(number, stop) for number in stop_signals()}, False
        while child.poll() is None and not files.again.exists():
            time.sleep(_POLL_SECONDS)
            if is_asked_to_leave() and not received:
                stop(signal.SIGTERM)
            if received and not was_stopped and not files.finished.exists():  # or it is about to save its model
                was_stopped = True
                for pid in files.processes or [child.pid]:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGTERM)
            if signal.SIGINT in received and not has_told:
                has_told = True
                output.say("This node stops once its work is safe. Press Ctrl-C again to end it at once, with no save.")
    code = child.wait() if child.wait() >= 0 else 128 - child.returncode
    for number, handler in before.items():
        signal.signal(number, handler)
    if received.count(signal.SIGINT) > 1:
        return Outcome(128 + signal.SIGINT, LEFT)
    if code and (error := output.last_error()):
        files.put(files.cause, error[:LONGEST_CAUSE])
    return Outcome.of(code, files, was_stopped or bool(received and code))


def _kill(pid: int) -> None:
    with suppress(psutil.Error):
        for process in [parent := psutil.Process(pid), *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
