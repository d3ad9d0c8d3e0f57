"""Keeps the tests' many processes from wasting their few cores. Where a measure is not possible, they are slower."""

import ctypes
import os
import subprocess
from contextlib import suppress
from pathlib import Path

_SOURCE = Path(__file__).with_name("gloo_lock.c")


def keep_gloo_from_spinning():
    """In the processes that start from now on. `gloo_lock.c` tells why it would."""
    with suppress(AttributeError, OSError):  # so that waking up does not preempt the lock's holder
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    library, others = _SOURCE.parent / "__pycache__/gloo_lock.so", os.environ.get("LD_PRELOAD", "")
    if str(library) in others or set(str(library)) & set(" :"):  # the list has no way to quote these
        return
    with suppress(OSError, subprocess.CalledProcessError):
        library.parent.mkdir(exist_ok=True)
        own = library.with_suffix(f".{os.getpid()}")  # another run may be using the library
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", _SOURCE, "-o", own, "-ldl"], check=True, capture_output=True)
        own.replace(library)
        ctypes.CDLL(library)  # if it cannot be loaded, every process would say so
        os.environ["LD_PRELOAD"] = f"{others} {library}".strip()
