"""Runs first in every interpreter that the tests start. It imports no library, so a fresh interpreter stays fresh.

Importing torch and transformers makes a million objects that never die. The collector would walk them again and
again: during the import, whenever Accelerate frees memory, and at exit.
"""

import atexit
import gc
import sys


def spare_imports(phase, _):
    frame = sys._getframe() if phase == "start" else None
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame:
        gc.freeze()


gc.set_threshold(50_000)
gc.callbacks.append(spare_imports)
atexit.register(gc.freeze)
