"""Runs first in every interpreter that the tests start. It imports no library, so a fresh interpreter stays fresh.

Importing torch and transformers makes a million objects that never die. The collector would walk them again and
again: during the import, whenever Accelerate frees memory, and at exit. Two searches, whose answers
are known, would take another tenth of the import's time.
"""

import atexit
import gc
import marshal
import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder

_CACHE = os.path.join(os.path.dirname(__file__), "__pycache__")


def spare_imports(phase, _):
    frame = sys._getframe() if phase == "start" else None
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame:
        gc.freeze()


def ask_frames_for_their_module(inspect):
    """For each operator that torch defines, `inspect` would resolve the path of every module so far."""
    search = inspect.getmodule

    def getmodule(thing, *rest):
        module = sys.modules.get(thing.f_globals.get("__name__")) if inspect.isframe(thing) else None
        is_known = module is not None and vars(module).get("__file__") == thing.f_code.co_filename
        return module if is_known else search(thing, *rest)

    inspect.getmodule = getmodule


def remember_the_list_of_models(import_utils):
    """transformers would read the source of every model. Each installation of it has a list of its own."""
    search, own = getattr(import_utils, "create_import_structure_from_path", None), os.stat(import_utils.__file__)
    path = os.path.join(_CACHE, f"models-{own.st_ino}-{own.st_ctime_ns}.{sys.implementation.cache_tag}")

    def recall(folder):
        import_utils.create_import_structure_from_path = search
        if os.path.basename(folder) != "models":
            return search(folder)
        with suppress(OSError), open(path, "rb") as file:
            return marshal.loads(file.read())
        found = search(folder)
        with suppress(OSError, ValueError):
            os.makedirs(_CACHE, exist_ok=True)
            with open(draft := f"{path}.{os.getpid()}", "wb") as file:
                marshal.dump(found, file)
            os.replace(draft, path)
        return found

    import_utils.create_import_structure_from_path = recall


class AfterImport:
    def __init__(self, changes):
        self._changes = changes

    def find_spec(self, name, path=None, target=None):
        if spec := name in self._changes and PathFinder.find_spec(name, path):
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), self._changes[name](module))
        return spec or None


_CHANGES = {"inspect": ask_frames_for_their_module, "transformers.utils.import_utils": remember_the_list_of_models}
sys.meta_path.insert(0, AfterImport(_CHANGES))
gc.set_threshold(50_000)
gc.callbacks.append(spare_imports)
atexit.register(gc.freeze)
