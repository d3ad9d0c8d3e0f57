"""While a replica looks ahead, its model holds a guess. A sum of the guess's bits shows if a script has changed it."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...config.settings import takes_local_steps
from ...distributed.channel import Channel
from ...distributed.parameters import local, local_to_read
from ..exchange.weighted_sums import place_factors
from ..trained_params import TrainedParam

States = Mapping[Tensor, dict[str, Any]]
SUM = "guess_sum"
"""Its key in a parameter's state."""
_WIDTH = 1021  # a prime, so that it shares no pattern with a tensor's own rows
_FOLDED_ENTRIES = 3 * _WIDTH
_WIDE = 32 * _WIDTH


def note(states: States) -> None:
    """Note that the weights, as they stand, are guesses."""
    for state, own in zip(states.values(), bit_sums(states), strict=True):
        state[SUM] = own


def edited_here(states: States) -> set[Tensor]:
    """The parameters whose shard on this process is no longer the noted guess."""
    noted = [parameter for parameter, state in states.items() if SUM in state]
    return {parameter for parameter, own in zip(noted, bit_sums(noted), strict=True) if own != states[parameter][SUM]}


def edited(params: Sequence[TrainedParam], replica: Channel) -> list[bool]:
    """Tell for each parameter whether a script has changed any of its shards. A collective of the node."""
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


def bit_sums(parameters: Iterable[Tensor]) -> list[int]:
    """This runs twice in a step, so it reads each shard once, in one launch, and the host waits once."""
    folded = [_fold(local_to_read(parameter)) for parameter in parameters]
    if not folded:
        return []
    zeros = folded[0][0].new_zeros(_FOLDED_ENTRIES)
    table = torch.cat([part for own in folded for part in (*own, zeros[sum(map(Tensor.numel, own)) :])]).view(
        len(folded), -1
    )
    return (table * place_factors(_FOLDED_ENTRIES, table.device)).sum(1).tolist()


def _fold(tensor: Tensor) -> list[Tensor]:
    """Gives the column sums of a table of the entries' bits, and the entries that are left over.

    The table has an odd number of rows, or the same change to every entry, such as a factor of 2, could cancel.
    """
    flat = tensor.reshape(-1)
    if flat.itemsize == 2 and len(flat) and not len(flat) % 2:  # two to a word, which needs no wider copy
        words = (flat.clone() if flat.storage_offset() % 2 else flat.contiguous()).view(torch.int32)
    else:
        words = flat.float().view(torch.int32)
    if (count := words.numel()) < _FOLDED_ENTRIES:
        return [words]
    end = ((count // _WIDTH - 1) | 1) * _WIDTH
    table = words[:end]
    if words.is_cpu and (wide := end - end % _WIDE):  # a CPU adds up a few long rows nearly twice as fast
        table = torch.cat([words[:wide].view(-1, _WIDE).sum(0, dtype=torch.int32), words[wide:end]])
    return [table.view(-1, _WIDTH).sum(0, dtype=torch.int32), words[end:]]
