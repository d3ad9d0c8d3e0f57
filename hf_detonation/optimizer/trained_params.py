"""A trainable parameter with all that is settled about it: its settings, its rule and its state."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..compression.kernels.contract import Shard
from ..compression.rounding import Dither, is_narrow
from ..compression.tiling import Ownership, held_rows, marked_rows
from ..compression.update_rules import RULES, Rates, Rule
from ..config.memory_choices import MEMORY_CHOICES, MemoryChoice
from ..config.settings import takes_local_steps
from ..distributed.parameters import UPLOADS, Upload, for_kernels, local, real_shape, reshard
from ..replicators import BucketReplicator, build_replicator
from .run_settings import GroupSettings
from .share import Weights
from .state.state_kinds import Place, chunk_of, is_private, needs_marks, state_shape
from .updates.muon import Matrix
from .updates.muon_parameters import as_matrix, matrices_of, muon_parameter_ids

Group = dict[str, Any]


@dataclass(eq=False)
class TrainedParam:
    tensor: Tensor
    group: Group
    settings: Mapping[str, Any]
    replicator: BucketReplicator
    matrix: Matrix | None
    """Set if Muon orthogonalises it."""
    state: dict[str, Any]
    memory: MemoryChoice = MEMORY_CHOICES["fp32"]

    @property
    def rule(self) -> Rule:
        """What a kernel applies: under Muon, to a hidden matrix before it is orthogonalised, or to the rest."""
        if self.settings["update"] != "muon":
            return RULES[self.settings["update"]]
        if takes_local_steps(self.settings):
            return Rule(nesterov=True) if self.matrix else RULES["adamw"]
        # Where everything is sent no momentum is left, so Muon keeps its own.
        sends_all = (
            self.settings["replicator"] == "full" or self.settings.get("rate") == self.settings.get("subtract") == 1
        )
        return Rule(signed=self.matrix is None, nesterov=sends_all)

    def shared_tensors(self) -> list[Tensor]:
        """What every replica holds alike."""
        names = ("outer_velocity", *self.rule.moments)
        own = [name for name in names if name in self.state and not is_private(name, self.settings)]
        return [self.state.get("anchor", local(self.tensor)), *(self.state[name] for name in own)]

    @cached_property
    def shape(self) -> torch.Size:
        """Of the whole parameter, in real numbers."""
        return real_shape(self.tensor)

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.tensor, DTensor)

    @property
    def upload(self) -> Upload | None:
        return UPLOADS.get(id(self.tensor))

    @cached_property
    def held(self) -> range:
        """This process's rows of the first axis. A scalar has one."""
        if not isinstance(self.tensor, DTensor):
            return range(self.shape[0] if self.shape else 1)
        if not self.tensor.placements[0].is_shard(0):
            raise ValueError("An open run needs every weight sharded along its first axis, as DetonationPlugin does.")
        return held_rows(self.tensor)

    @cached_property
    def first_row(self) -> int:
        """Where this process's shard begins on the first axis, along whichever axis the weight is sharded."""
        return self.held.start if isinstance(self.tensor, DTensor) and self.tensor.placements[0].is_shard(0) else 0

    @cached_property
    def ownerships(self) -> list[Ownership]:
        """That of each process of the replica, if a band straddles their shards."""
        tensor = self.tensor
        if not ("chunk" in self.settings and isinstance(tensor, DTensor) and tensor.placements[0].is_shard(0)):
            return []
        shards = tensor.device_mesh.size()
        found = [Ownership.of(tensor.shape, self.chunk, shard, shards) for shard in range(shards)]
        return found if any(each.straddling for each in found) else []

    @cached_property
    def ownership(self) -> Ownership | None:
        """This process's, of `ownerships`."""
        return self.ownerships[self.tensor.device_mesh.get_local_rank()] if self.ownerships else None  # type: ignore[attr-defined]

    @cached_property
    def segments(self) -> list[tuple[int, ...]]:
        """The shapes of what this process compresses: its shard, or the bands inside it and the straddling one."""
        if own := self.ownership:
            return [(len(rows), *self.tensor.shape[1:]) for rows in (own.inside, own.straddling)]
        return [tuple(local(self.tensor).shape)]

    @property
    def owned_shape(self) -> tuple[int, ...]:
        first = self.segments[0]
        return (first[0] + self.segments[1][0], *first[1:]) if self.ownership else first

    @property
    def chunk(self) -> int:
        return chunk_of(self.settings)

    @property
    def looks_ahead(self) -> bool:
        return self.settings.get("look_ahead", False)

    @property
    def waits_for_gradient(self) -> bool:
        """Whether it sends nothing in a step without one. Otherwise a missing gradient counts as zero."""
        return "scales" in self.state or self.looks_ahead

    @cached_property
    def gain(self) -> float:
        """On the rate of the adaptive step. The fewer coefficients are sent, the more of the momentum fades unsent."""
        settings = self.settings
        if not (
            settings.get("grad_scaling") and settings["update"] == "sgd" and "topk" in settings and self.tensor.ndim > 1
        ):
            return 1.0
        return min(max((self.chunk**2 / 32 / settings["topk"]) ** 0.25, 1.0), 2.0)

    @cached_property
    def columns(self) -> int:
        """How many of them can be marked. That takes a matrix whose rows are whole in each shard."""
        whole_rows = not isinstance(self.tensor, DTensor) or self.tensor.placements[0].is_shard(0)
        return marked_rows(self.shape)[1] if len(self.shape) > 1 and whole_rows else 0

    @property
    def is_fresh(self) -> bool:
        """Whether it is a matrix that still waits for its first gradient, or whose columns have all come to rest."""
        return "columns" in self.state and not self.marks("columns").any()

    def marks(self, kind: str, default: int = 0) -> np.ndarray:
        """Gives a view of a kind of state that lies on the host. A missing one is created."""
        if kind not in self.state:
            self.state[kind] = self.new_state(kind, default)
        return self.state[kind].numpy()

    def new_table(self, full: bool) -> Tensor:
        table = self.new_state("mask", 255 * full)
        if full and self.columns % 8:
            table[:, -1] = (1 << self.columns % 8) - 1
        return table

    def new_state(self, kind: str, value: int = 0) -> Tensor:
        return self.place_of(kind).full(self._shape_of(kind), value)

    def place_of(self, kind: str) -> Place:
        return Place.of(kind, local(self.tensor), self.memory)

    @property
    def gradient_dtype(self) -> torch.dtype:
        """The format of what the optimizer makes in a gradient's place."""
        return torch.bfloat16 if self.memory.is_narrow else torch.float32

    def dither(self, target: Tensor | None, *seed: int | str) -> Dither:
        """Give the one that rounds this shard's part of a tensor, which follows from the seed and from nothing else."""
        return Dither.of(*seed).after(self.first_row * self.shape[1:].numel()) if is_narrow(target) else Dither()

    def shrink(self, lr: float) -> float:
        return 1 - lr * float(self.group["weight_decay"])

    def adam_constants(self) -> tuple[float, float, float]:
        """A script may put tensors in a group, and kernels take Python's numbers."""
        return float(self.group["betas"][0]), float(self.group["betas"][1]), float(self.group["eps"])

    def to_encode(self, gradient: Tensor | None, weights: Weights) -> Shard:
        """Changes `gradient`, unless the replicas have equal shares."""
        scales = self.state.get("scales")
        rates = Rates(0.0, 1.0) if scales is None else Rates(0.0, 1.0, *self.adam_constants(), damping=weights.damping)
        if scales is None and gradient is not None and weights.counted != 1:
            gradient.mul_(weights.counted)
        return Shard(for_kernels(local(self.tensor)), gradient, self.state.get("momentum"), (), Rule(), rates, scales)

    def keep_anchor(self) -> None:
        if "anchor" not in self.state:
            dtype = self.place_of("anchor").dtype
            self.state["anchor"] = local(self.tensor).to(dtype, copy=True, memory_format=torch.contiguous_format)

    def prepare_state(self) -> None:
        """Create what is missing, and make sure that what was loaded fits: kernels check no bounds."""
        weight, settings = local(self.tensor), self.settings
        if weight.dtype == torch.float64:  # steps, anchors and a joiner's copy have the precision of fp32
            weight.copy_(weight.float())
        names = [*self.rule.moments, *["outer_velocity"] * bool(settings.get("outer_momentum"))]
        names += ["momentum"] * self.replicator.keeps_momentum + ["scales"] * settings.get("grad_scaling", False)
        if needs_marks(self.replicator, settings):
            names += ["marks", *["own_marks"] * takes_local_steps(settings)]
            names += ["columns"] * bool(self.columns and "step" not in self.state)  # without it, all are marked
        for name in names + [name for name, value in self.state.items() if isinstance(value, Tensor)]:
            shape = self._shape_of(name)
            if name not in self.state:  # a run that began without marks may have had a gradient in any row
                self.state[name] = self.new_state(name, int(name == "marks" and "step" in self.state))
            if self.state[name].shape != shape:
                raise ValueError(
                    f"The loaded {name} has shape {tuple(self.state[name].shape)}, and its shard needs {shape}. "
                    "Load the state into an optimizer for the model that it was saved with."
                )
            self.state[name] = self.place_of(name).hold(self.state[name])
        self.state.setdefault("step", 0)

    def _shape_of(self, kind: str) -> tuple[int, ...]:
        held = local(self.tensor).shape
        whole = (*self.shape[:1], *held[1:])  # on another axis than the first, blocks tile each shard
        return state_shape(kind, whole, held, self.owned_shape, self.chunk)


def build_trained_params(
    groups: Sequence[tuple[Group, GroupSettings]],
    state: Mapping[Tensor, Any],
    model: nn.Module | None,
    chosen: Collection[int],
    memory: MemoryChoice,
) -> list[TrainedParam]:
    """`chosen` holds the `id` of each parameter to train."""
    params = []
    for group, settings in groups:
        parameters = [parameter for parameter in group["params"] if id(parameter) in chosen]
        replicator = build_replicator(settings.resolved)
        matrices = _to_orthogonalise(parameters, settings, model) if settings.resolved["update"] == "muon" else {}
        params += [
            TrainedParam(p, group, settings.resolved, replicator, matrices.get(id(p)), state[p], memory)
            for p in parameters
        ]
    if any(param.settings["update"] == "muon" for param in params) and not any(param.matrix for param in params):
        raise ValueError(
            "update='muon' found no trainable hidden matrix. Choose another update, or put the matrices in a "
            "parameter group with 'update': 'muon'."
        )
    return params


def _to_orthogonalise(
    parameters: Sequence[Tensor], settings: GroupSettings, model: nn.Module | None
) -> Mapping[int, Matrix | None]:
    if model is None:
        if not settings.chose_update:
            warnings.warn(
                "Given only parameters, Muon cannot tell embeddings and heads from hidden matrices, and orthogonalises "
                "them all. Pass the model to FlexDeMo, or give each parameter group its own 'update'.",
                stacklevel=2,
            )
        return {id(parameter): as_matrix(parameter) for parameter in parameters}
    reshard(model)
    matrices = matrices_of(model)
    return matrices if settings.chose_update else {key: matrices.get(key) for key in muon_parameter_ids(model)}
