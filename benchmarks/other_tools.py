"""Runs other people's tools, unedited, on two unequal nodes, each in an environment of its own with this package."""

import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import torch
from processes import ROOT
from tools import compare

OLDEST = ["transformers==5.16.1", "accelerate==1.13.0", "datasets==4.8.4", "trl==1.9.0"]
# Each environment's packages, and the tools that run there.
ENVIRONMENTS = {
    "trl": (["trl"], ["trl sft", "trl dpo"]),
    "oldest": (OLDEST, ["trl sft", "trl dpo"]),
    "swift": (["ms-swift==4.6.0"], ["swift sft"]),
    "axolotl": (["axolotl==0.19.0"], ["axolotl train"]),
}
VERSIONS = "from importlib.metadata import version as v; print(*(f'{n} {v(n)}' for n in {}), sep=', ')"


def install(folder, packages):
    """In one call of pip, which so shows that our requirements fit theirs."""
    if not (python := folder / "bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", same_torch, *packages, "-e", ROOT], check=True)
    return python


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ENVIRONMENTS, default=list(ENVIRONMENTS))
    parser.add_argument("--environments", type=Path, default=ROOT / ".venv/tools", help="where they are kept")
    arguments = parser.parse_args()
    for name in arguments.only:
        packages, tools = ENVIRONMENTS[name]
        python = install(arguments.environments / name, packages)
        subprocess.run([python, "-c", VERSIONS.replace("{}", "('transformers', 'accelerate', 'datasets', 'trl')")])
        for tool in tools:
            with tempfile.TemporaryDirectory() as folder:
                result = compare(tool, Path(folder), python)
            print(
                f"{tool}: equal weights, every row once; the held-out loss falls from {result.first_loss:.4f} to "
                f"{result.loss:.4f}, which is {result.loss / result.own_loss:.3f} of the tool's own.",
                flush=True,
            )


if __name__ == "__main__":
    main()
