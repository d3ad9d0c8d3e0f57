"""The packages that only some commands need."""

from importlib.util import find_spec


def require_open() -> None:
    for name in ("torchft", "cryptography"):
        if find_spec(name) is None:
            raise ValueError(
                f"Open runs need {name}, which comes with the extra `open`. In the clone of this project, run "
                "`pip install '.[open]'`. It is built for x86 Linux only."
            )
