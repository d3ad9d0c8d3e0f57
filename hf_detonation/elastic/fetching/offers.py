"""What a node's script has saved, as it tells its `launch`."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from ... import checkpoint
from ..launching.status_files import StatusFiles

CHECKPOINT, BEST, MODEL, PRESENT = "checkpoint", "best", "model", "present"
"""The kinds. A `MODEL` is one that the script has saved, and the `PRESENT` one is written only when it is asked for."""
PART_OF_NAME = r"\w[\w .,+=@()-]{0,200}"
FILE_NAME = re.compile(rf"{PART_OF_NAME}(/{PART_OF_NAME}){{0,7}}")
"""No such name leads out of a folder."""
TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|(video_)?(pre)?processor_config)\.json|chat_template\.\w+"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|(tokenization|(image_)?processing)_\w+\.py"
)
"""What a script may save beside a model, in a call of its own."""
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".py", ".md")


class Offer(NamedTuple):
    run: str
    """Its identity."""
    step: int
    folder: str
    training: int = 0
    """How many trainings the script had begun. Each counts its steps anew."""
    written: Sequence[str] = ()
    """The files that a model's save has written. Its folder may hold the user's own too."""
    error: str = ""
    """Why the `PRESENT` model could not be written."""

    @property
    def told(self) -> list[object]:
        """What a reader learns."""
        return [self.run, self.step, Path(self.folder).name, self.training]


def write_offer(files: StatusFiles, kind: str, offer: Offer) -> None:
    staged = files.offer(f"new {kind}")
    files.put(staged, json.dumps(offer))
    with suppress(OSError):
        os.replace(staged, files.offer(kind))


def read_offer(files: StatusFiles, kind: str) -> Offer | None:
    return Offer(*json.loads(text)) if (text := files.read(files.offer(kind))) else None


def model_files(folder: Path) -> dict[str, tuple[int, int]]:
    """Those that could be part of a model, each with what changes when it is written."""
    found = {}
    for path in (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.suffix in _MODEL_SUFFIXES):
        with suppress(OSError):  # another process may delete it
            if FILE_NAME.fullmatch(name := path.relative_to(folder).as_posix()) and S_ISREG(
                (own := path.lstat()).st_mode
            ):
                found[name] = own.st_mtime_ns, own.st_size
    return found


def files_of(offer: Offer) -> list[str]:
    """What a copy needs. A checkpoint's folder, or one that was made for the reader, holds nothing else."""
    if checkpoint.is_ours(folder := Path(offer.folder)):
        return checkpoint.files_of_copy(folder, checkpoint.owner_of(folder) or offer.run)
    names = model_files(folder)
    return sorted(name for name in names if not offer.written or name in offer.written or TOKENIZER.fullmatch(name))
