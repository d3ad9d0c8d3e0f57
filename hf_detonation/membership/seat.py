"""What `hf-detonation launch` learns from the coordinator, and tells the node's processes."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

VARIABLE = "HF_DETONATION_SEAT"


@dataclass(frozen=True)
class Seat:
    coordinator: str
    run: str
    nodes: list[dict[str, Any]]
    """The `id`, `name` and `processes` of each. A node that is `late` sees itself alone."""
    node: int
    late: bool = False
    interface: str | None = None
    """That of the link."""
    retry_file: str | None = None
    """Where a process tells `launch` to wait for other nodes, and then start it again."""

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

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}
