"""`hf-detonation doctor`: starts the examination on this machine's processes, through `accelerate launch`."""

import os
import socket
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..distributed.sigterm import exit_at_stop_signals
from ..elastic.transport.addresses import Address
from . import doctor_gpu, this_machine
from .launch import count_processes, name_from
from .launch_config import check_for_accelerate, read_launch_config
from .node_paths import PortFlags, add_port_flags
from .node_processes import node_command

VERDICTS = ("These machines can train together.", "These machines cannot train together yet.")
_MEETING_SECONDS = 120


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check that the machines can train together and measure their link, or try a GPU",
        description="Run this on every machine, with the flags that you give to `accelerate launch`. "
        "For an open run, give --join instead, on one machine at a time. "
        "With --gpu it tries this machine's GPU: the kernels, training, checkpoints and the speed of a step.",
        usage="hf-detonation doctor [--timeout_seconds N] --config_file FILE --machine_rank RANK [launch flags]\n"
        "       hf-detonation doctor --join ADDRESS [--num_processes N] [--port N] [--announce HOST:PORT]\n"
        "       hf-detonation doctor --gpu [--device cpu]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--timeout_seconds",
        type=int,
        help=f"how long to wait for the other machines (default: {_MEETING_SECONDS}), "
        f"or with --gpu for all its parts (default: {doctor_gpu.DEFAULT_SECONDS})",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--join", metavar="ADDRESS", help="test this machine against the coordinator of an open run")
    form.add_argument("--gpu", action="store_true", help="try this machine's GPU, with no network, in five minutes")
    parser.add_argument("--device", choices=this_machine.DEVICES, help="cpu leaves any GPU alone")
    parser.add_argument("--config_file", metavar="FILE", help="the config that you give to `accelerate launch`")
    parser.set_defaults(run=run, passes_on_flags=True)


def run(arguments: Namespace) -> None:
    if arguments.timeout_seconds is None:
        arguments.timeout_seconds = doctor_gpu.DEFAULT_SECONDS if arguments.gpu else _MEETING_SECONDS
    if arguments.timeout_seconds < 1:
        raise ValueError(f"--timeout_seconds {arguments.timeout_seconds} is not allowed; choose at least 1.")
    if arguments.gpu:
        sys.exit(not _examine_gpu(arguments))
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif arguments.device:
        this_machine.count_gpus(arguments.device)
    if "RANK" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ:  # a launcher started this process
        from .doctor_checks import examine

        lines, healthy = examine(arguments.timeout_seconds)
        if os.environ.get("LOCAL_RANK", "0") == "0" or lines[-1].startswith("FAILED"):
            print("\n".join([*lines, "", VERDICTS[not healthy]]), flush=True)
        sys.exit(not healthy)

    wait = str(arguments.timeout_seconds)
    examination = ["--module", "hf_detonation.cli", "doctor", "--timeout_seconds", wait]
    config = None if arguments.config_file is None else read_launch_config(arguments.config_file)
    if arguments.join:
        sys.exit(not _examine_node(arguments, config, examination))
    if config is not None:
        check_for_accelerate(arguments.config_file)
        arguments.flags += ["--config_file", arguments.config_file]
    command = [sys.executable, "-m", "accelerate.commands.launch", *arguments.flags, "--rdzv_conf", f"timeout={wait}"]
    print(f"Waiting up to {wait} seconds for the other machines.", flush=True)
    ended = subprocess.run([*command, "--max_restarts", "0", *examination], capture_output=True, text=True)
    if any(verdict in ended.stdout for verdict in VERDICTS):
        print(ended.stdout, end="")
    else:
        print(_why_no_start(ended.stderr), "", VERDICTS[1], sep="\n")
    sys.exit(ended.returncode != 0)


def _examine_gpu(arguments: Namespace) -> bool:
    if arguments.flags:
        raise ValueError(f"--gpu starts its processes itself, so it takes no {' '.join(arguments.flags)}.")
    exit_at_stop_signals()  # so that the parts are ended too
    return doctor_gpu.examine(arguments.device or "cuda", arguments.timeout_seconds)


def _examine_node(arguments: Namespace, config: dict[str, Any] | None, examination: list[str]) -> bool:
    """The link to the coordinator, and then this machine's processes by themselves."""
    from .doctor_join import examine_link

    parser = ArgumentParser(prog="hf-detonation doctor --join ADDRESS", allow_abbrev=False)
    parser.add_argument("--num_processes", type=int)
    add_port_flags(parser)
    flags = parser.parse_args(arguments.flags)
    processes = count_processes(flags.num_processes)
    lines, healthy = examine_link(Address.parse(arguments.join), PortFlags.of(flags), name_from(socket.gethostname()))
    print("\n".join(lines), flush=True)
    if healthy:
        with tempfile.TemporaryDirectory() as folder:
            command, environment = node_command(processes, config, Path(folder))
            ended = subprocess.run([*command, *examination], capture_output=True, text=True, env=environment)
        found = [line for line in ended.stdout.splitlines() if line and line not in VERDICTS]
        print("\n".join(found) or _why_no_start(ended.stderr))
        healthy = ended.returncode == 0
    print("\nThis machine can join the run." if healthy else "\nThis machine cannot join the run yet.")
    return healthy


def _why_no_start(errors: str) -> str:
    cause = next((line for line in reversed(errors.splitlines()) if "rror" in line), "")
    if "EADDRINUSE" in errors:
        return (
            "FAILED  The port is in use on this machine. Give only one launcher --machine_rank 0; if so, choose "
            f"another --main_process_port on all.\n({cause})"
        )
    if any(kind in errors for kind in ("DistStoreError", "DistNetworkError", "RendezvousTimeoutError")):
        return (
            "FAILED  The machines did not meet. Start this on all of them, each with its own --machine_rank and the "
            "same --num_machines. --main_process_ip must be an address of machine 0 that the others can reach, and its "
            f"firewall must let --main_process_port in.\n({cause})"
        )
    return f"FAILED  The launcher did not start the checks. Mend what it reports:\n{errors[-3000:]}"
