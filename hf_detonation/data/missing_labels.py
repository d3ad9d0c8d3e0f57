"""Which labels, such as -1 and NA, stand for no class. The other labels tell."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

_GAP = re.compile(r"#?n/?a|<na>|nan|null|(?-i:None)|\\n|[?]", re.IGNORECASE)
_MINUS_ONE = re.compile(r"-1(\.0+)?")
# With a leading zero, as 007, it is a code and so text.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false", re.IGNORECASE)


def given_missing(labels: Sequence[object] | None) -> list[str]:
    names = [str(label).strip() for label in labels or ()]
    return [] if names == ["none"] else names


def missing_among(counts: Mapping[str, int]) -> list[str]:
    """Of the training labels, by their numbers of rows. None if that would leave fewer than two classes."""
    gaps = [name for name in counts if _GAP.fullmatch(name)]
    minus = [name for name in counts if _MINUS_ONE.fullmatch(name)]
    others = {name: rows for name, rows in counts.items() if name not in gaps + minus}
    numbers = [name for name in others if _NUMBER.fullmatch(name)]
    missing = gaps if len(numbers) == len(others) else []
    if len(numbers) in (0, len(others)) and not _is_scale(sum(counts[name] for name in minus), others):
        missing += minus
    return missing if len(counts) - len(missing) >= 2 else []


def _is_scale(rows: int, others: Mapping[str, int]) -> bool:
    """Whether -1, with that many `rows`, is a step on a scale. Beside 0 and 1 only its share can tell."""
    if len(others) < 2 or any(name[0] in "+-" for name in others):
        return True
    return {name.removesuffix(".0") for name in others} == {"0", "1"} and 2 * rows >= min(others.values())


def missing_beside(classes: Collection[str], labels: Collection[str]) -> list[str]:
    """Of the `labels` of a validation set, in which nothing can be a class that the training data lacks."""
    return [name for name in labels if name not in classes and (_GAP.fullmatch(name) or _MINUS_ONE.fullmatch(name))]


def missing_notes(places: Mapping[str, str], counts: Mapping[str, int], missing: Collection[str]) -> list[str]:
    """A warning for each label that may be meant the other way. `places` has where each first stands."""
    notes = []
    for name, place in places.items():
        if _GAP.fullmatch(name) or (_MINUS_ONE.fullmatch(name) and (name in missing or len(places) > len(missing) + 2)):
            done, wish = ("skipped", "make it a class") if name in missing else ("kept as a class", "skip them")
            now, other = (shlex.join(sorted(names)) or "none" for names in (missing, {*missing} ^ {name}))
            notes.append(
                f"{place}: the label {name!r} may be a class, or stand for a missing label. Its {counts[name]} row(s) "
                f"are {done}, as with --missing_labels {now}. To {wish}, pass --missing_labels {other}."
            )
    return notes
