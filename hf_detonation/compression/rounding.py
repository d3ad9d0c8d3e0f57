"""Rounds fp32 numbers to bf16 at random, so that a step which is smaller than the gap between two is not lost.

The noise follows from a seed and an entry's place in its whole tensor. So replicas round their weights alike, whatever
their shards and back ends, and a resumed run rounds as the first one would have.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

MOST_MOVE = 127
"""How many bf16 numbers a guess may lie from its weight."""
NEAREST = 0x8000
"""The noise that rounds to the nearest."""
LARGEST_BITS = 0x7FFF0000
"""Those of the last NaN that bf16 holds, as an fp32."""
_WORD = 1 << 32
_RUN, _MOVES_ON_CPU, _MOVES_ON_GPU = 1 << 22, 1 << 18, 1 << 26  # entries at a time, which bounds a temporary


class Dither(NamedTuple):
    """Entry `i` gets the upper half of the 32 bits of `factor * i + offset` as its noise.

    That is uniform for each entry, and any two entries' are all but independent.
    """

    factor: int = 0
    offset: int = 1 << 31
    """The defaults round to the nearest."""

    @classmethod
    def of(cls, *seed: int | str) -> "Dither":
        factor, offset = divmod(int.from_bytes(hashlib.blake2b(repr(seed).encode(), digest_size=8).digest()), _WORD)
        return cls(factor | 1, offset)

    def after(self, entries: int) -> "Dither":
        """Give that of the part of a tensor which begins so many entries in."""
        return Dither(self.factor, (self.offset + self.factor * entries) % _WORD)

    def noise(self, places: Tensor) -> Tensor:
        """Give 16 bits for each of these int64 places, as int32."""
        return (places * self.factor).add_(self.offset).bitwise_right_shift_(16).bitwise_and_(0xFFFF).int()

    def noise_of(self, part: Tensor, whole: Tensor) -> Tensor:
        """Give the `noise` for a view of the contiguous `whole`. Its sums wrap round in 32 bits, which is faster."""
        first = self.after(int(part.storage_offset() - whole.storage_offset())).offset
        words = torch.full((), first - _WORD * (first >> 31), dtype=torch.int32, device=part.device)
        for size, stride in zip(part.shape, part.stride(), strict=True):
            words = words[..., None] + (torch.arange(size, device=part.device) * (self.factor * stride % _WORD)).int()
        return words.bitwise_right_shift_(16).bitwise_and_(0xFFFF)


def is_narrow(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype == torch.bfloat16


def narrowed(values: Tensor, noise: Tensor) -> Tensor:
    """Give fp32 `values` in bf16: the noise is added to their bits, and the lower half is dropped.

    What bf16 holds exactly is unchanged. A GPU's NaN has all bits but the sign set, and must not carry into that.
    """
    bits = values.view(torch.int32).clamp(max=LARGEST_BITS).add_(noise)
    return bits.bitwise_right_shift_(16).short().view(torch.bfloat16)


def store(target: Tensor, values: Tensor, dither: Dither) -> None:
    """Copy `values` into a tensor of the same shape. Only if that is a bf16 one are they rounded with `dither`."""
    if is_narrow(values) or not is_narrow(target):
        target.copy_(values)
        return
    whole, device = target.contiguous(), values.device if target.is_cpu else target.device
    for run, (own, part) in enumerate(zip(whole.view(-1).split(_RUN), values.reshape(-1).split(_RUN), strict=True)):
        noise = dither.after(run * _RUN).noise(torch.arange(len(own), device=device))
        own.copy_(narrowed(part.to(device, torch.float32), noise))
    target.copy_(whole)


def move(weight: Tensor, target: Tensor, moves: Tensor, noise: Tensor | int) -> None:
    """Move `weight` towards the fp32 `target` by whole bf16 numbers, and add how many to the int8 `moves`.

    Rounded to bf16, an fp32 weight then equals the rounded target, unless `moves` would pass `MOST_MOVE`. No weight
    changes its sign. `noise` is `NEAREST` for an fp32 weight, and its dither's for a bf16 one.
    """
    old, new = weight.float().view(torch.int32), target.view(torch.int32)
    size, wanted = old & 0x7FFFFFFF, torch.where(old ^ new < 0, 0, new & 0x7FFFFFFF)
    steps = torch.maximum((wanted + noise >> 16) - (size + noise >> 16), -(size >> 16))
    total = (steps + moves).clamp_(-MOST_MOVE, MOST_MOVE)
    bits, unit = _bits(weight)
    bits.add_(total - moves, alpha=unit)
    moves.copy_(total)


def take_back(weight: Tensor, moves: Tensor) -> None:
    """Give a contiguous weight the bits that it had before `move`."""
    for bits, steps, unit in _runs(weight, moves):
        bits.sub_(steps, alpha=unit)


def move_again(weight: Tensor, moves: Tensor) -> None:
    """After `take_back`. A script may have set an entry since, and no move may take that across zero."""
    for bits, steps, unit in _runs(weight, moves):
        upper = bits.view(torch.int16)[1::2] if unit > 1 else bits
        steps.copy_(torch.maximum(steps, (upper & 0x7FFF).neg_()))
        bits.add_(steps, alpha=unit)


def _bits(weight: Tensor) -> tuple[Tensor, int]:
    """Give it as integers, since a conversion may flush subnormal numbers, and what one bf16 number is among those."""
    return (weight.view(torch.int16), 1) if is_narrow(weight) else (weight.view(torch.int32), 1 << 16)


def _runs(weight: Tensor, moves: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Through `data`, which leaves the version alone: a backward pass may be still to come."""
    (bits, unit), steps = _bits(weight.data.view(-1)), moves.view(-1)
    run = _MOVES_ON_CPU if bits.is_cpu else _MOVES_ON_GPU
    for start in range(0, len(bits), run):
        yield bits[start : start + run], steps[start : start + run], unit
