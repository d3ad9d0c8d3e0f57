"""Fingerprints of frozen weights, which a script loads by itself, and which are compared instead of saved or sent."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...compression.tiling import rows_of
from ...distributed.channel import Channel
from ...distributed.parameters import local
from ..exchange.weighted_sums import MODULUS, gather_sums, weighted_sums


def fingerprint_frozen(tensors: Sequence[Tensor], replica: Channel) -> list[int]:
    """Gives numbers that are the same for any layout, and for a base that is loaded in bf16 in place of fp32.

    The low 64 bits hold the plain sum of the entries, and the high ones the weighted sum. A collective of the node.
    """
    if not tensors:
        return []
    nothing = torch.empty(0, device="cpu")
    held = [local(each) if isinstance(each, DTensor) or not replica.index else nothing for each in tensors]
    plain = weighted_sums(held, None, _bf16_words, base=1)
    weighted = weighted_sums(held, [_first_place(each, replica) for each in tensors], _bf16_words)
    totals = [sum(own) % MODULUS for own in zip(*gather_sums([*plain, *weighted], replica), strict=True)]
    return [low + MODULUS * high for low, high in zip(totals, totals[len(tensors) :], strict=False)]


def frozen_matches(saved: int, found: int) -> bool:
    """Compares two results of `fingerprint_frozen`. A checkpoint may hold the plain sum alone, with a sign."""
    return saved == found or (saved < MODULUS and (found - saved) % MODULUS == 0)


def _bf16_words(part: Tensor) -> Tensor:
    return part.bfloat16().view(torch.int16)


def _first_place(tensor: Tensor, replica: Channel) -> int:
    """Gives the place of this process's first entry in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return 0
    return rows_of(len(tensor), replica.index, replica.size).start * tensor.shape[1:].numel()
