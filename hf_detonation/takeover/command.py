"""Finds the script or the command that a user has named, and prepares its environment."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

VARIABLE = "HF_DETONATION_TAKEOVER"
"""It holds the folder of our `sitecustomize`."""
STORE = "HF_DETONATION_STORE"
"""It holds the launcher's `MASTER_ADDR`, `MASTER_PORT` and `WORLD_SIZE`, which a script may overwrite."""


def find_command(word: str, is_module: bool) -> list[str]:
    """The words that run it. A command of this Python's environment goes before one on the `PATH`."""
    if is_module:
        return [sys.executable, "-m", word]
    if Path(word).is_file():
        if not word.endswith((".py", ".sh")) and os.access(word, os.X_OK):
            return [os.path.abspath(word)]
        return [shutil.which("bash") or "/bin/sh" if word.endswith(".sh") else sys.executable, word]
    if found := shutil.which(word, path=_path()):
        return [found]
    raise ValueError(f"There is no file {word} on this machine, and no such command; check its path, or install it.")


def environment_for_takeover() -> dict[str, str]:
    startup = str(Path(__file__).with_name("startup"))
    own = {VARIABLE: startup, "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))}
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        own[STORE] = " ".join(os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"))
    return {"PYTHONUNBUFFERED": "1"} | os.environ | own | {"PATH": _path()}


def _path() -> str:
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
