"""Finds and repairs differences in what all replicas should hold alike. Mixed or faulty hardware can cause them."""

import warnings
import zlib
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ..distributed.agreement import checksum
from ..distributed.channel import Channel
from .trained_params import TrainedParam

STEPS_PER_CHECK = 32
_WIDTH = 1021  # a prime, so that it shares no pattern with a tensor's own rows
_REPAIR_ENTRIES = 1 << 20
_NOT_FINITE = 0
_MIXER, _MASK = 0x2545F491, (1 << 31) - 1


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


def fingerprint_of(params: Sequence[TrainedParam], link: Channel, replica: Channel) -> int:
    """Of their shared state, as the members of `link` can compare it. With `whole_nodes`, a collective of the node."""
    if not link.whole_nodes:
        return fingerprint([tensor for param in params for tensor in param.shared_tensors()])
    # A sum over rows and columns with a factor for each place, which is the same however the rows are divided.
    sums = []
    for number, param in enumerate(params):
        for kind, tensor in enumerate(param.shared_tensors()):
            if tensor.numel() and (param.is_sharded or replica.index == 0):
                table = tensor.contiguous().view(len(param.held), -1).view(torch.int32)
                for axis, first in ((0, 0), (1, param.held.start)):
                    lines = table.sum(axis, dtype=torch.int32).long()
                    places = torch.arange(first, first + len(lines), device=lines.device) + 8 * number + 2 * kind + axis
                    factors = (places * _MIXER & _MASK).square_() >> 31 | 1
                    sums.append((lines * factors & 0xFFFFFFFF).sum())
    total = replica.total(int(torch.stack(sums).sum()) & 0xFFFFFFFF if sums else 0) & 0xFFFFFFFF
    return zlib.crc32(total.to_bytes(4, "little"))


def repair(link: Channel, replica: Channel, params: Sequence[TrainedParam]) -> bool:
    """Whether anything differed. Every member of `link` must call this.

    A part that differs takes its most common finite value; in a tie, that of the lowest replica.
    """
    if link.size == 1 or len({own for (own,) in link.gather_numbers([fingerprint_of(params, link, replica)])}) == 1:
        return False
    shared = [(tensor, param.is_sharded) for param in params for tensor in param.shared_tensors()]
    parts = link.common_parts([tensor for tensor, _ in shared], [sharded for _, sharded in shared], _REPAIR_ENTRIES)
    sums = link.gather_of_parts(parts, lambda part: checksum(part) if part.isfinite().all() else _NOT_FINITE)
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
