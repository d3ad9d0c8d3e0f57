"""Tells which frozen weights are still as the script has loaded them. Only those may be left out of a checkpoint."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..distributed.channel import Channel, as_bytes
from ..distributed.parameters import by_weight, local
from ..optimizer.exchange.weighted_sums import weighted_sums

_AS_LOADED = by_weight()


def note_frozen(model: nn.Module) -> None:
    """For a model that has just been prepared."""
    new = [each for each in model.parameters() if not (each.requires_grad or each.is_meta or each in _AS_LOADED)]
    _AS_LOADED.update(zip(new, _sums(new), strict=True))


def unchanged(parameters: Sequence[Tensor], world: Channel) -> list[Tensor]:
    """Those that no process has changed. Every process must call this."""
    changed = [int(_AS_LOADED.get(each) != own) for each, own in zip(parameters, _sums(parameters), strict=True)]
    everyone = zip(*world.gather_numbers(changed), strict=True) if parameters else ()
    return [each for each, flags in zip(parameters, everyone, strict=True) if not any(flags)]


def _sums(parameters: Sequence[Tensor]) -> list[int]:
    """Of all the bits of this process's part, in the widest words that fit."""
    parts = [as_bytes(local(each).contiguous()) for each in parameters]
    words = [part if len(part) % 4 or part.storage_offset() % 4 else part.view(torch.int32) for part in parts]
    return weighted_sums(words, words_of=lambda part: part)
