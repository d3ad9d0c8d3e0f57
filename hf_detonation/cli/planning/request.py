"""Turns the flags of `plan` into the run that they describe. Each flag is used, refused, or named as unused."""

import math
import shlex
from argparse import Namespace
from typing import Any, NamedTuple

from ...config.settings import FORMAT_SETTINGS
from .gpus import read_gpus
from .nodes import FORM, MBIT, MOST_NODES, Node, read_node

_LAUNCHERS_TRIP_MS, _OPEN_TRIP_MS, _OPEN_MBIT, _OPEN_ROWS = 1.0, 50.0, 1000.0, 256
_SEQUENCE_LENGTH = 2048


class Request(NamedTuple):
    nodes: list[Node]
    is_open: bool
    rows: float
    """Of a step, over all nodes. In an open run they are whole."""
    sequence_length: int
    micro_batch_tokens: int
    step_seconds: float | None
    """The step with no link, if the user has measured it."""
    relay_bytes_per_second: float
    formats: dict[str, Any]
    """`memory` and `weight_bits`, where they are given. They hold for every row."""
    remarks: list[str]
    """What was assumed, and which flags were not used."""


def request_of(arguments: Namespace) -> Request:
    is_open = bool(arguments.open or arguments.node or arguments.coordinator_mbit_per_second)
    stated = _listed_nodes(arguments) if arguments.node else _equal_nodes(arguments, is_open)
    if arguments.mbit_per_second is None and not is_open:
        raise ValueError("The link is not known; give --mbit_per_second, which `hf-detonation doctor` measures.")
    assumed, remarks = list[str](), list[str]()

    def taken(flag: str, default: float, is_needed: bool, why_not: str) -> Any:
        given = getattr(arguments, flag)
        if given is None and is_needed:
            assumed.append(f"--{flag} {default:g}")
        if given is not None and not is_needed:
            remarks.append(f"--{flag} is not used, since {why_not}.")
        return default if given is None else given

    lacks_rate = any("up" not in own or "down" not in own for own in stated)
    lacks_trip = any("round_trip_seconds" not in own for own in stated)
    mbit = taken("mbit_per_second", _OPEN_MBIT, lacks_rate, "each node has its own rate")
    usual_trip = _OPEN_TRIP_MS if is_open else _LAUNCHERS_TRIP_MS
    trip = taken("round_trip_ms", usual_trip, lacks_trip, "each node has its own round trip")
    usual = {"up": MBIT * mbit, "down": MBIT * mbit, "round_trip_seconds": trip / 1000}
    nodes = [Node(**usual | {"host_gigabytes": arguments.host_memory_gb} | own) for own in stated]
    if arguments.host_memory_gb and all(own["gpu"] is None or "host_gigabytes" in own for own in stated):
        why_not = "no GPU is named" if nodes[0].gpu is None else "each node has its own"
        remarks.append(f"--host_memory_gb is not used, since {why_not}.")

    if (hosts := sum(node.has_coordinator for node in nodes)) > 1:
        raise ValueError(f"{hosts} nodes are said to have the coordinator; a run has one.")
    relays = sum(not node.is_reachable for node in nodes) > 1
    # A second node that is not reachable may also be one that joins.
    may_relay, why_not = not all(node.is_reachable for node in nodes), "no node is said to be behind NAT"
    if hosts:
        may_relay, why_not = False, "the coordinator shares a node's link"
    elif may_relay and not relays and arguments.coordinator_mbit_per_second:
        remarks.append("--coordinator_mbit_per_second counts only for a join, since no pair is relayed.")
    relay_mbit = taken("coordinator_mbit_per_second", _OPEN_MBIT, may_relay, why_not)

    has_gpus, counts_rows = nodes[0].gpu is not None, is_open or arguments.step_seconds is None
    needs_length = has_gpus or (is_open and arguments.tokens_per_step is not None)
    length = taken("sequence_length", _SEQUENCE_LENGTH, needs_length, "no GPU is named")
    micro_batch = taken("micro_batch_size", 1, has_gpus, "no GPU is named")
    rows = _rows(arguments, length, is_open)
    if arguments.step_seconds is None and not (has_gpus and (rows or is_open)):
        raise ValueError("The step's time is not known; give --gpu and --tokens_per_step, or --step_seconds.")
    if rows is None:
        rows = max(_OPEN_ROWS, micro_batch * sum(node.processes for node in nodes))
        assumed += [f"--global_batch_size {rows}"] * is_open
    elif not counts_rows:
        given = [flag for flag in ("tokens_per_step", "global_batch_size") if getattr(arguments, flag)]
        remarks += [f"--{flag} is not used, since --step_seconds gives the step's time." for flag in given]
    if assumed:
        remarks.insert(0, f"Assumed: {', '.join(assumed)}.")
    formats = {name: value for name in FORMAT_SETTINGS if (value := getattr(arguments, name)) is not None}
    if has_gpus and "memory" in formats:
        remarks.append(
            "With memory pinned, a node turns no gradient checkpointing on. Where it is named, the script must."
        )
    return Request(
        nodes, is_open, rows, length, length * micro_batch, arguments.step_seconds, MBIT * relay_mbit, formats, remarks
    )


def _rows(arguments: Namespace, length: int, is_open: bool) -> float | None:
    rows, tokens = arguments.global_batch_size, arguments.tokens_per_step
    if tokens is None:
        return rows
    if rows is not None and rows * length != tokens:
        raise ValueError(
            f"--global_batch_size {rows} makes {rows * length} tokens in rows of {length}, and --tokens_per_step is "
            f"{tokens}; leave one of them out."
        )
    return math.ceil(tokens / length) if is_open else tokens / length


def _listed_nodes(arguments: Namespace) -> list[dict[str, Any]]:
    for flag in ("gpu", "shard_size"):
        if getattr(arguments, flag) is not None:
            raise ValueError(f"--{flag} does not go with --node, which names a node's GPUs itself, as in {FORM}.")
    if arguments.device == "cpu":
        raise ValueError("--node names GPUs, so it does not go with --device cpu; leave one of them out.")
    nodes = [own for copies, own in map(read_node, arguments.node) for _ in range(copies)]
    if len(nodes) == 1:
        return nodes * (arguments.nodes or 1)
    if arguments.nodes not in (None, len(nodes)):
        raise ValueError(
            f"--nodes is {arguments.nodes}, and --node lists {len(nodes)}. Leave --nodes out, and write several equal "
            'ones as in --node "3 nodes of 8x H100".'
        )
    if len(nodes) > MOST_NODES:
        raise ValueError(f"--node lists {len(nodes)} nodes; give at most {MOST_NODES}.")
    return nodes


def _equal_nodes(arguments: Namespace, is_open: bool) -> list[dict[str, Any]]:
    names = arguments.gpu or []
    if len(names) > 1:
        listed = " ".join(f"--node {shlex.quote(name) if name.isprintable() else repr(name)}" for name in names)
        raise ValueError(f"--gpu is given {len(names)} times, but holds for all nodes. List the nodes as {listed}")
    if arguments.nodes is None:
        raise ValueError(f"The nodes are not known; give each as in --node {FORM}, or their number as --nodes.")
    if arguments.nodes == 1 and not is_open:
        raise ValueError("--nodes=1 leaves a launcher no link to plan for; give at least 2, or add --open.")
    if not names:
        return [{"name": "process", "gpu": None, "processes": arguments.shard_size or 1}] * arguments.nodes
    if arguments.device == "cpu":
        raise ValueError("--gpu does not go with --device cpu; leave one of them out.")
    try:
        name, gpu, count = read_gpus(names[0], f" A node's link goes into --node, as in {FORM}.")
    except ValueError as error:
        raise ValueError(f"--gpu {names[0]!r}: {error}") from None
    if count is not None and arguments.shard_size not in (None, count):
        raise ValueError(
            f"--gpu {names[0]!r} gives each machine {count} GPUs, and --shard_size gives it {arguments.shard_size}; "
            "leave one of the numbers out."
        )
    return [{"name": name, "gpu": gpu, "processes": count or arguments.shard_size or 1}] * arguments.nodes
