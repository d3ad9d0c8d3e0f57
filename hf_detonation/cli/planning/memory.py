"""How a node fits itself, as it would in a run, and what that costs in time."""

import math
from collections.abc import Mapping
from typing import Any

from ...config.memory_choices import MEMORY_CHOICES
from ...fitting.choosing import BUS_BYTES_PER_SECOND, USABLE, Fit, Options, Room, fit_of, momentum_seconds
from ...fitting.needs import Job, Need, weights_of
from ...fsdp.uploads import SHARE_OF_SPARE
from .nodes import Node

# What Python, torch and the driver take of the host's memory in each process.
_PROCESS_BYTES = 2e9
# Under offload, a GPU's share of its host clips and steps so many weights in a second: 8 cores at 2 ns for each.
_HOST_ENTRIES_PER_SECOND = 4e9
HOST_OPERATIONS_PER_SECOND = 0.5e12
"""Of Muon's products on those cores."""


def device_room(node: Node) -> float:
    return USABLE * node.gpu.gigabytes * 2**30 if node.gpu else 0


def room_of(node: Node) -> Room:
    assert node.gpu is not None
    host = math.inf if node.host_gigabytes is None else node.host_gigabytes * 2**30 / node.processes - _PROCESS_BYTES
    return Room(device_room(node), USABLE * host)


def least_host_gigabytes(fit: Fit, node: Node) -> float:
    """Give the host's memory with which `room_of` has room for `fit`."""
    return node.processes * (fit.need.host / USABLE + _PROCESS_BYTES) / 2**30


def fit_on(node: Node, job: Job, settings: Mapping[str, Any]) -> Fit:
    """Without a GPU, only what the method keeps is counted, and everything fits."""
    pinned = MEMORY_CHOICES.get(settings["memory"])
    if node.gpu is None:
        choice = pinned or MEMORY_CHOICES["fp32"]
        return Fit(choice, False, Need(job.sizes.total_bytes(choice, job.passes.is_narrow)), True)
    return fit_of([job], room_of(node), Options() if pinned is None else Options([pinned]))


def kept_bytes(job: Job, fit: Fit, room: float) -> float:
    """Give what copies of offloaded weights take of a GPU's `room`, beside what `fit` needs."""
    return fit.choice.offloads * max(min(_gathered_bytes(job), SHARE_OF_SPARE * (room - fit.need.device)), 0)


def uploaded_bytes(job: Job, fit: Fit, room: float) -> float:
    """Give what goes to the GPU in a step, under offload.

    A weight with a copy comes once, if it is trained. The others come for each pass, and with each backward pass but
    the first comes the gradient's sum so far.
    """
    weights, parts = weights_of(job, fit.choice).host, max(job.passes.per_step, 1)
    kept = kept_bytes(job, fit, room) / max(_gathered_bytes(job), 1)
    # The table and the head stay gathered for the backward pass. The table is the first to get a copy.
    table, outside = (job.weight_width * each / job.shard_size for each in (job.model.table, job.model.outside))
    forward = (1 - kept) * weights
    backward = max(forward - outside + min(table, kept * weights), 0)
    passing = parts * (forward + backward) + (parts - 1) * job.sizes.gradient_bytes(fit.choice)
    return fit.choice.offloads * (passing + kept * job.sizes.weight_bytes)


def bus_seconds(job: Job, fit: Fit, room: float) -> float:
    """Give the time of a micro-batch on the busier way of the bus. The CPU's step hides the making of the copies."""
    early = kept_bytes(job, fit, room) / max(_gathered_bytes(job), 1) * job.sizes.weight_bytes
    upward = (uploaded_bytes(job, fit, room) - early) / max(job.passes.per_step, 1)
    return max(upward, fit.choice.offloads * job.sizes.gradient_bytes(fit.choice)) / BUS_BYTES_PER_SECOND


def _gathered_bytes(job: Job) -> float:
    return weights_of(job, MEMORY_CHOICES["offload"]).host * min(job.passes.width / job.weight_width, 1)


def stepping_seconds(job: Job, fit: Fit) -> float:
    """Give what the choice adds to the optimizer's step."""
    return momentum_seconds(job, fit.choice) + fit.choice.offloads * job.sizes.entries / _HOST_ENTRIES_PER_SECOND
