"""Finds and repairs differences in what all replicas should hold alike. Mixed or faulty hardware can cause them."""

import warnings
import zlib
from collections import Counter
from collections.abc import Sequence

from ...distributed.agreement import checksum, equalise
from ...distributed.channel import Channel
from ...distributed.link import Link
from ..trained_params import TrainedParam
from .weighted_sums import MODULUS, gather_sums, weighted_sums

STEPS_PER_CHECK = 32
_REPAIR_ENTRIES = 1 << 20
_NOT_FINITE = 0


def fingerprint_of(params: Sequence[TrainedParam], member: Channel) -> int:
    """Gives 32 bits for the shared state that these processes hold together, however it is sharded among them.

    They must all call this.
    """
    shared = [(tensor, param) for param in params for tensor in param.shared_tensors()]
    starts, end = [], 0
    for _, param in shared:
        starts.append(end + param.first_row * param.shape[1:].numel())
        end += param.shape.numel()
    sums = weighted_sums([tensor for tensor, _ in shared], starts)
    unsharded = sum(own for own, (_, param) in zip(sums, shared, strict=True) if not param.is_sharded)
    totals, copies = zip(*gather_sums([sum(sums) - unsharded, unsharded], member), strict=True)
    total = sum(totals) + sum(set(copies))  # equal copies count once
    return zlib.crc32((total % MODULUS).to_bytes(8, "little"))


def repair(link: Link, params: Sequence[TrainedParam]) -> bool:
    """Make the shared state alike again, and tell whether anything differed. Every member of `link` must call this.

    A part that differs takes its most common finite value; in a tie, that of the lowest replica.
    """
    if link.size == 1 or len({own for (own,) in link.gather_numbers([fingerprint_of(params, link.member)])}) == 1:
        return False
    shared = [(tensor, param.is_sharded) for param in params for tensor in param.shared_tensors()]
    copies = [tensor for tensor, sharded in shared if not sharded]
    equalise(link.member, copies, [False] * len(copies))  # only the copy of a member's first process has a vote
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
