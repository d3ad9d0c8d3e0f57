"""What one bucket puts on the link, in each of the ways in which it may travel.

gloo sends a message only once its receiver has asked for it, so each costs a round trip, and a notice each way.
"""

import math
from typing import NamedTuple

from ...compression import wire
from ...distributed.channel import gather_bytes, goes_direct, goes_in_pairs, sum_bytes

_SEGMENT_BYTES = 1 << 20  # gloo's all-reduce moves pieces of this size, two at a time
_PACKET_BYTES, _HEADER_BYTES, _NOTICE_BYTES = 1448, 66, 48


class Traffic(NamedTuple):
    """Of one process."""

    payload_bytes: float
    """As the log counts them."""
    messages: int
    round_trips: int

    @property
    def link_bytes(self) -> float:
        """With gloo's notices, Ethernet's and TCP's headers, and the acknowledgements of what comes back."""
        if not self.messages:
            return 0.0
        size = self.payload_bytes / self.messages + _NOTICE_BYTES
        packets = math.ceil(size / _PACKET_BYTES)
        acknowledgements = 2 + min(packets / 2, 16 + packets / 16)
        return self.messages * (
            size + _HEADER_BYTES * (packets + acknowledgements) + 2 * (_NOTICE_BYTES + _HEADER_BYTES)
        )


def summed(nbytes: int, nodes: int) -> Traffic:
    segments = max(2, math.ceil(nbytes / _SEGMENT_BYTES / nodes))
    return Traffic(sum_bytes(nbytes, nodes), 2 * (nodes - 1) * segments, (nodes - 1) * segments)


def gathered(nbytes: int, nodes: int) -> Traffic:
    direct = goes_in_pairs(nbytes, nodes) or goes_direct(nbytes, nodes)
    return Traffic(gather_bytes(nbytes, nodes), (nodes - 1) * (1 if direct else 2), 1 if direct else nodes - 1)


def in_stages(nbytes: int, merged_bytes: int, nodes: int) -> Traffic:
    """On average over the nodes. Each part and each result has a trailer of its own."""
    shared = nbytes + merged_bytes - 2 * wire.TRAILER_BYTES
    return Traffic((nodes - 1) * (shared / nodes + 2 * wire.TRAILER_BYTES), 2 * (nodes - 1), 2)
