"""`hf-detonation launch`: takes a seat in an open run, and starts this node's processes with `accelerate launch`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from argparse import REMAINDER, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..config.validation import check_whole
from ..membership import network
from ..membership.signs import Signs
from ..membership.sigterm import EXIT_CODE
from .extras import require_open

if TYPE_CHECKING:
    from ..membership.calls import Client
    from ..membership.seat import Seat

_BEAT_SECONDS, _POLL_SECONDS = 1.0, 0.05
# In this time the other nodes fail too, if the cause is the script's.
_SETTLING_SECONDS = 2.0
_MOST_RESTARTS, _STEPS_OF_PROGRESS = 3, 10
_NAME = r"[\w.-]{1,64}"


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "launch",
        help="train on this machine, as one node of an open run",
        description="Run the same line on every node, with the coordinator's HF_DETONATION_KEY.",
        allow_abbrev=False,
    )
    parser.add_argument("--join", required=True, metavar="ADDRESS", help="the coordinator, as in 10.0.0.1:29510")
    parser.add_argument("--num_processes", type=int, help="on this node (default: its GPUs, or else 1)")
    parser.add_argument("--start_nodes", type=int, default=1, help="how many the first step waits for (default: 1)")
    parser.add_argument("--min_nodes", type=int, default=1, help="with fewer than these, training pauses (default: 1)")
    parser.add_argument("--name", help="of this node in logs and in `status` (default: its host name)")
    parser.add_argument("--config_file", help="a config of `accelerate launch`; its layout is ignored")
    parser.add_argument("--mixed_precision", choices=("no", "fp16", "bf16"), help="as for `accelerate launch`")
    parser.add_argument("-m", "--module", action="store_true", help="run the script as `python -m` would")
    parser.add_argument("script")
    parser.add_argument("script_flags", nargs=REMAINDER, metavar="its flags")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    require_open()
    from ..membership.calls import Address, Client
    from ..membership.joining import Applicant, RunOver

    name = arguments.name or name_from(socket.gethostname())
    if not re.fullmatch(_NAME, name):
        raise ValueError(f"--name {name!r} is not allowed; use up to 64 letters, digits, dots, dashes and underscores.")
    for path in (None if arguments.module else arguments.script, arguments.config_file):
        if path is not None and not Path(path).is_file():
            raise ValueError(f"There is no file {path} on this machine; check its path.")
    processes = count_processes(arguments.num_processes)
    nodes = max(check_whole(f"--{flag}", getattr(arguments, flag), 1) for flag in ("start_nodes", "min_nodes"))
    client = Client(Address.parse(arguments.join))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    founds, code, crashes = "always", 1, _Crashes()
    while True:
        applicant, ending = Applicant(client, name, processes, nodes, arguments.min_nodes), "left"
        try:
            seat = applicant.wait_for_seat(_say, founds)
            with tempfile.TemporaryDirectory() as folder:
                outcome = _train(arguments, client, seat, Path(folder))
            code, ending = outcome.code, outcome.ending
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except RunOver as error:
            _say(str(error))
            sys.exit(0 if error.ending == "finished" else code)
        finally:
            step = _end(client, applicant.id, ending)
        if outcome.again:
            _say("This node waits again.")
            founds = "never" if founds == "never" and not crashes.is_past(step) else "unless finished"
        elif outcome.crashed and crashes.allow(step, outcome.settled):
            # A script that has raised an error would most likely do so again in a run of its own.
            founds = "unless finished" if outcome.killed else "never"
            _say(f"This node has {ending}. It starts again" + ("." if outcome.killed else ", if the run goes on."))
            time.sleep(_SETTLING_SECONDS)
        else:
            sys.exit(code)


class _Outcome(NamedTuple):
    code: int
    ending: str
    again: bool = False
    """Whether it is to wait for other nodes."""
    crashed: bool = False
    """Whether it has failed after it had begun to train, and might do better another time."""
    killed: bool = False
    settled: bool = False


class _Crashes:
    def __init__(self) -> None:
        self._in_a_row, self._furthest = 0, 0

    def is_past(self, step: int) -> bool:
        """Whether the run has come well beyond the last crash."""
        return step >= self._furthest + _STEPS_OF_PROGRESS

    def allow(self, step: int, settled: bool) -> bool:
        """Whether to start again."""
        self._in_a_row = 1 if settled and self.is_past(step) else self._in_a_row + 1
        self._furthest = max(self._furthest, step)
        return self._in_a_row <= _MOST_RESTARTS


def name_from(host: str) -> str:
    return re.sub(r"[^\w.-]", "-", host)[:64]


def count_processes(asked: int | None) -> int:
    import torch

    gpus = torch.cuda.device_count()
    processes = max(gpus, 1) if asked is None else check_whole("--num_processes", asked, 1)
    if 0 < gpus < processes and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true"):
        raise ValueError(f"--num_processes {processes} needs as many GPUs, and this machine has {gpus}; lower it.")
    return processes


def node_command(processes: int, config_file: str | None, folder: Path) -> tuple[list[str], dict[str, str]]:
    """`accelerate launch` for this machine alone, and its environment. Nothing of it listens beyond the loopback."""
    import yaml

    config = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}}
    if config_file is not None:
        config |= yaml.safe_load(Path(config_file).read_bytes()) or {}
    layout = {"num_processes": processes, "num_machines": 1, "machine_rank": 0, "rdzv_backend": "static"}
    config = {key: value for key, value in config.items() if not key.startswith(("main_process", "parallelism"))}
    (path := folder / "launch.json").write_text(json.dumps({"compute_environment": "LOCAL_MACHINE"} | config | layout))
    command = [sys.executable, "-m", f"{__package__}.loopback_launch", "--config_file", str(path)]
    loopback = network.loopback()
    return command, os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


def link_interface(host: str) -> str | None:
    return os.environ.get("GLOO_SOCKET_IFNAME") or network.interface_towards(host)


def _train(arguments: Namespace, client: "Client", seat: "Seat", folder: Path) -> _Outcome:
    seat, signs = replace(seat, interface=link_interface(client.address.host), folder=str(folder)), Signs(folder)
    if seat.late:
        _say(
            f"This is node {seat.names[0]}. It joins the run once its script is ready. The link uses {seat.interface}."
        )
    else:
        _say(f"This is node {seat.names[seat.node]}, of {', '.join(seat.names)}. The link uses {seat.interface}.")
    command, environment = node_command(seat.sizes[seat.node], arguments.config_file, folder)
    command += ["--mixed_precision", arguments.mixed_precision] if arguments.mixed_precision else []
    command += [*["--module"] * arguments.module, arguments.script, *arguments.script_flags]
    stopping = threading.Event()

    def stop(*unused: Any) -> None:
        """torchrun would kill the processes after 30 seconds, so only a second signal goes through it."""
        for pid in ([] if stopping.is_set() else signs.processes) or [child.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        stopping.set()

    def keep_calling() -> None:
        while child.poll() is None:
            with suppress(OSError, ValueError):
                if client.call("alive", node=seat.id) and not stopping.is_set():
                    stop()
            time.sleep(_BEAT_SECONDS)

    with signs.holding_leash():
        child = subprocess.Popen(command, env=environment | seat.as_environment())
        before = signal.signal(signal.SIGTERM, stop)
        threading.Thread(target=keep_calling, daemon=True).start()
        while child.poll() is None and not signs.again.exists():
            try:
                time.sleep(_POLL_SECONDS)
            except KeyboardInterrupt:  # a terminal interrupts the child too, which then ends in its own time
                stopping.set()
    code = child.wait() if child.wait() >= 0 else 128 - child.returncode
    signal.signal(signal.SIGTERM, before)
    if signs.left.exists():
        return _Outcome(int(signs.left.read_text() or EXIT_CODE), "left")
    if stopping.is_set():
        return _Outcome(code and EXIT_CODE, "left" if code else "finished")
    if signs.again.exists():
        return _Outcome(code, "left", again=True)
    if code == 0 and not signs.connected.exists():
        _say(
            "The script has ended without joining the other nodes, so whatever it trained, it trained alone. "
            "It must use DetonationTrainer, DetonationPlugin or FlexDeMo."
        )
    ending = f"failed with exit code {code}" if code else "finished"
    crashed = code != 0 and signs.trained.exists() and not signs.unfit.exists()
    return _Outcome(code, ending, False, crashed, bool(signs.processes), signs.settled.exists())


def _end(client: "Client", node: str, ending: str) -> int:
    """Gives the run's step."""
    with suppress(OSError, ValueError):
        return client.call("end", node=node, ending=ending)["step"]
    return 0


def _say(text: str) -> None:
    print(f"hf_detonation: {text}", flush=True)
