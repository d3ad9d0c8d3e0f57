"""`hf-detonation status --watch` in a terminal: the progress, the loss as a curve, the nodes and the events."""

import math
from collections.abc import Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..elastic.coordinator.status import as_text, describe_event
from .status_text import COLUMNS, cell, headline, remarks

# Those that a narrow terminal keeps come first.
_BY_WORTH = ("Node", "State", "Loss", "Share", "Tokens/s", "Path", "Rate", "Round trip", "Waiting", "Last heard")
_SHORT_COLUMNS = ("Node", "Loss", "Share", "Path")
_USUAL_STATES = ("training", "finished", "left", "starting", "waiting")
_LONGEST_NAME, _LEAST_STATE, _LEAST_CURVE, _MOST_CURVE, _MOST_EVENTS = 20, 12, 4, 14, 6
# A braille letter has two columns of four dots. These are their bits, from the top.
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))


def draw(status: dict[str, Any], curve: Sequence[Sequence[float]], width: int, height: int) -> RenderableType:
    """It fits that many columns and lines. Nodes in trouble come first, and what does not fit is counted."""
    top: list[RenderableType] = [_line(headline(status), "bold")]
    if status["max_steps"]:
        top.append(Table.grid(expand=True))
        top[-1].add_row(ProgressBar(status["max_steps"], status["step"]))  # type: ignore[union-attr]
    said = [part for each in remarks(status) for part in Text(each, "yellow").wrap(Console(), width)][: height // 6]
    events = [_line(describe_event(each), "dim") for each in status["events"]]
    room = height - len(top) - len(said)
    least_curve, least_events = (_LEAST_CURVE + 1) * (len(curve) > 1), min(len(events), 2)
    nodes = _nodes(status["nodes"], width, max(room - least_curve - least_events, 2))
    events = events[-min(max(room - len(nodes) - least_curve, 1), _MOST_EVENTS) :]
    lines = min(room - len(nodes) - len(events) - 1, _MOST_CURVE)
    return Group(*top, *(_curve(curve, width, lines) if len(curve) > 1 and lines > 1 else ()), *nodes, *said, *events)


def _line(text: str, style: str = "") -> Text:
    return Text(as_text(text), style, no_wrap=True, overflow="ellipsis")


def _curve(points: Sequence[Sequence[float]], width: int, lines: int) -> list[Text]:
    steps, losses = zip(*points, strict=True)
    labels = [f"{max(losses):#.4g}", *[""] * (lines - 2), f"{min(losses):#.4g}"]
    margin = max(map(len, labels)) + 2
    letters, span = [[0] * (width - margin) for _ in range(lines)], (max(losses) - min(losses)) or 1.0
    dots, before = 2 * (width - margin), None
    for x in range(dots):
        first = x * len(losses) // dots
        own = losses[first : max((x + 1) * len(losses) // dots, first + 1)]
        y = round((max(losses) - sum(own) / len(own)) / span * (4 * lines - 1))
        for joined in range(min(y, y if before is None else before), max(y, before or 0) + 1):
            letters[joined // 4][x // 2] |= _DOTS[x % 2][joined % 4]
        before = y
    drawn = ("".join(chr(0x2800 + each) if each else " " for each in row) for row in letters)
    axis = f"{'loss':>{margin - 2}}  step {steps[0]}"
    rows = [
        Text.assemble((f"{label:>{margin - 2}} │", "dim"), (row, "cyan"))
        for label, row in zip(labels, drawn, strict=True)
    ]
    return [*rows, Text(axis + f"{steps[-1]}".rjust(width - len(axis)), "dim")]


def _nodes(nodes: list[dict[str, Any]], width: int, lines: int) -> list[Text]:
    """One to a line, or else those that are well side by side, with fewer figures."""
    troubled = [node for node in nodes if _is_troubled(node)]
    well = [node for node in nodes if not _is_troubled(node)]
    if len(nodes) < lines:
        return _table([*troubled, *well], _fitting(nodes, width))
    shown = troubled[: max(lines - 3 if well else lines - 2, 0)]
    rows = _table(shown, _fitting(shown, width))
    room = lines - len(rows) - 1
    for columns in range(len(_SHORT_COLUMNS), 1, -1):
        head, *short = _table(well, _SHORT_COLUMNS[:columns]) or [Text()]
        if len(short) <= room * (beside := max((width + 3) // (len(head) + 3), 1)):
            break
    is_whole = math.ceil(len(short) / beside) <= room and shown == troubled
    short = short[: max(room - (not is_whole), 0) * beside]
    count = math.ceil(len(short) / beside)
    if short:
        rows += [Text("   ").join(each) for each in ([head] * beside, *(short[at::count] for at in range(count)))]
    left_out = len(nodes) - len(shown) - len(short)
    return rows + [_line(f"and {left_out} more; `hf-detonation status` lists all", "dim")] * bool(left_out)


def _is_troubled(node: dict[str, Any]) -> bool:
    return node["state"] not in _USUAL_STATES or bool(node["stands_out"])


def _fitting(nodes: list[dict[str, Any]], width: int) -> list[str]:
    """A long state is cut, but it takes the room of all but the first few figures."""
    titles, left = list[str](), width + 2
    for title in (*_BY_WORTH, *(each for each in COLUMNS if each not in _BY_WORTH)):
        needed = _width_of(nodes, title)
        left -= 2 + (max(min(needed, width // 2), _LEAST_STATE) if title == "State" else needed)
        titles += [title] * (left >= 0 or len(titles) < 2)
    return [title for title in COLUMNS if title in titles]


def _width_of(nodes: list[dict[str, Any]], title: str) -> int:
    longest = max([len(title), *(len(cell(node, title)) for node in nodes)])
    return min(longest, _LONGEST_NAME) if title == "Node" else longest


def _table(nodes: list[dict[str, Any]], titles: Sequence[str]) -> list[Text]:
    widths = [_width_of(nodes, title) for title in titles]

    def row(cells: Sequence[str], style: str) -> Text:
        name = cells[0] if len(cells[0]) <= widths[0] else f"…{cells[0][1 - widths[0] :]}"  # names differ at their end
        others = (
            own if title == "State" else own.rjust(n) for own, title, n in zip(cells, titles, widths, strict=True)
        )
        return _line("  ".join([name.ljust(widths[0]), *list(others)[1:]]), style)

    rows = [row([cell(node, title) for title in titles], "red" * _is_troubled(node)) for node in nodes]
    return [row(titles, "bold"), *rows] if nodes else []
