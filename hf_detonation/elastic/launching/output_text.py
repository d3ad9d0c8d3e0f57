"""The end of a process's output, as a terminal would have left it."""

import re

MOST_CHARACTERS = 1 << 16
_COLOURS = re.compile(r"\x1b\[[0-9;]{0,40}[mKA]")
_ERROR = re.compile(r"(?:\[rank\d+\]: ?)?((?:[\w.]*(?:Error|Exception|Interrupt))(?:: .*)?|\S+(?: \S+)?: error: .*)")
_SIGNAL = re.compile(r"Signal \d+ \((\w+)\) received")
# A launcher reports in these that the process under it has failed.
_OF_LAUNCHERS = ("ChildFailedError", "CalledProcessError")


def with_more(text: str, more: str) -> str:
    """A progress bar keeps only its latest state, or it would soon crowd out all else."""
    done, _, last = text.rpartition("\n")
    *lines, last = (last + _COLOURS.sub("", more[-16 * MOST_CHARACTERS :])).split("\n")
    lines = [done] * ("\n" in text) + [_last_drawn(line) for line in lines]
    return "\n".join([*lines, _last_drawn(last) + "\r" * last.endswith("\r")])[-MOST_CHARACTERS:]


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


def last_error(text: str) -> str | None:
    """The line that says why a script has failed."""
    for line in reversed(text.splitlines()):
        if (found := _ERROR.fullmatch(line[:1000])) and not any(name in line for name in _OF_LAUNCHERS):
            return found[1]
    return f"It was ended by {signals[0]}" if (signals := _SIGNAL.findall(text)) else None
