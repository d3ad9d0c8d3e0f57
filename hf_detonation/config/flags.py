"""Command lines: the settings as flags, and a parser that is lenient about spelling."""

import json
import os
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

import yaml

from . import settings_file
from .detonation_config import DetonationConfig


class Parser(ArgumentParser):
    """Its flags take dashes as well as underscores."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._flags: list[str] = []
        super().__init__(*args, **kwargs)
        self.set_defaults(parser=self)

    def add_argument(self, *names: Any, **options: Any) -> Action:
        flags = [name for name in names if name.startswith("--")]
        spellings = {own for name in flags for own in (name.replace("_", "-"), f"--{name[2:].replace('-', '_')}")}
        action = super().add_argument(*names, *sorted(spellings - {*names}), **options)
        action.option_strings = action.option_strings[: len(names)]  # so that the help shows one spelling
        self._flags += flags
        return action

    def refuse(self, unknown: Sequence[str]) -> None:
        """Ends the program if there are any such words, and names the flag that may be meant."""
        for word in (each.partition("=")[0] for each in unknown if each.startswith("-")):
            for close in get_close_matches(word, self._flags, n=1, cutoff=0.7):
                self.error(f"unrecognized arguments: {word}; did you mean {close}?")
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")


def add_setting_flags(parser: ArgumentParser) -> None:
    for each in fields(DetonationConfig):
        count = 2 if each.name == "betas" else None
        parser.add_argument(f"--{each.name}", type=_value, nargs=count, metavar="X", help=each.metadata["help"])


def export_settings(arguments: Namespace) -> None:
    """Checks the settings that were given as flags, and hands them to the processes that this one starts."""
    given = {each.name: own for each in fields(DetonationConfig) if (own := getattr(arguments, each.name)) is not None}
    if given:
        os.environ[settings_file.FLAGS_VARIABLE] = json.dumps(given, default=str)
        DetonationConfig()


def _value(text: str) -> Any:
    """As in a file of settings."""
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return text
