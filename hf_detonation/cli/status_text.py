"""An open run's status in words and columns."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ..elastic.coordinator.paths import describe_rate, describe_trip
from ..elastic.coordinator.status import as_text, describe_event

_LATEST_EVENTS = 10


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))


def _size(nbytes: float) -> str:
    power = min(max(len(str(int(nbytes))) - 1, 0) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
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


def describe(status: dict[str, Any]) -> str:
    rows = [list(COLUMNS), *([cell(node, title) for title in COLUMNS] for node in status["nodes"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), state])
        for name, *figures, state in rows
    ]
    events = map(describe_event, status["events"][-_LATEST_EVENTS:])
    return "\n".join([headline(status), *lines * (len(lines) > 1), *remarks(status), *events])


def headline(status: dict[str, Any]) -> str:
    facts = [f"step {status['step']}" + (f" of {status['max_steps']}" if status["max_steps"] else "")]
    facts += [] if status["loss"] is None else [f"loss {status['loss']:.4g}"]
    if status["seconds_left"] is not None and status["state"] == "training":
        facts.append(f"{_duration(status['seconds_left'])} left")
    return as_text(f"{status['state'].capitalize()}: {', '.join(facts)}")


def cell(node: dict[str, Any], title: str) -> str:
    key, text = COLUMNS[title]
    return "-" if node[key] is None else as_text(text(node[key]))


def remarks(status: dict[str, Any]) -> list[str]:
    """What the user should act on."""
    outliers = [_describe_outlier(node) for node in status["nodes"] if node["stands_out"]]
    return outliers + ([as_text(status["relay_limit"])] if status["relay_limit"] else [])


def _describe_outlier(node: dict[str, Any]) -> str:
    return as_text(
        f"Node {node['name']} stands out: its loss is {node['loss']:.4g}, where the others have "
        f"{node['others_loss']:.4g} in the same steps. Check its data, its tokenizer and its hardware."
    )
