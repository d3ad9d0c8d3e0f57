"""Applies the update to the parameters, along a direction that a kernel supplies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..compression.kernels.contract import Shard, Shards
from ..compression.update_rules import RULES, Rates, update
from ..distributed.parameters import local
from ..distributed.topology import Topology
from . import muon
from .trained_params import Group, TrainedParam

Gradients = Sequence[Tensor | None]


class Updater:
    def __init__(self, params: Sequence[TrainedParam], topology: Topology) -> None:
        """Every process must call this."""
        self._params = params
        self._rules = [param.rule for param in params]
        self._orthogonalise = _orthogonaliser(params, topology)

    @contextmanager
    def updating(self, gradients: Gradients, lrs: Sequence[float]) -> Iterator[Shards]:
        """The shards for a kernel to update. In place of a hidden matrix it gets zeros, and leaves the direction."""
        shards, rates = {}, []
        for number, (param, rule, lr) in enumerate(zip(self._params, self._rules, lrs, strict=True)):
            group, state, weight = param.group, param.state, local(param.tensor).contiguous()
            state["step"] += 1
            numbers = (*_adam_constants(group), state["step"]) if rule.adam else (muon.MOMENTUM,)
            rates.append(Rates(lr, 1 - lr * float(group["weight_decay"]), *numbers))
            moments = [state[name] for name in rule.moments]
            shard = shards[number] = Shard(weight, gradients[number], state.get("momentum"), moments, rule, rates[-1])
            if param.matrix:
                shard.weight, shard.rates = torch.zeros_like(weight), shard.rates._replace(lr=-1.0, shrink=1.0)
        yield shards

        if self._orthogonalise:
            self._orthogonalise({number: shard.weight for number, shard in shards.items()})
        for param, shard, own_rates in zip(self._params, shards.values(), rates, strict=True):
            if param.matrix:
                update(local(param.tensor), shard.weight, (), RULES["sgd"], own_rates)
            elif not param.tensor.is_contiguous():
                local(param.tensor).copy_(shard.weight)
        # A kernel may have written behind torch's back.
        torch.autograd.graph.increment_version([param.tensor for param in self._params])


def _adam_constants(group: Group) -> tuple[float, float, float]:
    """A script may put tensors in a group, and kernels take Python's numbers."""
    return float(group["betas"][0]), float(group["betas"][1]), float(group["eps"])


def _orthogonaliser(params: Sequence[TrainedParam], topology: Topology) -> muon.Orthogonaliser | None:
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
    threads = topology.link.least(torch.get_num_threads())
    return muon.Orthogonaliser(matrices, dict(zip(matrices, map(list, sizes), strict=True)), mesh, threads)
