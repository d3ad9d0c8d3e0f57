"""Class names, and their numbers, which depend on the names alone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from ..distributed.channel import Channel
from .readers.columns import plain

MAX_CLASSES = 100_000
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, then the rest by character, with class2 before class10."""

    def key(name: str) -> Any:
        if _NUMBER.fullmatch(name):
            return 0, Decimal(name), name
        return 1, [int(run) if index % 2 else run for index, run in enumerate(re.split("([0-9]+)", name))], name

    return sorted(names, key=key)


def some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + f" and {len(names) - 10} more" * (len(names) > 10)


def look_alikes(places: Mapping[str, str]) -> str | None:
    """A warning about two classes that may be one. `places` has where each name first stands."""
    seen: dict[str, str] = {}
    for name in places:
        other = seen.setdefault(re.sub(r"(?<=[0-9])\.0+$|\.$", "", plain(name)), name)
        if other != name:
            return (
                f"The labels {other!r} ({places[other]}) and {name!r} ({places[name]}) are taken as two classes. "
                "If they are one, spell them alike."
            )
    return None


def check_known(places: Mapping[str, str], classes: Sequence[str]) -> None:
    known = set(classes)
    if unknown := [name for name in places if name not in known]:
        raise ValueError(
            f"{places[unknown[0]]}: the training data has no class {some(unknown)}, only {some(classes)}. "
            "Correct or remove the rows with such a label, or add some to the training data."
        )


def agree_on_classes(world: Channel, classes: Sequence[str]) -> None:
    """Names the classes that a process lacks. Every process must call this."""
    everyone = [set(own) for own in world.gather_json(classes)]
    for rank, own in enumerate(everyone):
        if absent := in_order(set.union(*everyone) - own):
            other = next(index for index, names in enumerate(everyone) if absent[0] in names)
            raise ValueError(
                f"The processes differ in their classes: rank {rank} lacks {some(absent)}, unlike rank {other}. "
                "Give every node a whole copy of the same data."
            )
