"""`hf-detonation demo --open`: the commands of an open run, with two unequal nodes on this machine."""

import tempfile
import time
from pathlib import Path

from . import this_machine

# Each node's processes, and the seconds that it sleeps for each row. A node of two processes would need two GPUs.
ON_CPU = {"slow-pair": (2, 0.02), "fast-single": (1, 0.0)}
ON_GPUS = {"slow": (1, 0.02), "fast": (1, 0.0)}
_STATUS_SECONDS = 15


def run(steps: int, gpus: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        nodes = {
            name: this_machine.Node(processes, (str(steps), str(Path(folder, name)), str(sleep)))
            for name, (processes, sleep) in (ON_GPUS if gpus else ON_CPU).items()
        }
        with this_machine.open_run(nodes, gpus, f"{__package__}.demo_open_training") as started:
            while running := [node for node in started.nodes if node.poll() is None]:
                deadline = time.monotonic() + _STATUS_SECONDS
                while time.monotonic() < deadline and any(node.poll() is None for node in running):
                    time.sleep(0.2)
                started.show_status()
                if any(node.returncode for node in started.nodes):
                    raise SystemExit("The training failed; its error is above.")
        models = {Path(folder, name, "model.safetensors").read_bytes() for name in nodes}
    print(f"\nEach node has saved the model to its own folder. Identical: {'yes' if len(models) == 1 else 'NO'}")
