"""`python -m hf_detonation script.py`: runs an unchanged script or command, whose training then becomes ours."""

import os
from argparse import REMAINDER

from .config.flags import Parser, add_setting_flags, export_settings
from .takeover.command import environment_for_takeover, find_command


def main() -> None:
    parser = Parser(
        prog="accelerate launch -m hf_detonation",
        description="Run an unchanged script or command under a launcher. Its Trainer, or its Accelerator and AdamW, "
        "then train with hf_detonation.",
        allow_abbrev=False,
    )
    add_setting_flags(parser)
    parser.add_argument("-m", "--module", action="store_true", help="run the script as `python -m` would")
    parser.add_argument("script", help="a file, or a command such as `trl`")
    parser.add_argument("script_flags", nargs=REMAINDER, metavar="its flags")
    arguments, unknown = parser.parse_known_args()
    parser.refuse(unknown)
    try:
        export_settings(arguments)
        command = [*find_command(arguments.script, arguments.module), *arguments.script_flags]
    except ValueError as error:
        parser.error(str(error))
    os.execve(command[0], command, environment_for_takeover())


if __name__ == "__main__":
    main()
