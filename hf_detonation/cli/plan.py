"""`hf-detonation plan`: what each method would cost on your cluster, before you load any weights."""

import math
from argparse import Namespace
from typing import Any

from ..config.validation import check_number, check_whole

# Plain AdamW, and then in the order of their pretraining losses in docs/results.md. The first that is fast enough wins.
CANDIDATES: list[dict[str, Any]] = [
    {"method": "dense"},
    {"method": "adaptive_demo"},
    {"method": "adaptive_demo", "delay": 1},
    {"method": "streaming_diloco"},
    {"method": "diloco"},
    {"method": "sparseloco"},
    {"method": "sparseloco", "delay": 5},
    {"method": "demo", "replicator": "random"},
]
FAST_ENOUGH = 1.15


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="predict each method's bytes, memory and step time",
        description="`hf-detonation doctor` measures the link, and prints these flags for it.",
    )
    add = parser.add_argument
    add("model", help="a name on the Hub, a folder or a config file; no weights are loaded")
    add("--nodes", type=int, required=True, help="machines, each one replica")
    add("--shard_size", type=int, default=1, help="processes on each machine")
    add("--step_seconds", type=float, required=True, help="an optimizer step of one machine alone, with AdamW")
    add("--mbit_per_second", type=float, required=True, help="what each machine can send")
    add("--round_trip_ms", type=float, default=1.0, help="as ping shows it")
    add("--device", choices=["cpu", "cuda"], help="what the machines train on; by default what this one has")
    add("--lora_r", type=int, default=0, help="train a LoRA adapter of this rank on all linear layers")
    add("--trust_remote_code", action="store_true", help="run code that comes with the model")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    for name, least in (("nodes", 2), ("shard_size", 1), ("lora_r", 0)):
        check_whole(f"--{name}", getattr(arguments, name), least)
    for name in ("step_seconds", "mbit_per_second", "round_trip_ms"):
        check_number(f"--{name}", getattr(arguments, name), positive=name != "round_trip_ms")
    from . import costs
    from .shapes import trainable_shapes

    name, shapes = trainable_shapes(arguments.model, arguments.lora_r, arguments.trust_remote_code)
    link = 1e6 * arguments.mbit_per_second, arguments.round_trip_ms / 1000
    cluster = costs.Cluster(arguments.nodes, arguments.shard_size, arguments.step_seconds, *link)
    works, origin = _works(arguments.device, arguments.nodes)
    found = [costs.cost_of(shapes, each, cluster, work) for each, work in zip(CANDIDATES, works, strict=True)]

    millions = sum(map(math.prod, shapes)) / 1e6
    print(f"{name}, {millions:,.1f}M trainable parameters, on {cluster.nodes} nodes x {cluster.shard_size} shards\n")
    print(f"{'Settings':<34}{'MB per step':>12}{'Memory, GB':>12}{'Step, s':>10}{'Over no link':>14}")
    for settings, cost in zip(CANDIDATES, found, strict=True):
        label, over = _flags(settings).removeprefix("--method "), cost.step_seconds / cluster.step_seconds
        figures = f"{cost.bytes_per_step / 1e6:>12.4g}{cost.memory_bytes / 1e9:>12.3g}{cost.step_seconds:>10.4g}"
        print(f"{label:<34}{figures}{over:>13.2f}x")
    print("\nBytes are what a node sends. Memory is a process's, without activations, frozen weights and the block")
    print(f"that FSDP has gathered. {origin}\n")

    enough = FAST_ENOUGH * max(cluster.step_seconds, min(cost.step_seconds for cost in found) / FAST_ENOUGH)
    best, cost = next(pair for pair in zip(CANDIDATES, found, strict=True) if pair[1].step_seconds <= enough * 1.000001)
    if cost.step_seconds > FAST_ENOUGH * cluster.step_seconds * 1.000001:
        print("No method hides this link. Longer steps would: raise gradient_accumulation_steps, or sync_every.")
    if best not in CANDIDATES[:3]:
        print("In short pretraining runs, the measured rows below the third ended 7% or more above AdamW's loss.")
        print("`--method muon_demo` ended below it with an eighth of the default's bytes, but its arithmetic is not")
        print("modelled here. docs/results.md has each method's loss and learning rate.")
    print(f"Choose    DetonationConfig({', '.join(f'{name}={value!r}' for name, value in best.items())})")
    print(f"As flags  {_flags(best)}")


def _flags(settings: dict[str, Any]) -> str:
    return " ".join(f"--{name} {value}" for name, value in settings.items())


def _works(kind: str | None, nodes: int) -> tuple[list[Any], str]:
    """What compression costs under each candidate, and where those figures come from."""
    import torch

    from ..compression import determinism
    from ..compression.kernels import choose_kernel
    from ..distributed.channel import Channel
    from . import costs

    device = torch.device(kind or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        return [costs.Work()] * len(CANDIDATES), "Compression is left out: run this on a GPU to have it timed."
    kernel = choose_kernel(device, Channel(None, ""))
    with determinism.threads(1):
        works = [costs.measure_work(settings, nodes, kernel, device) for settings in CANDIDATES]
    where = "one core of this CPU; for GPUs, pass --device cuda" if device.type == "cpu" else "this GPU"
    return works, f"Compression was timed on {where}."
