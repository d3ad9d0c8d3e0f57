"""Which process of an open run reports, and what the next one must know to go on with the same tracker runs."""

from typing import Any

from ..distributed.channel import Channel
from .own_node import OwnNode

HANDOVER: dict[str, Any] = {}
"""Plain values that the main process notes as training begins. Every member has them, and passes them to a joiner."""


def main_node(run: OwnNode) -> str | None:
    """Give the eldest member's id. A node that is no member knows of none, whatever place its script is shown."""
    return None if run.roster.following else run.roster.members[0].id


def is_main_process(run: OwnNode) -> bool:
    return run.process == 0 and main_node(run) == run.roster.own.id


def share_handover(link: Channel) -> None:
    """Give all nodes the main one's `HANDOVER`. Every process of the link's nodes must call this."""
    HANDOVER.update(link.gather_json(HANDOVER)[0])
