"""A command such as `trl sft` starts a launcher of its own. Here it runs once in each of the node's processes already,
so that launcher only turns into the script."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .._upstream.classes import wrap_function
from .command import STORE
from .sharding_options import LAUNCH_CONFIG, environment_of_launch_config


def install() -> None:
    wrap_function("accelerate.commands.launch", "launch_command", _in_place_of_accelerate)
    wrap_function("torch.distributed.launcher.api", "launch_agent", _in_place_of_torchrun)
    if STORE in os.environ:
        wrap_function("torch.distributed.rendezvous", "_create_c10d_store", _in_the_launchers_store)


def _in_the_launchers_store(
    original: Callable[..., Any], host: str, port: int, rank: int, size: int, *rest: Any
) -> Any:
    """Only that one is served. A command may form its group several times, and must not find the last one's keys."""
    from torch.distributed import PrefixStore

    own_host, own_port, own_size = os.environ[STORE].split()
    if size != int(own_size):
        return original(host, port, rank, size, *rest)
    store = original(own_host, int(own_port), rank, size, *rest)
    return PrefixStore(f"group {store.add(f'groups of rank {rank}', 1)}", store)


def _in_place_of_accelerate(original: Callable[..., Any], args: Any) -> NoReturn:
    from accelerate.commands.config import default_config_file, load_config_from_file

    has_config = args.config_file or os.path.isfile(default_config_file)
    config = load_config_from_file(args.config_file).to_dict() if has_config else {}
    config |= {name: value for name, value in vars(args).items() if name in LAUNCH_CONFIG and value}
    config["parallelism_config"] = (config.get("parallelism_config") or {}) | {
        name: value for name, value in vars(args).items() if name.startswith("parallelism_config_") and value
    }
    os.environ.update(environment_of_launch_config(config))
    python = [] if args.no_python else [sys.executable, *["-m"] * bool(args.module)]
    _become([*python, args.training_script, *args.training_script_args])


def _in_place_of_torchrun(original: Callable[..., Any], config: Any, entrypoint: Any, args: Any, **unused: Any) -> Any:
    if not isinstance(entrypoint, str):
        raise ValueError("This script starts processes of its own for a function. Launch that function's script.")
    _become([entrypoint, *(each.replace("${local_rank}", os.environ["LOCAL_RANK"]) for each in args)])


def _become(command: Sequence[str]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os.execvp(command[0], list(command))
