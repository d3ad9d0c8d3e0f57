"""The end of each node's output, which the coordinator keeps for `hf-detonation logs`."""

from typing import NamedTuple

from ..launching.output_text import with_more

_MOST_NODES = 256


class _Output(NamedTuple):
    stream: str
    """It differs for each `launch` process."""
    end: int
    """How much of that stream has come."""
    text: str


class Outputs:
    """By the nodes' names, so that a node which is launched again adds to what it wrote before."""

    def __init__(self) -> None:
        self._outputs: dict[str, _Output] = {}

    def add(self, name: str, stream: str, start: int, end: int, text: str, is_all: bool) -> bool:
        """`text` is the stream from `start` to `end`. Unless it `is_all` that the node has, no gap is taken."""
        before = self._outputs.pop(name, _Output("", 0, ""))
        fits = (before.stream, before.end) == (stream, start)
        if fits or is_all:
            kept = before.text if fits or before.stream != stream else ""
            before = _Output(stream, end, with_more(kept, text))
        self._outputs = dict(list((self._outputs | {name: before}).items())[-_MOST_NODES:])
        return (before.stream, before.end) == (stream, end)

    def read(self, name: str | None) -> dict[str, str]:
        """That node's, or else all."""
        if name is not None and name not in self._outputs:
            there = f"choose among {', '.join(sorted(self._outputs))}" if self._outputs else "none has come yet"
            raise ValueError(f"The coordinator has no output of a node {name}; {there}.")
        return {own: each.text for own, each in sorted(self._outputs.items()) if name in (None, own)}
