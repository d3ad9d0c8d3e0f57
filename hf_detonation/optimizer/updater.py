"""Applies the update to the parameters, along a direction that a kernel supplies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import muon
from .kernels.contract import Shard, Shards
from .parameters import local
from .slots import Slot
from .topology import Topology
from .updates import RULES, Rates, update

Gradients = Sequence[Tensor | None]


class Stepper:
    def __init__(self, slots: Sequence[Slot], topology: Topology) -> None:
        """Every process must call this."""
        self._slots = slots
        self._rules = [slot.rule for slot in slots]
        self._orthogonalise = _orthogonaliser(slots, topology)

    @contextmanager
    def updating(self, gradients: Gradients, lrs: Sequence[float]) -> Iterator[Shards]:
        """The shards for a kernel to update. In place of a hidden matrix it gets zeros, and leaves the direction."""
        shards, rates = {}, []
        for number, (slot, rule, lr) in enumerate(zip(self._slots, self._rules, lrs, strict=True)):
            group, state, weight = slot.group, slot.state, local(slot.parameter).contiguous()
            state["step"] += 1
            numbers = (*group["betas"], group["eps"], state["step"]) if rule.adam else (muon.MOMENTUM,)
            rates.append(Rates(lr, 1 - lr * group["weight_decay"], *numbers))
            moments = [state[name] for name in rule.moments]
            shard = shards[number] = Shard(weight, gradients[number], state.get("momentum"), moments, rule, rates[-1])
            if slot.matrix:
                shard.weight, shard.rates = torch.zeros_like(weight), shard.rates._replace(lr=-1.0, shrink=1.0)
        yield shards

        if self._orthogonalise:
            self._orthogonalise({number: shard.weight for number, shard in shards.items()})
        for slot, shard, own_rates in zip(self._slots, shards.values(), rates, strict=True):
            if slot.matrix:
                update(local(slot.parameter), shard.weight, (), RULES["sgd"], own_rates)
            elif not slot.parameter.is_contiguous():
                local(slot.parameter).copy_(shard.weight)
        # A kernel may have written behind torch's back.
        torch.autograd.graph.increment_version([slot.parameter for slot in self._slots])


def _orthogonaliser(slots: Sequence[Slot], topology: Topology) -> muon.Orthogonaliser | None:
    matrices = {number: slot.matrix for number, slot in enumerate(slots) if slot.matrix}
    if not matrices:
        return None
    parameters = [slots[number].parameter for number in matrices]
    mesh = None
    if topology.node.size > 1:
        if not all(isinstance(p, DTensor) and p.placements[0].is_shard(0) for p in parameters):
            raise ValueError("update='muon' needs every hidden matrix sharded along its first axis, as FSDP does.")
        mesh = parameters[0].device_mesh  # type: ignore[attr-defined]
    sizes = zip(*topology.node.gather_numbers([local(parameter).numel() for parameter in parameters]), strict=True)
    threads = topology.link.least(torch.get_num_threads())
    return muon.Orthogonaliser(matrices, dict(zip(matrices, map(list, sizes), strict=True)), mesh, threads)
