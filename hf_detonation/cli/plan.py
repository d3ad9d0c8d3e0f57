"""`hf-detonation plan`: what each method would cost on your cluster, before you rent it or load any weights."""

import json
from argparse import SUPPRESS, Namespace
from contextlib import suppress
from typing import Any

from ..config.settings import SETTING_NAMES, check_settings
from ..config.validation import check_number, check_whole
from .planning.gpus import count_in, gpu_named
from .planning.losses import TASKS

_SETTINGS = [name for name in SETTING_NAMES if name not in ("timeout_seconds", "betas")]


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="predict each method's step time, memory, disk and loss",
        description="`hf-detonation doctor` measures the link, and prints these flags for it. Settings such as "
        "--method, --topk, --delay or --sync_every add a row of your own.",
    )
    add = parser.add_argument
    add("model", help="a name on the Hub, a folder or a config file; no weights are loaded")
    add("--nodes", type=int, required=True, help="machines, each one replica")
    add("--shard_size", type=int, help="processes on each machine; by default the count in --gpu, or 1")
    add("--mbit_per_second", type=float, required=True, help="what each machine can send")
    add("--round_trip_ms", type=float, default=1.0, help="as ping shows it")
    add("--gpu", help='such as H100, "A100 40GB" or "8x H100"')
    add("--tokens_per_step", type=int, help="over all machines; with --gpu, this gives the step's time")
    add("--step_seconds", type=float, help="or give that: an optimizer step of one machine alone, with AdamW")
    add("--sequence_length", type=int, default=2048, help="the tokens of a row")
    add("--micro_batch_size", type=int, default=1, help="the rows that a process takes at once")
    add("--task", choices=TASKS, help="whose measured losses count; by default pretraining, or lora with --lora_r")
    add("--learning_rate", type=float, help="the one that you use with AdamW")
    add("--device", choices=["cpu", "cuda"], help="what the machines train on; by default what this one has")
    add("--lora_r", type=int, default=0, help="train a LoRA adapter of this rank on all linear layers")
    add("--trust_remote_code", action="store_true", help="run code that comes with the model")
    for name in _SETTINGS:
        add(f"--{name}", type=_value, help=SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    count = None if arguments.gpu is None else count_in(arguments.gpu)
    if arguments.shard_size is None:
        arguments.shard_size = 1 if count is None else count
    if count not in (None, arguments.shard_size):
        raise ValueError(
            f"--gpu {arguments.gpu!r} gives each machine {count} GPUs, and --shard_size gives it "
            f"{arguments.shard_size}; leave one of the numbers out."
        )
    wholes = {
        "nodes": 2,
        "shard_size": 1,
        "lora_r": 0,
        "tokens_per_step": 1,
        "sequence_length": 1,
        "micro_batch_size": 1,
    }
    for name, value in vars(arguments).items():
        if value is not None and name in wholes:
            check_whole(f"--{name}", value, wholes[name])
        if value is not None and name in ("step_seconds", "mbit_per_second", "round_trip_ms", "learning_rate"):
            check_number(f"--{name}", value, positive=name != "round_trip_ms")
    if arguments.step_seconds is None and None in (arguments.gpu, arguments.tokens_per_step):
        raise ValueError("The step's time is not known; give --gpu and --tokens_per_step, or --step_seconds.")
    if arguments.gpu is not None and arguments.device == "cpu":
        raise ValueError("--gpu does not go with --device cpu; leave one of them out.")
    own = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    check_settings(own)
    gpu = None if arguments.gpu is None else gpu_named(arguments.gpu)
    from .planning.advice import Advice

    print(Advice(arguments, gpu, own))


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text.lower())
    with suppress(ValueError):
        return float(text)
    return text
