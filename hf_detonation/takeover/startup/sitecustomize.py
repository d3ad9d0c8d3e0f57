"""Python runs this as it starts. It may be the Python of another environment, which lacks the package."""

import os
import sys
from contextlib import suppress
from importlib.util import find_spec


class _RefuseTraining:
    def find_spec(self, name: str, *unused: object) -> None:
        if name == "accelerate":
            raise RuntimeError(
                f"{sys.executable} lacks hf_detonation, so this command would train alone. Install hf-detonation in "
                "the same environment as the command."
            )


# This file hides the environment's own of the same name.
sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
_own = sys.modules.pop("sitecustomize")
with suppress(ModuleNotFoundError):
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
sys.modules.setdefault("sitecustomize", _own)

if os.environ.get("HF_DETONATION_TAKEOVER"):
    if find_spec("hf_detonation") is None:
        sys.meta_path.insert(0, _RefuseTraining())
    else:
        from hf_detonation.takeover.hooks import install

        install()
