"""What `hf-detonation launch` learns from the coordinator, and tells the node's processes."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

VARIABLE = "HF_DETONATION_SEAT"


@dataclass(frozen=True)
class Seat:
    coordinator: str
    run: str
    nodes: list[dict[str, Any]]
    """As `views.Node` describes each. A node that is `late` sees itself alone."""
    node: int
    founding: int
    """The processes with which the run began."""
    lineage: str
    """The `run` of which this one is a restart, or else its own."""
    late: bool = False
    outranked: Sequence[str] = ()
    """The runs that were called off for a later checkpoint. Theirs are newer by the clock, and must not be taken."""
    interface: str | None = None
    """That of the link."""
    folder: str | None = None
    """Where the processes leave their `Signs` for `launch`."""

    @classmethod
    def taken(cls) -> "Seat | None":
        return cls(**json.loads(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None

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
    def first_view(self) -> dict[str, Any]:
        """That of a founding node."""
        own = {name: getattr(self, name) for name in ("run", "lineage", "founding")}
        members = {"members": self.nodes, "holders": [each["id"] for each in self.nodes]}
        return own | members | {"number": 0, "doubted": [], "reports": {}, "gone": {}}

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}
