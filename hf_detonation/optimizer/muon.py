"""Muon: orthogonalises whole matrices from their shards, with the work shared among a node's processes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..compression import determinism
from ..distributed.channel import waiting_for

MOMENTUM = 0.95
# The quintic Newton-Schulz iteration of Jordan et al. It brings singular values near 1, not to 1.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# The size of AdamW's usual update, per entry (arXiv 2502.16982).
_ADAMW_RMS = 0.2
# A process gathers this many entries at a time, or one matrix.
_ROUND_ENTRIES = 1 << 22


class Matrix(NamedTuple):
    """How to read a whole parameter: as `stacked` matrices, which are several for a stack of experts."""

    stacked: int
    rows: int
    columns: int

    @property
    def entries(self) -> int:
        return self.stacked * self.rows * self.columns


def orthogonalise(direction: Tensor, matrix: Matrix) -> Tensor:
    """Flat, and scaled to the size of AdamW's update. Zero stays zero."""
    x = direction.view(matrix)
    x = x.mT if matrix.rows > matrix.columns else x
    # By the largest entry first, or the squares of small gradients would underflow.
    x = x / x.abs().amax((1, 2), keepdim=True).clamp_(min=1e-30)
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_(min=1e-30)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    x = x.mT if matrix.rows > matrix.columns else x
    return x.flatten() * (_ADAMW_RMS * math.sqrt(max(matrix.rows, matrix.columns)))


class Orthogonaliser:
    """Each matrix has an owner in the node, which gathers it, orthogonalises it and sends the shards back.

    `sizes` gives, for each matrix, the entries of each process's shard. Replicas choose the same owners, and use
    the same number of `threads`, so they get the same bits.
    """

    def __init__(
        self, matrices: Mapping[int, Matrix], sizes: Mapping[int, list[int]], mesh: DeviceMesh | None, threads: int
    ) -> None:
        self._matrices, self._sizes, self._mesh, self._threads = matrices, sizes, mesh, threads
        processes = 1 if mesh is None else mesh.size()
        # By falling cost, so that the owners in one round have about as much to do.
        by_cost = sorted(matrices, key=lambda number: -matrices[number].entries * min(matrices[number][1:]))
        self.rounds: list[list[list[int]]] = []
        loads: list[int] = []
        for number in by_cost:
            if not loads or (min(loads) and min(loads) + matrices[number].entries > _ROUND_ENTRIES):
                self.rounds.append([[] for _ in range(processes)])
                loads = [0] * processes
            owner = loads.index(min(loads))
            self.rounds[-1][owner].append(number)
            loads[owner] += matrices[number].entries

    def __call__(self, directions: Mapping[int, Tensor]) -> None:
        """Replace each contiguous local shard of a direction by that of its orthogonalised whole."""
        for owned in self.rounds:
            if self._mesh is None:
                for number in owned[0]:
                    directions[number].view(-1).copy_(self._orthogonalise(directions[number], number))
            else:
                self._run_round(owned, directions, self._mesh)

    def _run_round(self, owned: list[list[int]], directions: Mapping[int, Tensor], mesh: DeviceMesh) -> None:
        me, processes = mesh.get_local_rank(), range(mesh.size())
        shards = [directions[number].view(-1) for numbers in owned for number in numbers]
        to_owners = [sum(self._sizes[number][me] for number in numbers) for numbers in owned]
        to_me = [[self._sizes[number][process] for number in owned[me]] for process in processes]
        from_each = [sum(sizes) for sizes in to_me]

        outgoing = torch.cat(shards).to(mesh.device_type)  # offloaded shards go to the device first
        incoming = outgoing.new_empty(sum(from_each))
        with waiting_for("the other processes of this node"):
            dist.all_to_all_single(incoming, outgoing, from_each, to_owners, group=mesh.get_group())
        parts = [part.split(sizes) for part, sizes in zip(incoming.split(from_each), to_me, strict=True) if sizes]
        for number, own in zip(owned[me], zip(*parts, strict=True), strict=True):
            whole = self._orthogonalise(torch.cat(own), number)
            for part, result in zip(own, whole.split(self._sizes[number]), strict=True):
                part.copy_(result)
        with waiting_for("the other processes of this node"):
            dist.all_to_all_single(outgoing, incoming, to_owners, from_each, group=mesh.get_group())
        for shard, result in zip(shards, outgoing.split([len(shard) for shard in shards]), strict=True):
            shard.copy_(result)

    def _orthogonalise(self, whole: Tensor, number: int) -> Tensor:
        with determinism.full_precision(whole.device), determinism.threads(self._threads):
            return orthogonalise(whole, self._matrices[number])
