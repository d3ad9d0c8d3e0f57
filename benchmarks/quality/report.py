"""The tables. Asking for a figure runs what it needs; under `--report`, a row without its runs is left out."""

from contextlib import suppress

from .outcomes import MBIT, Outcome
from .runs import NotMeasured
from .study import ADAMW, DEFAULT, FACTORS, MAIN, METHODS
from .tasks import TASKS


def _table(title, heads, rows):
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


def losses(runs, table):
    adamw, rows = _outcomes(runs, table.task, (2, 1), [ADAMW]).get(ADAMW), []
    for name, own in _outcomes(runs, *table).items():
        loss = f"{own.loss:.3f} " + ("(one seed)" if own.spread is None else f"± {own.spread:.3f}")
        ratio = f"{own.loss / adamw.loss:.3f}" if adamw else ""
        saving = f"{own.saving:.0f}x" if own.saving > 2 else ""
        rows.append([name, f"{own.lr:g}", loss, ratio, f"{own.accuracy:.1%}" if own.accuracy else "", saving])
    title = "{}, {} x {}".format(TASKS[table.task].title, *table.layout)
    return _table(title, ["", "Rate", "Test loss", "Over AdamW", "Accuracy", "Fewer bytes"], rows)


def rates(runs, tasks):
    rows = []
    for task, outcomes in tasks.items():
        adamw = outcomes[ADAMW]
        rows.append([TASKS[task].title, f"{adamw.lr:g}"])
        for factor in FACTORS:
            rows[-1].append("")
            with suppress(NotMeasured):
                own = runs.one(task, (2, 1), METHODS[DEFAULT], round(factor * adamw.lr, 12))
                rows[-1][-1] = f"{own['curve'][-1] / adamw.rows[0]['curve'][-1]:.3f}"
    title = "The default at multiples of AdamW's best rate: test loss over AdamW's, with one seed"
    return _table(title, ["", "AdamW's rate", *(f"{factor:g}x" for factor in FACTORS)], rows)


def times(tasks):
    rows = []
    for task, outcomes in tasks.items():
        for name, own in outcomes.items():
            steps = own.steps_to(outcomes[ADAMW].loss)
            cells = [f"{steps * own.step_seconds(mbit):.0f}" if steps else "never" for mbit in MBIT]
            rows.append([TASKS[task].title, name, f"{1000 * own.compute_seconds:.0f}", *cells])
    heads = ["", "", "Step here, ms", *(f"{mbit} Mbit/s" for mbit in MBIT)]
    return _table("Computed seconds until AdamW's final loss", heads, rows)


def trial(runs, tasks, settings):
    """The test rows stay out of this, since it serves to choose settings."""
    rows = []
    for task in tasks:
        ours, adamw = (
            runs.one(task, (2, 1), each, runs.best_rate(task, (2, 1), each)) for each in (settings, METHODS[ADAMW])
        )
        figures = f"{ours['search_loss'] / adamw['search_loss']:.3f}", f"{Outcome([ours]).saving:.0f}x"
        rows.append([TASKS[task].title, f"{ours['run']['lr']:g}", *figures])
    return _table(str(settings), ["", "Rate", "Search loss over AdamW", "Fewer bytes"], rows)
