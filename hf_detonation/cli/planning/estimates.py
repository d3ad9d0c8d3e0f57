"""Estimates one choice of settings on the user's nodes: how each fits, its share of the rows, and the step."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ...compression import determinism
from ...compression.kernels import choose_kernel
from ...fitting.activations import measured
from ...fitting.choosing import Fit
from ...fitting.needs import Activations, Job, Passes
from ...fitting.payloads import Layout
from ...fitting.shapes import Model
from ...fitting.state_sizes import sizes_under
from . import gpus, memory, pace
from .costs import Cluster, Cost, cost_of
from .nodes import Node
from .open_costs import BESIDE_EXCHANGE_SECONDS, Network, OpenCost, join_seconds, open_cost_of
from .request import Request
from .timing import Work, measure_work


class Estimate(NamedTuple):
    settings: dict[str, Any]
    cost: Cost | OpenCost
    disk_bytes: int
    no_link_seconds: float
    """With no settings, so that a method pays for the slower way in which its nodes may have to fit."""
    is_timed: bool
    """False if Muon's arithmetic is not known."""
    fits: list[Fit]
    """By node, as the rest."""
    shares: Sequence[float]
    join_seconds: list[float]
    """Empty under a launcher."""
    kept_bytes: list[float]
    """What copies of offloaded weights take of the room that its fit leaves."""

    @property
    def fits_all(self) -> bool:
        return all(each.fits for each in self.fits)

    @property
    def over_no_link(self) -> float:
        return self.cost.step_seconds / self.no_link_seconds


class Estimator:
    def __init__(self, model: Model, request: Request, device: str | None) -> None:
        self.model, self.request = model, request
        self.network = Network(request.nodes, request.relay_bytes_per_second)
        self.device = torch.device(device or ("cuda" if request.nodes[0].gpu or torch.cuda.is_available() else "cpu"))
        can_time = self.device.type == "cpu" or torch.cuda.is_available()
        self.kernel = choose_kernel(self.device) if can_time else None
        self._activations: dict[int, Mapping[bool, Activations]] = {}
        self.usual_fits, jobs = self._fits({})
        """Those of a run with no settings."""
        self.no_link_seconds = max(self._split(self.usual_fits, jobs)[1])
        """From the GPUs' names or measured speeds, whatever the user says that a step takes."""
        self._scale = 1.0 if request.step_seconds is None else request.step_seconds / self.no_link_seconds

    def estimate(self, given: dict[str, Any]) -> Estimate:
        model, request, nodes = self.model, self.request, self.request.nodes
        settings, work = model.settings_for(given | request.formats), Work()
        if self.kernel is not None:
            with determinism.threads(1):
                work = measure_work(given | {"topk": settings.get("topk")}, len(nodes), self.kernel, self.device)

        fits, jobs = self._fits(given)

        def work_on(node: Node) -> Work:
            if node.gpu and fits[nodes.index(node)].choice.offloads:
                return work._replace(muon=1 / memory.HOST_OPERATIONS_PER_SECOND)
            return work._replace(muon=gpus.seconds_for(1, node.gpu)) if node.gpu else work

        shares, seconds = self._split(fits, jobs)
        seconds = [self._scale * own for own in seconds]
        (first, *_), joins = nodes, {}
        cost: Cost | OpenCost
        if request.is_open:
            busy = set(zip(nodes, seconds, strict=True))
            alone = max(pace.own_seconds(model, settings, node.processes, own, work_on(node)) for node, own in busy)
            cost = open_cost_of(model, settings, self.network, alone + BESIDE_EXCHANGE_SECONDS * (len(nodes) > 1), work)
            joins = {node: join_seconds(jobs[0].sizes.shared_bytes, cost, self.network, node) for node in set(nodes)}
        else:
            cluster = Cluster(len(nodes), first.processes, seconds[0], 8 * first.up, first.round_trip_seconds)
            cost = cost_of(model, given, cluster, work_on(first))
        is_timed = work_on(first).muon is not None or settings["update"] != "muon"
        disk = max(job.sizes.disk_bytes(fit.choice, is_narrow=True) for job, fit in zip(jobs, fits, strict=True))
        by_node = [joins[node] for node in nodes if joins]
        kept = list(map(memory.kept_bytes, jobs, fits, map(memory.device_room, nodes)))
        return Estimate(given, cost, disk, self._scale * self.no_link_seconds, is_timed, fits, shares, by_node, kept)

    def _fits(self, given: dict[str, Any]) -> tuple[list[Fit], list[Job]]:
        """Give them by node. As in a run, a node chooses before it knows its share of the rows."""
        model, request, nodes = self.model, self.request, self.request.nodes
        settings, tokens = model.settings_for(given | request.formats), request.micro_batch_tokens
        per_step = request.rows * request.sequence_length / tokens / sum(node.processes for node in nodes)

        @cache
        def job_of(shards: int) -> Job:
            sizes = sizes_under(model, settings, Layout(len(nodes), shards, not request.is_open))
            job = Job(model, sizes, shards, Passes(tokens, request.sequence_length, per_step))
            if job.weight_bits not in self._activations:
                self._activations[job.weight_bits] = measured(job, None).activations if nodes[0].gpu else {}
            return job._replace(activations=self._activations[job.weight_bits])

        fits = {node: memory.fit_on(node, job_of(node.processes), settings) for node in set(nodes)}
        return [fits[node] for node in nodes], [job_of(node.processes) for node in nodes]

    def _split(self, fits: Sequence[Fit], jobs: Sequence[Job]) -> tuple[Sequence[float], list[float]]:
        """Give each node's rows of a step, and its seconds for them with AdamW's step on its GPUs."""
        request, sizes = self.request, [node.processes for node in self.request.nodes]
        speeds = list(map(self._rows_per_second, request.nodes, fits, jobs))
        shares: Sequence[float] = [request.rows / len(sizes)] * len(sizes)
        seconds = [shares[0] / speeds[0]] * len(sizes)
        if request.is_open:
            from ...trainer.batches import row_shares  # which brings in the Trainer, and takes a while

            rows = int(request.rows)
            shares = whole = row_shares.split_rows(rows, row_shares.useful_speeds(rows, speeds, sizes), sizes)
            seconds = [row_shares.split_seconds([a], [b], [c]) for a, b, c in zip(whole, speeds, sizes, strict=True)]
        is_estimated = [node.gpu is not None and node.tokens_per_second is None for node in request.nodes]
        stepping = map(memory.stepping_seconds, jobs, fits)
        return shares, [own + more * counts for own, more, counts in zip(seconds, stepping, is_estimated, strict=True)]

    def _rows_per_second(self, node: Node, fit: Fit, job: Job) -> float:
        length, tokens = self.request.sequence_length, self.request.micro_batch_tokens
        if node.tokens_per_second is not None:
            return node.tokens_per_second / length
        if node.gpu is None:  # all nodes are then alike, and the step's time is given
            return 1.0
        computing = gpus.seconds_for(
            max(tokens * self.model.operations_per_token(length, fit.checkpointing), 1), node.gpu
        )
        copying = memory.bus_seconds(job, fit, memory.device_room(node))
        return node.processes * tokens / length / max(computing, copying)
