"""`hf-detonation doctor`: starts the examination on this machine's processes, through `accelerate launch`."""

import os
import subprocess
import sys
from argparse import Namespace
from typing import Any

VERDICTS = ("These machines can train together.", "These machines cannot train together yet.")


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check that the machines can train together, and measure their link",
        description="Run this on every machine, with the flags that you give to `accelerate launch`.",
        usage="hf-detonation doctor [--timeout_seconds N] --config_file FILE --machine_rank RANK [launch flags]",
        allow_abbrev=False,
    )
    parser.add_argument("--timeout_seconds", type=int, default=120, help="how long to wait for the other machines")
    parser.set_defaults(run=run, passes_on_flags=True)


def run(arguments: Namespace) -> None:
    if arguments.timeout_seconds < 1:
        raise ValueError(f"--timeout_seconds {arguments.timeout_seconds} is not allowed; choose at least 1.")
    if "RANK" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ:  # a launcher started this process
        from .doctor_checks import examine

        lines, healthy = examine(arguments.timeout_seconds)
        if os.environ.get("LOCAL_RANK", "0") == "0" or lines[-1].startswith("FAILED"):
            print("\n".join([*lines, "", VERDICTS[not healthy]]), flush=True)
        sys.exit(not healthy)

    wait = str(arguments.timeout_seconds)
    command = [sys.executable, "-m", "accelerate.commands.launch", *arguments.flags, "--rdzv_conf", f"timeout={wait}"]
    command += ["--max_restarts", "0", "--module", "hf_detonation.cli", "doctor", "--timeout_seconds", wait]
    print(f"Waiting up to {wait} seconds for the other machines.", flush=True)
    ended = subprocess.run(command, capture_output=True, text=True)
    if any(verdict in ended.stdout for verdict in VERDICTS):
        print(ended.stdout, end="")
    else:
        print(_why_no_start(ended.stderr), "", VERDICTS[1], sep="\n")
    sys.exit(ended.returncode != 0)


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
