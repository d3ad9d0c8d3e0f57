"""What `hf-detonation launch` learns from the coordinator, and tells the node's processes."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from ..protocol import views

VARIABLE = "HF_DETONATION_SEAT"
IDENTITY = "the identity of the run"
"""A fact: the `identity` that its checkpoints hold, the time at which it `began`, and checksums of its `setup` and
its `folder`."""


@dataclass(frozen=True)
class Seat:
    coordinator: str
    run: str
    nodes: list[dict[str, Any]]
    """As `views.Node` describes each. A node that is `late` sees itself alone."""
    node: int
    founding: int
    """The processes with which the run began."""
    late: bool = False
    predecessor: dict[str, Any] | None = None
    """Of the coordinator's run before this one: its `IDENTITY` fact, and whether it has `finished`."""
    fresh: bool = False
    """Whether `launch` was told to start anew."""
    has_model: bool = False
    """Whether the same command has finished a run on this node, which the others may be ending just now."""
    trial_rank: int | None = None
    """Set if the script runs by itself, only to find out if its run has finished. No coordinator hears of it."""
    command: str = ""
    """A checksum of what `launch` was told to run."""
    folder: str | None = None
    """Where the processes leave their `StatusFiles` for `launch`."""

    @classmethod
    def taken(cls) -> "Seat | None":
        return cls(**json.loads(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None

    @property
    def is_trial(self) -> bool:
        return self.trial_rank is not None

    @property
    def first_rank(self) -> int:
        """The rank that this node's first process is shown as it starts. A late node is not the main one."""
        if self.trial_rank is not None:
            return self.trial_rank
        return 1 if self.late else sum(self.sizes[: self.node])

    @property
    def sizes(self) -> list[int]:
        return [each["processes"] for each in self.nodes]

    @property
    def names(self) -> list[str]:
        return [each["name"] for each in self.nodes]

    @property
    def id(self) -> str:
        return self.nodes[self.node]["id"]

    @property
    def first_view(self) -> views.View:
        """That of a founding node."""
        return views.first_view(self.run, self.nodes)

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}
