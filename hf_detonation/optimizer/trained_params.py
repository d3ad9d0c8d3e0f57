"""A trainable parameter with all that is settled about it: its settings, its rule and its state."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..compression.update_rules import RULES, Rule
from ..config.settings import takes_local_steps
from ..distributed.parameters import local, reshard
from ..replicators import BucketReplicator, build_replicator
from .muon import Matrix
from .muon_parameters import as_matrix, matrices_of, muon_parameter_ids

Group = dict[str, Any]


@dataclass
class GroupSettings:
    resolved: dict[str, Any]
    own: dict[str, Any]
    """The settings that the group itself gave."""
    first_rates: dict[str, Any]
    """Its `lr`, `weight_decay`, `betas` and `eps` at the start of the run, before a scheduler changed them."""

    @property
    def chose_update(self) -> bool:
        """A group that asks for `muon` itself gets it for all its matrices."""
        return self.own.get("update") is not None


@dataclass(eq=False)
class TrainedParam:
    tensor: Tensor
    group: Group
    settings: Mapping[str, Any]
    replicator: BucketReplicator
    matrix: Matrix | None
    """Set if Muon orthogonalises it."""
    state: dict[str, Any]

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
        private = private_state(self.settings)
        own = [name for name in ("outer_velocity", *self.rule.moments) if name in self.state and name not in private]
        return [self.state.get("anchor", local(self.tensor)), *(self.state[name] for name in own)]

    def prepare_state(self) -> None:
        """Create what is missing, and make sure that what was loaded fits: kernels check no bounds."""
        weight = local(self.tensor)
        names = [*self.rule.moments, *["outer_velocity"] * bool(self.settings.get("outer_momentum"))]
        loaded = [name for name, value in self.state.items() if isinstance(value, Tensor)]
        shapes = dict.fromkeys(names + loaded, tuple(weight.shape))
        if self.replicator.keeps_momentum:
            shapes["momentum"] = (weight.numel(),)
        self.state.setdefault("step", 0)
        for name, shape in shapes.items():
            if name not in self.state:
                self.state[name] = weight.new_zeros(shape)
            if self.state[name].shape != shape:
                raise ValueError(
                    f"The loaded {name} has shape {tuple(self.state[name].shape)}, and its shard needs {shape}. "
                    "Load the state into an optimizer for the model that it was saved with."
                )
            self.state[name] = self.state[name].to(weight).contiguous()


def private_state(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """The names in a parameter's state whose values differ between replicas."""
    return ("momentum", "step", "exp_avg", "exp_avg_sq", "velocity") if takes_local_steps(settings) else ("momentum",)


def build_trained_params(
    groups: Sequence[tuple[Group, GroupSettings]], state: Mapping[Tensor, Any], model: nn.Module | None
) -> list[TrainedParam]:
    params = []
    for group, settings in groups:
        parameters = [parameter for parameter in group["params"] if parameter.requires_grad]
        replicator = build_replicator(settings.resolved)
        matrices = _to_orthogonalise(parameters, settings, model) if settings.resolved["update"] == "muon" else {}
        params += [
            TrainedParam(p, group, settings.resolved, replicator, matrices.get(id(p)), state[p]) for p in parameters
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
