"""A small file in `output_dir` that says which open run a node took part in there, and whether it has finished."""

import json
import os
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FINISHED_ELSEWHERE = (
    "The run has finished without this node, which so has no final model. Take it from a node that was there at the "
    "end. To start anew, use `hf-detonation launch --fresh`."
)


@dataclass
class RunRecord:
    identity: str
    written: int
    """In nanoseconds."""
    setup: dict[str, Any]
    """The arguments, settings, model and data."""
    node: str
    """Nodes that share the folder write the same record."""
    request: str
    """What the script had passed as `resume_from_checkpoint`."""
    passed_over: list[str] = field(default_factory=list)
    """The other runs whose checkpoints were in the folder."""
    last_step: int | None = None
    """Set when `train` returns."""
    was_stopped: bool = False
    """Whether a callback ended the training early."""
    finished: bool = False
    """Set by `launch` when the script has ended well, and so has saved whatever it saves."""
    command: str = ""
    """A checksum of the command, if its script trained several times."""

    @staticmethod
    def path(output_dir: str, call: int) -> Path:
        """Each call of `train` has its own. Uploads to the Hub leave out names that start so."""
        return Path(output_dir, f"_open-run-{call}.json").absolute()

    @classmethod
    def read(cls, path: Path) -> "RunRecord | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(path.read_bytes()))
        return None

    def write(self, path: Path) -> None:
        """A full disk does not stop the run. The checkpoints alone then say how it stands."""
        staged = path.with_suffix(f".{secrets.token_hex(4)}")
        with suppress(OSError):
            try:
                staged.write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")
                os.replace(staged, path)
            finally:
                staged.unlink(missing_ok=True)


def finished_message(what: str) -> str:
    return f"{what} has finished, so there is nothing to train. To start anew, use `hf-detonation launch --fresh`."
