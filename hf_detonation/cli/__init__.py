"""The `hf-detonation` command."""

from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from ..config.flags import Parser
from . import coordinate, demo, doctor, export, fetch, launch, leave, logs, plan, status, stop


def _version() -> str:
    try:
        return version("hf-detonation")
    except PackageNotFoundError:  # it runs from a clone
        return "unknown, since the package is not installed"


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="hf-detonation", description="Train one model on several machines over a slow link.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (demo, coordinate, launch, status, logs, fetch, stop, leave, doctor, export, plan):
        command.add_command(commands)
    arguments, flags = parser.parse_known_args(argv)
    if "passes_on_flags" not in arguments:
        arguments.parser.refuse(flags)
    arguments.flags = flags
    try:
        arguments.run(arguments)
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:  # the command's usage is no help with this
        parser.exit(2, f"{parser.prog}: error: {error}\n")
