"""While a replica looks ahead, its model holds a guess. A sum of the guess's bits shows if a script has changed it."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..config.settings import takes_local_steps
from ..distributed.channel import Channel
from ..distributed.parameters import local
from .trained_params import TrainedParam

States = Mapping[Tensor, dict[str, Any]]
SUM = "guess_sum"
"""Its key in a parameter's state."""


def note(states: States) -> None:
    """The weights are guesses as they stand."""
    for state, own in zip(states.values(), _sums(states), strict=True):
        state[SUM] = own


def edited_here(states: States) -> set[Tensor]:
    """The parameters whose shard on this process is no longer the noted guess."""
    noted = [parameter for parameter, state in states.items() if SUM in state]
    return {parameter for parameter, own in zip(noted, _sums(noted), strict=True) if own != states[parameter][SUM]}


def edited(params: Sequence[TrainedParam], replica: Channel) -> list[bool]:
    """Whether any shard of each was changed. A collective of the node."""
    own = edited_here({param.tensor: param.state for param in params})
    flags = torch.tensor([param.tensor in own for param in params], dtype=torch.uint8, device="cpu")
    return replica.start_gather(flags).wait().bool().any(0).tolist()


def keep_edits_since_loading(params: Sequence[TrainedParam], replica: Channel) -> None:
    """A loaded guess cannot be made again, so a changed tensor becomes its anchor whole. A collective of the node."""
    params = [param for param in params if param.looks_ahead and "anchor" in param.state]
    params = [param for param in params if not takes_local_steps(param.settings)]  # an edit is then part of the round
    for param, flag in zip(params, edited(params, replica) if params else (), strict=True):
        if flag and not torch.equal(param.state["anchor"], local(param.tensor)):
            warn_of_edits()
            param.state["anchor"].copy_(local(param.tensor))
    note({param.tensor: param.state for param in params})


def warn_of_edits() -> None:
    warnings.warn(
        "Weights were changed while this replica looked ahead, and the shared weights take their new values. If "
        "those depend on the old ones, as in clamping, the replicas will drift apart and be repaired: make such "
        "changes within `with optimizer.shared_weights():`, or pass look_ahead=False.",
        stacklevel=1,
    )


def _sums(parameters: Iterable[Tensor]) -> list[int]:
    sums = [local(parameter).detach().view(torch.int32).sum(dtype=torch.int32) for parameter in parameters]
    return torch.stack(sums).tolist() if sums else []
