"""Applies the update to the parameters, along a direction that a kernel supplies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..compression.kernels.contract import Shard, Shards
from ..compression.update_rules import RULES, Rates, update
from ..config.settings import takes_local_steps
from ..distributed.parameters import local
from ..distributed.topology import Topology
from . import muon
from .trained_params import TrainedParam

Gradients = Sequence[Tensor | None]


class Updater:
    def __init__(self, params: Sequence[TrainedParam], topology: Topology, threads: int | None) -> None:
        """Every process must call this. `threads` are Muon's, if the replicas have agreed on them already."""
        self._params = params
        self._rules = [param.rule for param in params]
        self._orthogonalise = _orthogonaliser(params, topology, threads)

    @contextmanager
    def updating(self, gradients: Gradients, lrs: Sequence[float], shared: bool) -> Iterator[Shards]:
        """The shards for a kernel to update: the `shared` weights, or this replica's own.

        In place of a hidden matrix it gets zeros, and leaves the direction.
        """
        shards, weights, rates = {}, [], []
        for number, (param, rule, lr) in enumerate(zip(self._params, self._rules, lrs, strict=True)):
            state = param.state
            weights.append(state["anchor"] if shared and "anchor" in state else local(param.tensor))
            numbers = (
                (*param.adam_constants(), state["step"] + 1) if rule.adam else (param.settings.get("muon_momentum", 0),)
            )
            rates.append(Rates(lr * param.gain, param.shrink(lr), *numbers))
            moments = [state[name] for name in rule.moments]
            shard = shards[number] = Shard(weights[-1].contiguous(), gradients[number], None, moments, rule, rates[-1])
            if param.matrix:
                shard.weight, shard.rates = torch.zeros_like(shard.weight), shard.rates._replace(lr=-1.0, shrink=1.0)
        yield shards

        if self._orthogonalise:
            self._orthogonalise({number: shard.weight for number, shard in shards.items()})
        for param, shard, weight, own_rates in zip(self._params, shards.values(), weights, rates, strict=True):
            if shard.idle:
                continue
            param.state["step"] += 1
            if param.matrix:
                update(weight, shard.weight, (), RULES["sgd"], own_rates)
            elif shard.weight is not weight:
                weight.copy_(shard.weight)
        self.note_change()

    def note_change(self) -> None:
        """A kernel may have written behind torch's back."""
        torch.autograd.graph.increment_version([param.tensor for param in self._params])


def _orthogonaliser(
    params: Sequence[TrainedParam], topology: Topology, threads: int | None
) -> muon.Orthogonaliser | None:
    matrices = {number: param.matrix for number, param in enumerate(params) if param.matrix}
    if not matrices:
        return None
    parameters = [params[number].tensor for number in matrices]
    mesh = None
    if topology.replica.size > 1:
        if not all(isinstance(p, DTensor) and p.placements[0].is_shard(0) for p in parameters):
            raise ValueError("update='muon' needs every hidden matrix sharded along its first axis, as FSDP does.")
        mesh = parameters[0].device_mesh  # type: ignore[attr-defined]
    sizes = zip(*topology.replica.gather_numbers([local(parameter).numel() for parameter in parameters]), strict=True)
    private = takes_local_steps(params[0].settings)
    threads = torch.get_num_threads() if private else threads or topology.link.least(torch.get_num_threads())
    return muon.Orthogonaliser(matrices, dict(zip(matrices, map(list, sizes), strict=True)), mesh, threads, private)
