"""`hf-detonation export`: one node's checkpoint as a plain Hugging Face model or adapter."""

from argparse import Namespace
from pathlib import Path
from typing import Any


def add_command(commands: Any) -> None:
    summary = "turn one node's checkpoint into a plain Hugging Face model or adapter"
    parser = commands.add_parser("export", help=summary, description=f"{summary.capitalize()}, in one process.")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint; or a folder of them, for its newest whole one")
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from .exporting import export

    print(f"Exported {export(arguments.checkpoint, arguments.output)} to {arguments.output}.")
