"""What a node knows of another one, and what the protocol asks of the transport between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Header = Mapping[str, Any]
"""The part of a message that is JSON. Its `kind` says what it is."""

FINISHED = "its script has ended"
"""The goodbye of a node that has trained to the end."""


@dataclass(eq=False)
class Peer:
    """Another node of the view. The times are those of the protocol's clock."""

    id: str
    name: str
    heard: float
    """When it last showed that it lives."""
    connected: bool = False
    """Whether there has been a path to it."""
    moved: float = 0.0
    """When a large message last made progress in either direction, or it last said that it was catching up."""
    caught_up: int = 0
    """Its own count of its progress in catching up."""
    occupation: str | None = None
    """What its script does, if that is no part of a step."""
    was_occupied: float = 0.0
    """When it last told of an occupation."""
    goodbyes: int = 0
    """On how many of the two streams it has said goodbye."""
    goodbye: str | None = None
    """Why it will send no more, once all that it has sent is here."""


class Transport(Protocol):
    """Carries messages between this node and its peers. None of these calls waits for another node.

    A pair has two streams, so that a few numbers never queue behind a payload. Each delivers its messages once and in
    order, until either side disconnects. The transport calls `PeerTable.receive`, `lose` and `tick`.
    """

    def connect(self, own: str, peer: Peer) -> None:
        """Messages pass once both sides have called this."""

    def disconnect(self, peer: Peer) -> None:
        """Drops what is still on its way."""

    def send(self, peers: Sequence[Peer], header: Header, *bodies: np.ndarray, large: bool | None = None) -> None:
        """The bodies arrive as one. The message's size picks the stream, unless `large` does."""

    def set_pulse(self, header: Header) -> None:
        """Sends this to all peers every second, even while the script stands still."""
