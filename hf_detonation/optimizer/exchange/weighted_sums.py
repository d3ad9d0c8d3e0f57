"""Sums a tensor's bits with a factor for each place, so that a changed entry and a moved one both change the sum.

The entry at place `p` counts `base ** (p + 1)` times, modulo 2 ** 64. So the sums of a tensor's shards add up to that
of the whole, wherever it is cut. A word has at most 32 bits and the factors are odd, so no change of one word is lost.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...distributed.channel import Channel

MODULUS = 1 << 64
# It is 5 modulo 8, so its powers run through as many values as those of any number can.
_BASE = 0x2545F4914F6CDD1D
# The entries that are widened at once. A CPU keeps them in its cache, and a GPU needs few launches.
_CPU_ENTRIES, _GPU_ENTRIES = 1 << 16, 1 << 22


def weighted_sums(
    tensors: Sequence[Tensor],
    starts: Sequence[int] | None = None,
    words_of: Callable[[Tensor], Tensor] = lambda part: part.float().view(torch.int32),
    base: int = _BASE,
) -> list[int]:
    """Gives a sum for each tensor, whose first entry has the place in `starts`. The host waits once for each device.

    `words_of` turns a flat part of a tensor into as many integers.
    """
    sums = [0] * len(tensors)
    parts: dict[torch.device, list[tuple[int, int, Tensor]]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        flat, size = tensor.detach().reshape(-1), _CPU_ENTRIES if tensor.is_cpu else _GPU_ENTRIES
        parts[tensor.device] += [(number, first, flat[first : first + size]) for first in range(0, len(flat), size)]
    for device, own in parts.items():
        factors = place_factors(max((len(part) for _, _, part in own), default=0), device, base)
        products, totals = torch.empty_like(factors), factors.new_empty(len(own))
        for index, (_, _, part) in enumerate(own):
            weighted = torch.mul(words_of(part), factors[: len(part)], out=products[: len(part)])
            torch.sum(weighted, 0, out=totals[index])
        for (number, first, _), total in zip(own, totals.tolist(), strict=True):
            place = first + (starts[number] if starts else 0)
            sums[number] = (sums[number] + total * pow(base, place, MODULUS)) % MODULUS
    return sums


def place_factors(length: int, device: torch.device, base: int = _BASE) -> Tensor:
    return torch.full((length,), base, dtype=torch.int64, device=device).cumprod(0)


def gather_sums(sums: Sequence[int], channel: Channel) -> list[list[int]]:
    """Gives every member's `sums`. They travel as signed numbers."""
    shift = MODULUS // 2
    return [[each + shift for each in own] for own in channel.gather_numbers([each % MODULUS - shift for each in sums])]
