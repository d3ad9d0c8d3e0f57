"""Runs the sample commands of docs/recipes.md as they are written there, and prints each metric before and after.

    make benchmark-recipes
    make benchmark-recipes FLAGS="--only small_vit --method dense"

Other flags go to the recipe. It fails if a run does, or if one does not improve its metric. The saving that it
prints is the log's `saving_over_dense`, which is against fp32 gradients.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import sample_data

ROOT = Path(__file__).parent.parent
OUTPUT = Path("runs/benchmark")
# The first of these that a recipe reports is the one to improve.
METRICS = ("perplexity", "bleu", "rougeL", "accuracy", "rewards/accuracies", "reward")


def documented_commands():
    """By the name of their YAML file."""
    text = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").replace("\\\n", " ")
    commands = map(shlex.split, re.findall(rf"^accelerate launch .* {sample_data.FOLDER}/.*$", text, re.MULTILINE))
    return {Path(command[command.index("--config") + 1]).stem: command for command in commands}


def measure(name, command, flags):
    """Whether the run improved its metric."""
    folder, log = OUTPUT / name, OUTPUT / f"{name}.log"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with log.open("w") as output:
        options = {"stdout": output, "stderr": subprocess.STDOUT, "env": os.environ | {"PATH": path}}
        if subprocess.run([*command, *flags, "--output_dir", folder], **options).returncode:
            print(f"{name:<24}failed; see {log}", flush=True)
            return False
    results = json.loads((folder / "all_results.json").read_text())
    found = {
        key: (results[f"eval_{key}_before"], results[f"eval_{key}"]) for key in METRICS if f"eval_{key}" in results
    }
    figures = "; ".join(f"{key} {before:.5g} -> {after:.5g}" for key, (before, after) in found.items())
    key, (before, after) = next(iter(found.items()))
    improved = after < before if key == "perplexity" else after > before
    print(
        f"{name:<24}{figures}; {results['saving_over_dense']:.0f}x fewer bytes" + "; NO GAIN" * (not improved),
        flush=True,
    )
    return improved


def main():
    commands = documented_commands()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", default=[""], help=f"Parts of these names: {', '.join(commands)}.")
    arguments, flags = parser.parse_known_args()
    chosen = [name for name in commands if any(part in name for part in arguments.only)]
    if not chosen:
        parser.error(f"--only fits none of {', '.join(commands)}")
    os.chdir(ROOT)
    sample_data.main()
    OUTPUT.mkdir(exist_ok=True)
    improved = [measure(name, commands[name], flags) for name in chosen]
    sys.exit(not all(improved))


if __name__ == "__main__":
    main()
