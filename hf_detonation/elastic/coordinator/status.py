"""One view of an open run, from what its nodes have reported."""

from collections.abc import Mapping
from typing import Any

from . import paths
from .node_losses import compare_losses

OF_NODE = ("share", "tokens_per_second", "data_seconds", "compute_seconds", "wait_seconds", "bytes_sent")
_OF_RUN = ("max_steps", "seconds_left")
_OF_MEMBER = ("name", "processes", "state", "heard_seconds_ago", "step")
_OF_EVENT = ("event", "name", "step", "cause", "seconds", "rows")


def describe_run(state: str, nodes: list[dict[str, Any]], events: list[dict[str, Any]]) -> dict[str, Any]:
    """What `hf-detonation status --json` prints. A figure that is not known yet is `None`."""
    newest = max(nodes, key=lambda node: node.get("step", 0), default={})
    losses = [(node["loss"], node["share"]) for node in nodes if node.get("loss") is not None and node["share"]]
    loss = sum(own * share for own, share in losses) / sum(share for _, share in losses) if losses else None
    compared = compare_losses([node.get("losses") or [] for node in nodes])
    between = paths.paths_between([node for node in nodes if node.get("launch")])
    ports = {node["name"]: (node.get("paths") or {}).get("port") for node in nodes}
    described = [
        _describe_node(node) | own._asdict() | paths.summary_of(between.get(node["name"], {}))
        for node, own in zip(nodes, compared, strict=True)
    ]
    return (
        {"state": state, "step": newest.get("step", 0), "loss": loss}
        | {name: newest.get(name) for name in _OF_RUN}
        | {"nodes": [own | {"port": ports[own["name"]]} for own in described]}
        | {"relay_limit": paths.relay_limit(between, ports) if state in ("starting", "training") else None}
        | {"events": [{name: event[name] for name in _OF_EVENT} for event in events]}
    )


def describe_event(event: Mapping[str, Any]) -> str:
    """An arrival or a departure."""
    rows = "its part of a step" if event["rows"] is None else f"{event['rows']} rows"
    return as_text(
        f"Node {event['name']} {event['event']} after step {event['step']}: {event['cause']}. "
        f"That cost {event['seconds']:.1f} s and {rows}."
    )


def as_text(text: str) -> str:
    """What a node has sent is spelt out wherever a terminal would take it for a command, or for a new line."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def _describe_node(node: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: node.get(name) for name in (*_OF_MEMBER, *OF_NODE)}
    if node.get("resting") and own["state"] == "training":
        own["state"] = f"gets no rows: {node['resting']}"
    return own
