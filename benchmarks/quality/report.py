"""The tables. Asking for a figure runs what it needs; under `--report`, a row without its runs is left out."""

from contextlib import suppress

from .outcomes import MBIT, Outcome
from .runs import NotMeasured
from .study import ADAMW, MAIN, METHODS
from .tasks import TASKS


def table(title, heads, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([title, "", lines[0], "|---" * len(heads) + "|", *lines[1:], ""]) if rows else ""


def _outcomes(runs, task, layout, names):
    found = {}
    for name in names:
        with suppress(NotMeasured):
            found[name] = Outcome(runs.tuned(task, layout, METHODS[name]))
    return found


def timed(runs, task):
    outcomes = _outcomes(runs, task, (2, 1), MAIN)
    with suppress(NotMeasured):
        seconds = dict(zip(MAIN, runs.step_seconds(task, [METHODS[name] for name in MAIN]), strict=True))
        if ADAMW in outcomes:
            return {name: Outcome(outcome.rows, seconds[name]) for name, outcome in outcomes.items()}
    return {}


def losses(runs, wanted):
    adamw, rows = _outcomes(runs, wanted.task, (2, 1), [ADAMW]).get(ADAMW), []
    for name, own in _outcomes(runs, *wanted).items():
        loss = f"{own.loss:.3f} " + ("(one seed)" if own.spread is None else f"± {own.spread:.3f}")
        ratio = f"{own.loss / adamw.loss:.3f}" if adamw else ""
        saving = f"{own.saving:.0f}x" if own.saving > 2 else ""
        rows.append([name, f"{own.lr:g}", loss, ratio, f"{own.accuracy:.1%}" if own.accuracy else "", saving])
    title = "{}, {} x {}".format(TASKS[wanted.task].title, *wanted.layout)
    return table(title, ["", "Rate", "Test loss", "Over AdamW", "Accuracy", "Fewer bytes"], rows)


def times(tasks):
    rows = []
    for task, outcomes in tasks.items():
        for name, own in outcomes.items():
            steps = own.steps_to(outcomes[ADAMW].loss)
            cells = [f"{steps * own.step_seconds(mbit):.0f}" if steps else "never" for mbit in MBIT]
            rows.append([TASKS[task].title, name, f"{1000 * own.compute_seconds:.0f}", *cells])
    heads = ["", "", "Step here, ms", *(f"{mbit} Mbit/s" for mbit in MBIT)]
    return table("Computed seconds until AdamW's final loss", heads, rows)


def trial(runs, tasks, settings):
    """The test rows stay out of this, since it serves to choose settings."""
    rows = []
    for task in tasks:
        ours, adamw = (
            runs.one(task, (2, 1), each, runs.best_rate(task, (2, 1), each)) for each in (settings, METHODS[ADAMW])
        )
        figures = f"{ours['search_loss'] / adamw['search_loss']:.3f}", f"{Outcome([ours]).saving:.0f}x"
        rows.append([TASKS[task].title, f"{ours['run']['lr']:g}", *figures])
    return table(str(settings), ["", "Rate", "Search loss over AdamW", "Fewer bytes"], rows)
