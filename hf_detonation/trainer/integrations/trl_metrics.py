"""Joins the metrics that TRL has computed on each replica into those of the whole run."""

import math
import re
from collections.abc import Sequence
from statistics import fmean, pvariance

Metrics = dict[str, list[float]]
"""For each, a value per micro-batch or per generation."""


def merge_metrics(everyone: Sequence[Metrics], rows: int) -> Metrics:
    """Minima, maxima and the spread of a generation's `rows` rewards by their own rules; all else by the mean."""
    merged = {}
    for name in dict.fromkeys(name for own in everyone for name in own):
        values = [own.get(name, []) for own in everyone]
        mean_name = "reward" if name == "reward_std" else re.sub("/std$", "/mean", name)
        means = [own.get(mean_name, []) for own in everyone]
        if len({len(each) for each in (*values, *means)}) > 1:  # some batches had no rows that it applies to
            merged[name] = [value for own in values for value in own]
        elif mean_name != name and rows > 1:
            merged[name] = [
                _spread(*pair, rows) for pair in zip(zip(*values, strict=True), zip(*means, strict=True), strict=True)
            ]
        else:
            merged[name] = [_combine(name, each) for each in zip(*values, strict=True)]
    return merged


def _combine(name: str, values: Sequence[float]) -> float:
    words = name.rpartition("/")[2].split("_")
    numbers = [value for value in values if not math.isnan(value)]
    if len(set(numbers)) < 2:
        return numbers[0] if numbers else math.nan
    return min(numbers) if "min" in words else max(numbers) if "max" in words else fmean(numbers)


def _spread(deviations: Sequence[float], means: Sequence[float], rows: int) -> float:
    pairs = [(each, mean) for each, mean in zip(deviations, means, strict=True) if math.isfinite(each + mean)]
    if not pairs:
        return math.nan
    within, between = fmean(each**2 for each, _ in pairs), pvariance([mean for _, mean in pairs])
    return math.sqrt(within + between * rows / (rows - 1))
