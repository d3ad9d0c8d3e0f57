"""The versions of other libraries on which the patches in this folder are tested."""

import sys
import warnings

from packaging.version import Version

# The oldest and the newest, each with all its patch releases.
TESTED = {
    "torch": ("2.13", "2.13"),
    "transformers": ("5.27", "5.27"),
    "accelerate": ("1.16", "1.16"),
    "peft": ("0.22", "0.22"),
    "trl": ("1.20", "1.20"),
    "sentence-transformers": ("6.3", "6.3"),
    "datasets": ("5.2", "5.2"),
}
_warned: set[str] = set()


def warn_if_untested() -> None:
    """Once for each library that is in use."""
    for name, (oldest, newest) in TESTED.items():
        found = getattr(sys.modules.get(name.replace("-", "_")), "__version__", None)
        if found and name not in _warned and not _minor(oldest) <= _minor(found) <= _minor(newest):
            _warned.add(name)
            tested = f"{oldest}.x" if oldest == newest else f"{oldest}.x to {newest}.x"
            warnings.warn(
                f"hf_detonation relies on internals of {name}, and is tested with {name} {tested}, not with {found}. "
                f"If the run fails or its results look wrong, run `pip install '{name}=={newest}.*'` on every node.",
                stacklevel=2,
            )


def _minor(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]
