"""`hf-detonation status`: how an open run and each of its nodes are doing."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from ..elastic.coordinator.paths import describe_rate, describe_trip
from ..elastic.coordinator.status import as_text, describe_event
from ..elastic.transport.addresses import Address
from .coordinate import DEFAULT_ADDRESS

_WATCH_SECONDS, _LATEST_EVENTS = 2, 10
_CLEAR = "\033[H\033[J"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))


def _size(nbytes: float) -> str:
    power = min(max(len(str(int(nbytes))) - 1, 0) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "Node": ("name", str),
    "Processes": ("processes", str),
    "Share": ("share", "{:.0%}".format),
    "Loss": ("loss", "{:#.4g}".format),
    "Tokens/s": ("tokens_per_second", "{:,.0f}".format),
    "Data": ("data_seconds", _duration),
    "Compute": ("compute_seconds", _duration),
    "Waiting": ("wait_seconds", _duration),
    "Sent": ("bytes_sent", _size),
    "Path": ("path", str),
    "Round trip": ("round_trip_seconds", describe_trip),
    "Rate": ("bytes_per_second", describe_rate),
    "Last heard": ("heard_seconds_ago", lambda seconds: f"{_duration(seconds)} ago"),
    "State": ("state", str),
}


def add_command(commands: Any) -> None:
    parser = commands.add_parser("status", help="show an open run's step, loss and nodes")
    parser.add_argument("address", nargs="?", default=DEFAULT_ADDRESS, help="the coordinator (default: %(default)s)")
    parser.add_argument("--watch", action="store_true", help=f"show it again every {_WATCH_SECONDS} seconds")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from ..elastic.transport.calls import Client, Unreachable

    client, show = Client(Address.parse(arguments.address)), json.dumps if arguments.json else describe
    if not arguments.watch:
        print(show(client.call("status")))
        return
    with suppress(KeyboardInterrupt):
        while True:
            try:
                print(_CLEAR * (sys.stdout.isatty() and not arguments.json) + show(client.call("status")), flush=True)
            except Unreachable as error:
                print(error, file=sys.stderr, flush=True)
            time.sleep(_WATCH_SECONDS)


def describe(status: dict[str, Any]) -> str:
    facts = [f"step {status['step']}" + (f" of {status['max_steps']}" if status["max_steps"] else "")]
    facts += [] if status["loss"] is None else [f"loss {status['loss']:.4g}"]
    if status["seconds_left"] is not None and status["state"] == "training":
        facts.append(f"{_duration(status['seconds_left'])} left")
    rows = [list(_COLUMNS)]
    rows += [
        ["-" if node[key] is None else as_text(text(node[key])) for key, text in _COLUMNS.values()]
        for node in status["nodes"]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), state])
        for name, *figures, state in rows
    ]
    lines = lines * (len(lines) > 1) + [_describe_outlier(node) for node in status["nodes"] if node["stands_out"]]
    lines += [as_text(status["relay_limit"])] if status["relay_limit"] else []
    lines += map(describe_event, status["events"][-_LATEST_EVENTS:])
    return "\n".join([as_text(f"{status['state'].capitalize()}: {', '.join(facts)}"), *lines])


def _describe_outlier(node: dict[str, Any]) -> str:
    return as_text(
        f"Node {node['name']} stands out: its loss is {node['loss']:.4g}, where the others have "
        f"{node['others_loss']:.4g} in the same steps. Check its data, its tokenizer and its hardware."
    )
