"""`hf-detonation launch`: takes a seat in an open run, and starts this node's processes with `accelerate launch`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from argparse import REMAINDER, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.validation import check_whole
from ..membership import network
from .extras import require_open

if TYPE_CHECKING:
    from ..membership.calls import Client
    from ..membership.seat import Seat

_BEAT_SECONDS = 1.0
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
    parser.add_argument("--min_nodes", type=int, default=1, help="with fewer than these, no step is taken (default: 1)")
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
    from ..membership.joining import Applicant

    name = arguments.name or re.sub(r"[^\w.-]", "-", socket.gethostname())[:64]
    if not re.fullmatch(_NAME, name):
        raise ValueError(f"--name {name!r} is not allowed; use up to 64 letters, digits, dots, dashes and underscores.")
    for path in (None if arguments.module else arguments.script, arguments.config_file):
        if path is not None and not Path(path).is_file():
            raise ValueError(f"There is no file {path} on this machine; check its path.")
    processes = count_processes(arguments.num_processes)
    nodes = max(check_whole(f"--{flag}", getattr(arguments, flag), 1) for flag in ("start_nodes", "min_nodes"))
    client = Client(Address.parse(arguments.join))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    while True:
        applicant, code = Applicant(client, name, processes, nodes), None
        try:
            seat = applicant.wait_for_seat(_say)
            with tempfile.TemporaryDirectory() as folder:
                code = _train(arguments, client, seat, Path(folder))
        except KeyboardInterrupt:
            code = 128 + signal.SIGINT
        finally:
            _end(client, applicant.id, code)
        if code is not None:
            sys.exit(code)
        _say("Another node differed from this one and was turned away, so this one waits again.")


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


def _train(arguments: Namespace, client: "Client", seat: "Seat", folder: Path) -> int | None:
    """The exit code, or `None` if the node is to wait again."""
    retry_file = folder / "retry"
    seat = replace(seat, interface=link_interface(client.address.host), retry_file=str(retry_file))
    if seat.late:
        _say("The run has begun already. This node's script starts, to be compared with it.")
    else:
        _say(f"This is node {seat.names[seat.node]}, of {', '.join(seat.names)}. The link uses {seat.interface}.")
    command, environment = node_command(seat.sizes[seat.node], arguments.config_file, folder)
    command += ["--mixed_precision", arguments.mixed_precision] if arguments.mixed_precision else []
    command += [*["--module"] * arguments.module, arguments.script, *arguments.script_flags]
    child = subprocess.Popen(command, env=environment | seat.as_environment())
    before = signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
    while child.poll() is None:
        # A terminal interrupts the child too, which then ends in its own time.
        with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
            with suppress(OSError, ValueError):
                client.call("beat", node=seat.id)
            child.wait(_BEAT_SECONDS)
    signal.signal(signal.SIGTERM, before)
    return None if retry_file.exists() else child.returncode if child.returncode >= 0 else 128 - child.returncode


def _end(client: "Client", node: str, code: int | None) -> None:
    with suppress(OSError, ValueError):
        ending = "left" if code is None else f"failed with exit code {code}" if code else "finished"
        if not client.call("end", node=node, ending=ending)["connected"] and code == 0:
            _say(
                "The script has ended without joining the other nodes, so whatever it trained, it trained alone. "
                "It must use DetonationTrainer, DetonationPlugin or FlexDeMo."
            )


def _say(text: str) -> None:
    print(f"hf_detonation: {text}", flush=True)
