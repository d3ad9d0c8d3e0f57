"""Runs `hf-detonation launch` as users type it, against a coordinator on the loopback interface."""

import os
import subprocess
import sys
from contextlib import ExitStack


class Launches(ExitStack):
    """Each runs `train.py` in the `folder`, with its name as the first flag, and is killed at the end."""

    def __init__(self, client, folder):
        super().__init__()
        self._client, self._folder = client, folder

    def start(self, name, *flags, script_flags=(), prefix=(), words=None, **options):
        """`words` stand in place of the script and its flags."""
        log = self.enter_context((self._folder / f"{name}.log").open("w"))
        command = [sys.executable, "-m", "hf_detonation.cli", "launch", "--join", str(self._client.address)]
        command = [*prefix, *command, "--name", name, *flags, *(words or ["train.py", name, *script_flags])]
        changes = {"CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": str(self._folder / "cache")}
        options = {"stdout": log, "stderr": log, "cwd": self._folder, "env": os.environ | changes} | options
        process = self.enter_context(subprocess.Popen(command, start_new_session=True, **options))
        self.callback(process.kill)
        return process

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()
