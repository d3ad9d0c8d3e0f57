"""Puts together what the nodes have measured of the paths between them, and words it."""

from collections.abc import Mapping, Sequence
from typing import Any

Path = Mapping[str, Any]
"""Whether it is `direct`, and as far as they are known its `round_trip_seconds` and `bytes_per_second`."""

# The relay counts as the limit if a relayed path is worse than the worst direct one by this factor.
_MARGIN = 1.25


def paths_between(nodes: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Path]]:
    """By the names of both ends. What a node has not measured itself is taken from the other end."""

    def told(node: Mapping[str, Any], other: Mapping[str, Any]) -> Path:
        return (node.get("paths") or {}).get("to", {}).get(other.get("launch"), {})

    def joined(own: Path, theirs: Path) -> Path:
        return {**theirs, **own} if not own or own["direct"] == theirs.get("direct") else own

    return {
        node["name"]: {other["name"]: path for other in nodes if (path := joined(told(node, other), told(other, node)))}
        for node in nodes
    }


def summary_of(paths: Mapping[str, Path]) -> dict[str, Any]:
    """One node's paths in a few figures. A step waits for its slowest path, so they are the worst."""
    relayed = [name for name, path in paths.items() if not path["direct"]]
    kind = "direct" if not relayed else "relayed" if len(relayed) == len(paths) else "partly relayed"
    return {"path": kind if paths else None, "relayed_to": relayed} | _worst(list(paths.values()))


def relay_limit(paths: Mapping[str, Mapping[str, Path]], ports: Mapping[str, int | None]) -> str | None:
    """If the relay is what limits these nodes, a sentence that says so, and which port would lift it."""
    every = [(name, other, path) for name, own in paths.items() for other, path in own.items()]
    relayed, direct = ([each for each in every if each[2]["direct"] is kind] for kind in (False, True))
    theirs, others = _worst([path for *_, path in relayed]), _worst([path for *_, path in direct])
    is_slower = _exceeds(others["bytes_per_second"], theirs["bytes_per_second"])
    is_longer = _exceeds(theirs["round_trip_seconds"], others["round_trip_seconds"])
    if not relayed or (direct and not is_slower and not is_longer):
        return None
    ends = [name for *pair, _ in relayed for name in pair if ports.get(name)]
    way_out = ""
    if ends:
        port = ports[name := max(ends, key=ends.count)]
        way_out = (
            f" To make its paths direct, let TCP port {port} of node {name} be reached from outside. If its outside "
            f"address differs, or it dials through a tunnel, launch it with --port {port} --announce HOST:PORT."
        )
    return f"The relay through the coordinator is the limit: {describe_figures(theirs)}.{way_out}"


def describe_path(path: Path) -> str:
    return f"{'direct' if path['direct'] else 'relayed'}, {describe_figures(path)}"


def describe_figures(path: Path) -> str:
    trip, rate = path.get("round_trip_seconds"), path.get("bytes_per_second")
    known = [f"{describe_trip(trip)} per round trip"] if trip is not None else []
    return ", ".join([*known, describe_rate(rate) if rate else "a rate too low to measure"])


def describe_trip(seconds: float) -> str:
    return f"{1000 * seconds:.{1 if seconds < 0.01 else 0}f} ms"


def describe_rate(bytes_per_second: float) -> str:
    mbit = 8e-6 * bytes_per_second
    return f"{mbit:,.{2 if mbit < 1 else 1 if mbit < 10 else 0}f} Mbit/s"


def _worst(paths: Sequence[Path]) -> dict[str, Any]:
    return {
        name: pick((path[name] for path in paths if name in path), default=None)
        for name, pick in (("round_trip_seconds", max), ("bytes_per_second", min))
    }


def _exceeds(value: float | None, other: float | None) -> bool:
    return value is not None and other is not None and value > _MARGIN * other
