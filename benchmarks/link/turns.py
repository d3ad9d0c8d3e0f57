"""A contender and a run with no link take turns, so that a machine that speeds up or slows down bends no ratio."""

import math
import statistics
import time

from scipy import stats

_LEAST_TURNS = 3


def half_width(ratios):
    """Of the 95% confidence interval of their mean."""
    return stats.t.ppf(0.975, len(ratios) - 1) * statistics.stdev(ratios) / math.sqrt(len(ratios))


def with_interval(ratios):
    return f"{statistics.mean(ratios):.2f} ± {half_width(ratios):.2f}"


def take_turns(team, alone, steps, skip, alone_steps, precision, most_seconds):
    """Until the interval is within the share `precision` of the mean, or the time is up.

    A turn's ratio is its mean step over that of the no-link steps just before and after it.
    """
    deadline, turns, baselines = time.monotonic() + most_seconds, [], [alone.take(alone_steps)]
    ratios, seconds = [], []
    while len(turns) < _LEAST_TURNS or (
        time.monotonic() < deadline and half_width(ratios) > precision * statistics.mean(ratios)
    ):
        turns.append(team.take(steps, skip))
        baselines.append(alone.take(alone_steps))
        seconds.append(statistics.mean(turns[-1].seconds))
        ratios.append(seconds[-1] / statistics.mean(baselines[-2].seconds + baselines[-1].seconds))
    return {
        "ratios": ratios,
        "seconds": statistics.mean(seconds),
        "no_link_seconds": statistics.mean(step for each in baselines for step in each.seconds),
        "bytes": statistics.mean(each.bytes_sent for each in turns) / steps,
        "memory": turns[-1].memory_bytes,
        "no_link_memory": baselines[-1].memory_bytes,
    }
