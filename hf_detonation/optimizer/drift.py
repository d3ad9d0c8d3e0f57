"""Finds and repairs differences in what all replicas should hold alike. Mixed or faulty hardware can cause them."""

import math
import warnings
import zlib
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ..distributed.agreement import checksum
from ..distributed.channel import Channel

STEPS_PER_CHECK = 32
_WIDTH = 1021  # a prime, so that it shares no pattern with a tensor's own rows
_REPAIR_ENTRIES = 1 << 20
_NOT_FINITE = 0


def fingerprint(tensors: Sequence[Tensor]) -> int:
    """32 bits from the sums of the rows and columns of the entries' bits. fp32 tensors stay on their device."""
    sums = []
    for tensor in tensors:
        words = tensor.contiguous().view(-1).view(torch.int32)
        whole = len(words) // _WIDTH * _WIDTH
        if whole:
            table = words[:whole].view(-1, _WIDTH)
            sums += [table.sum(axis, dtype=torch.int32) for axis in (0, 1)]
        sums.append(words[whole:])
    return zlib.crc32(torch.cat(sums).cpu().numpy().data) if sums else 0


def repair(link: Channel, tensors: Sequence[Tensor]) -> bool:
    """Whether anything differed. Every member of `link` must call this.

    A part that differs takes its most common finite value; in a tie, that of the lowest replica.
    """
    if link.size == 1 or len({own for (own,) in link.gather_numbers([fingerprint(tensors)])}) == 1:
        return False
    parts = [
        part
        for tensor in tensors
        if tensor.numel()
        for part in torch.atleast_1d(tensor).split(max(1, _REPAIR_ENTRIES // math.prod(tensor.shape[1:])))
    ]
    sums = link.gather_numbers([checksum(part) if part.isfinite().all() else _NOT_FINITE for part in parts])
    changed: set[int] = set()
    entries = 0
    for part, of_members in zip(parts, zip(*sums, strict=True), strict=True):
        votes = Counter(own for own in of_members if own != _NOT_FINITE)
        if votes and len(set(of_members)) > 1:
            right = votes.most_common(1)[0][0]
            wrong = [member for member, own in enumerate(of_members) if own != right]
            link.relay(part, [of_members.index(right), *wrong])
            changed, entries = changed | set(wrong), entries + part.numel()
    if changed:
        warnings.warn(
            f"The replicas had drifted apart, and were repaired: {entries} entries of this shard were overwritten on "
            f"replica {', '.join(map(str, sorted(changed)))}. If this repeats, see that the script changes "
            "weights alike on all replicas, give the nodes the same kind of hardware, and test their memory.",
            stacklevel=2,
        )
    return bool(changed)
