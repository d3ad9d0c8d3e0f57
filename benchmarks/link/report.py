"""The link benchmark's tables and plot."""

import statistics

from matplotlib.figure import Figure

from .contenders import NO_LINK, OURS, PEERS
from .turns import with_interval


def ratio(row):
    return statistics.mean(row["ratios"])


def line(row):
    place = f"2 x {row['shards']}, {row['mbit']} Mbit/s, {row['delay_ms']} ms"
    planned = f", plan {row['plan']['step_seconds']:.2f} s" if "plan" in row else ""
    figures = f"{row['seconds']:.2f} s, {with_interval(row['ratios'])} in {len(row['ratios'])} turns"
    figures += f", {row['bytes'] / 1e6:.3f} MB, peak {row['memory'] / 1e6:.0f} MB"
    return f"{row['name']:<24}{place:<30}{figures}{planned}"


def _by(rows, key):
    return {value: [row for row in rows if row[key] == value] for value in dict.fromkeys(row[key] for row in rows)}


def tables(rows):
    lines = []
    for shards, own in sorted(_by(rows, "shards").items()):
        links = sorted({(row["delay_ms"], -row["mbit"]) for row in own})
        heads = [f"{-mbit} Mbit/s" + f", {delay} ms" * bool(delay) for delay, mbit in links]
        alone = statistics.median(row["no_link_seconds"] for row in own)
        memory = max(row["no_link_memory"] for row in own)
        lines += [f"2 x {shards}: step time over that with no link, which is {alone:.2f} s", ""]
        lines += [f"| | MB per step | Peak MB | {' | '.join(heads)} |", "|---" * (len(links) + 3) + "|"]
        lines += [f"| {NO_LINK} | 0 | {memory / 1e6:.0f} |" + " 1 |" * len(links)]
        named = _by(own, "name")
        for name in filter(named.get, (*OURS, *PEERS)):
            cells = {(row["delay_ms"], -row["mbit"]): with_interval(row["ratios"]) for row in named[name]}
            sent = statistics.median(row["bytes"] for row in named[name]) / 1e6
            peak = max(row["memory"] for row in named[name]) / 1e6
            label = f"`{name}`" if name in OURS else name
            lines.append(f"| {label} | {sent:.3g} | {peak:.0f} | {' | '.join(cells.get(link, '') for link in links)} |")
        lines.append("")
    if planned := [row for row in rows if "plan" in row]:
        lines += ["| `plan` against the measurement | Median error | Largest | Within the target |", "|---" * 4 + "|"]
        for label, key, own, target in (
            ("Bytes", "link_bytes_per_step", "bytes", 0.05),
            ("Step time", "step_seconds", "seconds", 0.15),
        ):
            errors = [abs(row["plan"][key] / row[own] - 1) for row in planned]
            within = f"{sum(error <= target for error in errors)} of {len(errors)} within {target:.0%}"
            lines.append(f"| {label} | {statistics.median(errors):.1%} | {max(errors):.1%} | {within} |")
    return "\n".join(lines) + "\n"


def plot(rows, path):
    layouts, delays = sorted(_by(rows, "shards")), sorted(_by(rows, "delay_ms"))
    figure = Figure(figsize=(4.5 * len(delays) + 2, 3.5 * len(layouts)), layout="constrained")
    grid = figure.subplots(len(layouts), len(delays), squeeze=False, sharey=True)
    handles = {}
    for shards, panels in zip(layouts, grid, strict=True):
        for delay, axes in zip(delays, panels, strict=True):
            named = _by([row for row in rows if (row["shards"], row["delay_ms"]) == (shards, delay)], "name")
            for number, name in enumerate((*OURS, *PEERS)):
                if points := sorted((row["mbit"], ratio(row)) for row in named.get(name, ())):
                    style = "o-" if name in OURS else "x:"
                    (handles[name],) = axes.loglog(*zip(*points, strict=True), style, color=f"C{number}", markersize=4)
            axes.axhline(1, color="black", linewidth=0.5)
            axes.set(title=f"2 x {shards}, {delay} ms each way", xlabel="Mbit/s", ylabel="Step time over no link")
            axes.set_yticks(ticks := [1, 1.5, 2, 5, 10, 20, 50], map(str, ticks))
            axes.minorticks_off()
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
