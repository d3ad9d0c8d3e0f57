"""Test loss against tokens, bytes and computed time."""

from matplotlib.figure import Figure

from .outcomes import MBIT
from .study import ADAMW, BEST, DEFAULT, MAIN


def _draw(axes, outcomes, per_step, label, logarithmic=True):
    for name, own in outcomes.items():
        style = {"linewidth": 2.2} if name in (DEFAULT, BEST) else {"linewidth": 1.2, "linestyle": "--"}
        axes.plot(own.steps * per_step(own), own.curve, label=name, color=f"C{MAIN.index(name)}", **style)
    axes.axhline(outcomes[ADAMW].loss, color="black", linewidth=0.5)
    axes.set(xlabel=label, xscale="log" if logarithmic else "linear")
    axes.tick_params(which="minor", labelbottom=False)


def _by_tokens(axes, outcomes):
    _draw(axes, outcomes, lambda own: own.task.batch * own.task.tokens_per_row / 1e3, "Thousands of tokens", False)


def _by_bytes(axes, outcomes):
    _draw(axes, outcomes, lambda own: own.bytes_per_step / 1e6, "Megabytes sent per node")


def _by_time(axes, outcomes, mbit):
    _draw(axes, outcomes, lambda own: own.step_seconds(mbit), f"Seconds at {mbit} Mbit/s (computed)", mbit < 100)


def all_curves(tasks, path):
    figure = Figure(figsize=(15, 2.7 * len(tasks) + 0.5), layout="constrained")
    grid = figure.subplots(len(tasks), 2 + len(MBIT), sharey="row", squeeze=False)
    for outcomes, (by_tokens, by_bytes, *by_time) in zip(tasks.values(), grid, strict=True):
        _by_tokens(by_tokens, outcomes)
        _by_bytes(by_bytes, outcomes)
        for axes, mbit in zip(by_time, MBIT, strict=True):
            _by_time(axes, outcomes, mbit)
        by_tokens.set_ylabel(f"{outcomes[ADAMW].task.title}: test loss")
    _save(figure, path)


def headline(outcomes, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_bytes, by_time = figure.subplots(1, 2, sharey=True)
    _by_bytes(by_bytes, outcomes)
    _by_time(by_time, outcomes, 100)
    by_bytes.set_ylabel("Held-out loss")
    _save(figure, path)


def _save(figure, path):
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)
