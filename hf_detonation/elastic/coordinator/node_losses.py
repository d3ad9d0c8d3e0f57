"""Compares the nodes' own losses. All draw their rows from the same data, so a lasting difference shows a fault."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, median_high, median_low
from typing import NamedTuple

Losses = Sequence[Sequence[float]]
"""A node's latest steps, each as its number, its loss and its tokens."""

_LEAST_STEPS = 10
# A node stands out if it differs by this part of the others' loss, and by so many standard errors.
_LEAST_PART, _LEAST_ERRORS = 0.15, 5.0
# Most rows are easier than the mean, so a few of them often seem too good.
_LEAST_TOKENS_FOR_LOW = 0.25


class Comparison(NamedTuple):
    loss: float | None
    """The mean over the node's latest steps, by their tokens."""
    others_loss: float | None = None
    """What the other nodes have had in those steps."""
    stands_out: bool = False


def compare_losses(nodes: Sequence[Losses]) -> list[Comparison]:
    """Garbled data raises a loss, so of two nodes the higher one is named. Among more, a low one may be too."""
    by_step: dict[float, dict[int, float]] = defaultdict(dict)
    for node, own in enumerate(nodes):
        for step, loss, _ in own:
            by_step[step][node] = loss

    def compare(node: int, middle: Callable[[list[float]], float], sign: int) -> Comparison:
        """Each step is compared by itself, since the loss falls and a node may have come late."""
        own = nodes[node]
        loss = fmean([each[1] for each in own], [each[2] for each in own]) if own else None
        shared = [each for each in own if len(by_step[each[0]]) > 1]
        if len(shared) < _LEAST_STEPS:
            return Comparison(loss)
        steps, losses, tokens = zip(*shared, strict=True)
        others = [middle([theirs for at, theirs in by_step[step].items() if at != node]) for step in steps]
        gaps = [sign * (ours - theirs) for ours, theirs in zip(losses, others, strict=True)]
        gap, usual = fmean(gaps, tokens), fmean(others, tokens)
        error = math.hypot(*(weight * (each - gap) for each, weight in zip(gaps, tokens, strict=True))) / sum(tokens)
        return Comparison(loss, usual, gap > max(_LEAST_PART * abs(usual), _LEAST_ERRORS * error))

    high = [compare(node, median_high, 1) for node in range(len(nodes))]
    totals = [sum(each[2] for each in own) for own in nodes if own]
    if len(totals) < 3 or any(each.stands_out for each in high):
        return high
    enough = _LEAST_TOKENS_FOR_LOW * fmean(totals)
    return [
        compare(node, median_low, -1) if sum(each[2] for each in own) >= enough else high[node]
        for node, own in enumerate(nodes)
    ]
