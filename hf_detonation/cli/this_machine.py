"""Runs of several nodes on this machine alone, for the demo and the doctor. Nothing listens beyond the loopback."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ..distributed import network
from .node_processes import node_command

DEVICES = ("cuda", "cpu")
_COMMAND = (sys.executable, "-m", "hf_detonation.cli")
# A cluster, or a user's shell, may have set these for a real run.
_OF_OTHER_RUNS = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|HF_DETONATION_\w+|SLURM_\w*(NODES|TASKS)")


def count_gpus(device: str | None) -> int:
    """How many to use for a `--device`. Without one, all that there are, unless the environment asks for the CPU."""
    if device == "cpu":
        return 0
    import torch

    from ..distributed.gpu_driver import check_gpu_is_usable, environment_asks_for_cpu

    check_gpu_is_usable()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() and not environment_asks_for_cpu() else 0
    if device == "cuda" and not gpus:
        cause = "CUDA_VISIBLE_DEVICES or ACCELERATE_USE_CPU hides any GPU" if environment_asks_for_cpu() else None
        raise ValueError(f"{cause or 'This machine has no GPU'}. To run on the CPU, pass --device cpu.")
    return gpus


def own_environment(use_gpus: bool) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _OF_OTHER_RUNS.fullmatch(name)}
    hidden = {} if use_gpus else {"CUDA_VISIBLE_DEVICES": ""}
    local = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), network.loopback())
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return {"OMP_NUM_THREADS": "1"} | kept | hidden | local | offline


def share_gpus_under_nccl() -> None:
    """In a launched process. NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    import torch

    if 0 < torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        os.environ.update(NCCL_HOSTID=f"process-{os.environ['LOCAL_RANK']}", NCCL_IB_DISABLE="1")


def launch(processes: int, gpus: int, module: str, *flags: str) -> bool:
    """Runs a module under `accelerate launch`, and says whether it has succeeded."""
    with tempfile.TemporaryDirectory() as folder:
        command, _ = node_command(processes, None, Path(folder))
        ended = subprocess.run([*command, "--module", module, *flags], env=own_environment(gpus > 0), check=False)
    return ended.returncode == 0


class Node(NamedTuple):
    processes: int
    flags: Sequence[str]


class OpenRun(NamedTuple):
    address: str
    nodes: list["subprocess.Popen[str]"]
    environment: dict[str, str]

    def show_status(self) -> None:
        _start(["status", self.address], self.environment).wait()


@contextmanager
def open_run(nodes: Mapping[str, Node], gpus: int, module: str) -> Iterator[OpenRun]:
    """Starts a coordinator and the named nodes, and ends them with the context. The nodes take the GPUs in turn."""
    environment = own_environment(gpus > 0) | {"HF_DETONATION_KEY": secrets.token_hex(16)}
    visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    with ExitStack() as stack:

        def start(words: list[str], changes: dict[str, str], output: int | None = None) -> "subprocess.Popen[str]":
            process = stack.enter_context(_start(words, environment | changes, output))
            stack.callback(process.terminate)
            return process

        coordinator = start(["coordinate", "--bind", "127.0.0.1:0"], {}, subprocess.PIPE)
        if not (found := re.search(r"127\.0\.0\.1:\d+", coordinator.stdout.readline())):  # type: ignore[union-attr]
            raise SystemExit("The coordinator did not start; its error is above.")
        started = []
        for number, (name, node) in enumerate(nodes.items()):
            words = ["launch", "--join", found[0], "--start_nodes", str(len(nodes)), "--name", name]
            words += ["--num_processes", str(node.processes), "-m", module, *node.flags]
            started.append(start(words, {"CUDA_VISIBLE_DEVICES": visible[number % gpus]} if gpus else {}))
        yield OpenRun(found[0], started, environment)


def _start(words: list[str], environment: dict[str, str], output: int | None = None) -> "subprocess.Popen[str]":
    print(f"$ hf-detonation {' '.join(words)}", flush=True)
    return subprocess.Popen([*_COMMAND, *words], stdout=output, text=True, env=environment)
