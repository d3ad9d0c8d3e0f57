"""`hf-detonation demo --open`: the commands of an open run, with two unequal nodes on this machine."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from .extras import require_open

# Each node's processes, and the seconds that it sleeps for each row.
NODES = {"slow-pair": (2, 0.02), "fast-single": (1, 0.0)}
_COMMAND = (sys.executable, "-m", "hf_detonation.cli")
_STATUS_SECONDS = 15


def run(steps: int) -> None:
    require_open()
    changes = {"HF_DETONATION_KEY": secrets.token_hex(16), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"} | changes
    environment.setdefault("OMP_NUM_THREADS", "1")

    def start(*words: str, output: int | None = None) -> "subprocess.Popen[str]":
        print(f"$ hf-detonation {' '.join(words)}", flush=True)
        process = stack.enter_context(subprocess.Popen([*_COMMAND, *words], stdout=output, text=True, env=environment))
        stack.callback(process.terminate)
        return process

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        coordinator = start("coordinate", "--bind", "127.0.0.1:0", output=subprocess.PIPE)
        if not (found := re.search(r"127\.0\.0\.1:\d+", coordinator.stdout.readline())):  # type: ignore[union-attr]
            raise SystemExit("The coordinator did not start; its error is above.")
        nodes = [
            start(
                *("launch", "--join", found[0], "--start_nodes", str(len(NODES)), "--name", name),
                *("--num_processes", str(processes), "-m", f"{__package__}.demo_open_training"),
                *(str(steps), str(Path(folder, name)), str(sleep)),
            )
            for name, (processes, sleep) in NODES.items()
        ]
        while running := [node for node in nodes if node.poll() is None]:
            deadline = time.monotonic() + _STATUS_SECONDS
            while time.monotonic() < deadline and any(node.poll() is None for node in running):
                time.sleep(0.2)
            start("status", found[0]).wait()
            if any(node.returncode for node in nodes):
                raise SystemExit("The training failed; its error is above.")
        models = {Path(folder, name, "model.safetensors").read_bytes() for name in NODES}
    print(f"\nEach node has saved the model to its own folder. Identical: {'yes' if len(models) == 1 else 'NO'}")
