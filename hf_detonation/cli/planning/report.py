"""Words the advice of `plan`, for a terminal of 80 columns."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from ...elastic.coordinator.paths import describe_rate, describe_trip
from ...fitting.choosing import Fit
from . import gpus
from .advice import Advice, hides_link
from .estimates import Estimate
from .losses import most_with_delay, rate_factor
from .memory import least_host_gigabytes, room_of
from .nodes import MBIT, Node
from .open_costs import OpenCost

_WIDTH, _LABEL = 80, 10
_MARKS = ("", "*", "+", "!")
_Cells = dict[str, str]
"""By the head of their column, whose two lines a `|` parts."""


class Report:
    def __init__(self, advice: Advice, learning_rate: float | None) -> None:
        self._advice, self._learning_rate = advice, learning_rate
        self._estimator, self._request = advice.estimator, advice.estimator.request
        self._nodes = self._request.nodes

    def __str__(self) -> str:
        parts = [self._heading(), self._table(), self._notes(), self._choice()]
        if self._nodes[0].gpu is not None:
            parts.append(self._fits())
        if self._request.is_open:
            parts.append(self._open_run())
        return "\n\n".join("\n".join(part) for part in parts)

    def _heading(self) -> Iterator[str]:
        request, model, nodes = self._request, self._estimator.model, self._nodes
        millions = model.trained / 1e6
        yield from _wrapped(f"{model.name}, {millions:,.1f}M trainable parameters")
        if request.is_open:
            yield f"An open run of {_count(len(nodes), 'node')}, with {_count(int(request.rows), 'row')} in a step"
        else:
            yield f"{len(nodes)} nodes x {nodes[0].processes} shards under a launcher; --open plans an open run"
        if request.step_seconds is None:
            estimate = f" at {gpus.UTILISATION:.0%} of the GPUs' peak. That has never been compared with a real GPU"
            is_measured = all(node.tokens_per_second for node in nodes)
            seconds = _figure(self._estimator.no_link_seconds)
            yield from _wrapped(f"With no link, a step would take about {seconds} s{estimate * (not is_measured)}.")
        for remark in request.remarks:
            yield from _wrapped(remark)

    def _table(self) -> Iterator[str]:
        rows = [*self._advice.rows, *filter(None, [self._advice.own])]
        labels = [_flags(row.settings).removeprefix("--method ") for row in rows]
        return _columns("Settings", labels, list(map(self._cells, rows)))

    def _cells(self, row: Estimate) -> _Cells:
        loss = self._advice.loss_of(row)
        fullest = max(zip(row.fits, self._nodes, strict=True), key=lambda each: _fullness(*each))[0]
        cells = {
            "Loss|(nodes)": "?" if loss is None else f"{loss.over_adamw:.3f} ({loss.replicas})",
            "|Rate": f"{rate_factor(row.settings, self._advice.task):g}x",
            "MB a|step": _figure(row.cost.bytes_per_step / 1e6),
            "Memory|GB": _memory(fullest),
            "Disk|GB": _figure(row.disk_bytes / 1e9),
        }
        if row.join_seconds:
            cells["Join|min"] = _minutes(max(row.join_seconds))
        cells["Step|s"] = _figure(row.cost.step_seconds) if row.is_timed else "?"
        return cells | {"Over|no link": f"{row.over_no_link:.2f}x" if row.is_timed else "?"}

    def _notes(self) -> Iterator[str]:
        advice, gpu = self._advice, self._nodes[0].gpu
        notes = [
            f"Loss is over AdamW's, in short runs of small models ({advice.task}) on so many nodes; ? is not measured.",
            "Rate is over AdamW's learning rate. MB are what a node sends. Disk is one checkpoint on one node, and a "
            "save needs room for one more.",
        ]
        if len(self._nodes) > most_with_delay(advice.task):
            notes.append("Without local steps, delay costs more loss with every node, so it is not advised here.")
        if self._request.is_open:
            notes.append("Join is the longest that one more node like these needs to catch up.")
        if gpu is None:
            notes.append(
                "Memory is a process's, without activations, frozen weights and gathered layers; --gpu adds those."
            )
        else:
            size = f" its {gpu.gigabytes:.3g} GB" * all(node.gpu == gpu for node in self._nodes)
            notes.append(
                f"Memory is the fullest GPU's, with micro-batches of {self._request.micro_batch_tokens:,} tokens at 16 "
                f"bits. A * fits{size} only with gradient checkpointing or a leaner state, a + only with offload, "
                "and a ! not at all."
            )
        if self._estimator.kernel is None:
            notes.append("Compression is left out: run this on a GPU to have it timed.")
        else:
            on_cpu = self._estimator.device.type == "cpu"
            notes.append(
                f"Compression was timed on {'one core of this CPU; for GPUs, pass --gpu' if on_cpu else 'this GPU'}."
            )
        if not all(row.is_timed for row in advice.rows):
            notes.append("Muon's arithmetic is not known without --gpu, so its rows are not chosen.")
        return (line for note in notes for line in _wrapped(note))

    def _choice(self) -> Iterator[str]:
        advice, best, rate = self._advice, self._advice.best, self._learning_rate
        formats = self._request.formats
        if best is None:
            short = [n for n in range(len(self._nodes)) if not any(row.fits[n].fits for row in advice.rows)]
            where = f" {_numbers(short)}" if 0 < len(short) < len(self._nodes) else ""
            leaner = "--weight_bits 16, " * (formats.get("weight_bits") != 16)
            yield from _wrapped(
                f"The model does not fit{where}. {'Leave --memory out, give' if 'memory' in formats else 'Give'} a "
                f"node more GPUs or host memory, shorten the micro-batch, or use {leaner}--lora_r or --load_in_4bit."
                f"{' --learning_rate is not used, since nothing is chosen.' * (rate is not None)}"
            )
        else:
            if not advice.can_hide:
                longer = "global_batch_size" if self._request.is_open else "gradient_accumulation_steps"
                yield from _wrapped(f"No method hides this link. Longer steps would: raise {longer}, or sync_every.")
            factor = rate_factor(best.settings, advice.task)
            said = f"{f'{factor:g} times ' * (factor != 1)}the one that you use with AdamW"
            yield from _wrapped(_config(best.settings | formats), "Choose")
            yield from _wrapped(_flags(best.settings | formats), "As flags", " \\")
            yield from _wrapped(said if rate is None else f"{factor * rate:g}, which is {said}", "Rate")
            if self._nodes[0].gpu is not None:
                saving = [n for n, each in enumerate(best.fits) if each.checkpointing]
                where = f" on {_numbers(saving)}" if 0 < len(saving) < len(self._nodes) else ""
                yield from _wrapped(f"{'only with' if saving else 'without'} gradient checkpointing{where}", "It fits")
            if factor != 1 and advice.best_at_same_rate is not None:
                yield from _wrapped(f"{_config(advice.best_at_same_rate.settings | formats)} keeps your rate", "Or")
        if (own := advice.own) is not None:
            link = "hide the link" if hides_link(own) else "do not hide the link" if own.is_timed else "need --gpu"
            yield f"Your own settings, in the last row, {link if own.fits_all else 'do not fit'}."
        if self._request.is_open and len(self._nodes) > 1 and (usual := advice.with_no_settings).fits_all:
            does = (
                f"leaves delay off, since {advice.why_no_delay}"
                if advice.why_no_delay
                else "turns delay=1 on by itself"
            )
            step = f"{_figure(usual.cost.step_seconds)} s, which is {usual.over_no_link:.2f} times that with no link"
            yield from _wrapped(f"With no settings, a Trainer's run {does}. A step then takes {step}.")

    def _shown(self) -> tuple[Estimate, str]:
        """Give the row whose nodes are shown one by one, and the words for its settings."""
        advice = self._advice
        words = "your own" if advice.own else "the chosen" if advice.best else "no"
        return advice.own or advice.best or advice.with_no_settings, f"with {words} settings"

    def _fits(self) -> Iterator[str]:
        row, settings = self._shown()
        yield f"How each node fits itself, {settings}:"
        lines = list(map(_describe_fit, row.fits, self._nodes, row.kept_bytes))
        for line, alike in groupby(range(len(lines)), lines.__getitem__):
            yield from _wrapped(line, f"Node {_span(list(alike))} ")

    def _open_run(self) -> Iterator[str]:
        network, (row, settings) = self._estimator.network, self._shown()
        cost = row.cost
        assert isinstance(cost, OpenCost)
        yield f"The nodes, {settings}:"
        labels, cells = [], []
        lines = [(_gpus(node), self._node_cells(row, cost, n)) for n, node in enumerate(self._nodes)]
        for (name, own), alike in groupby(range(len(lines)), lines.__getitem__):
            labels.append((_span(list(alike)), name))
            cells.append(own)
        width = max(len(span) for span, _ in labels)
        yield from _columns("Node", [f"{span:{width}}  {name}" for span, name in labels], cells)
        if resting := [n for n, share in enumerate(row.shares) if not share]:
            yield from _wrapped(
                f"There are no rows for {_numbers(resting)}, which would only slow the run. A larger "
                "--global_batch_size would leave time for some."
            )
        if cost.bytes_per_step:
            yield ""
            way = "are merged in stages" if cost.in_stages else "go from each node to every other"
            yield from _wrapped(
                f"Payloads {way}. An exchange takes {_figure(cost.exchange_seconds)} s, with "
                f"{_count(cost.round_trips, 'round trip')} of {describe_trip(network.round_trip_seconds)}. Its "
                f"limit is {cost.limit}. The nodes wait for {_figure(cost.waiting_seconds)} s in a step of "
                f"{_figure(cost.step_seconds)} s.",
                "Exchange",
            )
            yield from _wrapped(self._relay(cost), "Relay")
        if late := [n for n, seconds in enumerate(row.join_seconds) if math.isinf(seconds)]:
            needed = describe_rate(cost.followed_bytes_per_step / cost.step_seconds)
            yield from _wrapped(
                f"A new node must take in {needed} just to keep up, so one like {_numbers(late)} never catches up. "
                "Start all nodes together, with --start_nodes.",
                "Join",
            )

    def _node_cells(self, row: Estimate, cost: OpenCost, number: int) -> _Cells:
        node, fit, share = self._nodes[number], row.fits[number], row.shares[number]
        down, up = (_figure(each / MBIT) for each in (node.down, node.up))
        return {
            "Link|Mbit/s": up if up == down else f"{down}/{up} up",
            "Trip|ms": _figure(1000 * node.round_trip_seconds),
            "Open|port": "yes" if node.is_reachable else "no",
            "|Rows": f"{share:,}",
            "|Share": _percent(share / self._request.rows),
            "Memory|GB": _memory(fit),
            "|Fits": "?" if node.gpu is None else "yes" if fit.fits else "no",
            "MB a|step": _figure((cost.bytes_per_step + cost.relay_bytes_per_step * node.has_coordinator) / 1e6),
            "Join|min": _minutes(row.join_seconds[number]),
        }

    def _relay(self, cost: OpenCost) -> str:
        network = self._estimator.network
        if not network.relayed_pairs:
            return 'None, since each pair has a node with an open port. Add "behind NAT" to a --node that has none.'
        host = next((n for n, node in enumerate(self._nodes) if node.has_coordinator), None)
        rate = network.relay_rate
        load, whose = cost.relay_bytes_per_step / cost.step_seconds, "its" if host is None else f"node {host + 1}'s"
        return (
            f"For {_count(network.relayed_pairs, 'pair')} of nodes, the coordinator takes in and sends out "
            f"{_figure(cost.relay_bytes_per_step / 1e6)} MB a step. That fills {_percent(load / rate)} of "
            f"{whose} {describe_rate(rate)}, and sends "
            f"{_figure(load * 3600 / 1e9)} GB an hour. An open port on a node makes its paths direct."
        )


def _columns(title: str, labels: Sequence[str], rows: Sequence[_Cells]) -> Iterator[str]:
    """Lay out a table. A label that leaves its cells no room gets lines of its own."""
    lines = [*zip(*(head.split("|") for head in rows[0]), strict=True), *(tuple(row.values()) for row in rows)]
    widths = [max(map(len, column)) + 1 for column in zip(*lines, strict=True)]
    gap = int(sum(widths) + len(widths) + min(max(map(len, labels)), 23) <= _WIDTH)
    room = min(_WIDTH - sum(widths) - gap * len(widths), max(map(len, [title, *labels])))
    for label, cells in zip(["", title, *labels], lines, strict=True):
        figures = "".join(cell.rjust(width + gap) for cell, width in zip(cells, widths, strict=True))
        if len(label) > room:
            yield from _wrapped(label)
        yield (label if len(label) <= room else "").ljust(room) + figures


def _wrapped(text: str, label: str = "", ending: str = "") -> list[str]:
    """Keep a flag with its value, and a number with its unit. `ending` goes on each line but the last."""
    indent, glue = " " * max(_LABEL, len(label)) * bool(label), "\N{NO-BREAK SPACE}"
    text = re.sub(r"(--\w+) (?=\d)|(\d) (?=(?:m?s|[MG]B|Mbit/s)\b)", rf"\1\2{glue}", text)
    lines = textwrap.wrap(text, _WIDTH - len(indent) - len(ending), break_on_hyphens=False, break_long_words=False)
    return (label.ljust(len(indent)) + f"{ending}\n{indent}".join(lines)).replace(glue, " ").splitlines()


def _fullness(fit: Fit, node: Node) -> tuple[int, float]:
    return _MARKS.index(_mark(fit)), fit.need.device / (node.gpu.gigabytes if node.gpu else 1)


def _mark(fit: Fit) -> str:
    return _MARKS[3 if not fit.fits else 2 if fit.choice.offloads else fit.checkpointing or fit.choice.is_narrow]


def _describe_fit(fit: Fit, node: Node, kept_bytes: float) -> str:
    room = room_of(node)
    assert room.device is not None
    way = f"memory={fit.choice.name!r}{' with gradient checkpointing' * fit.checkpointing}"
    needs = f"{_figure(fit.need.device / 1e9)} GB of each GPU's usable {_figure(room.device / 1e9)} GB"
    if kept_bytes:
        needs += f" (copies of the weights take {_figure(kept_bytes / 1e9)} GB of the rest)"
    if fit.need.host > min(fit.need.device / 10, room.host):  # payloads alone are seldom worth a word
        needs += f", and a host with {math.ceil(least_host_gigabytes(fit, node)):,} GB of RAM"
        needs += "" if node.host_gigabytes is None else f", where it has {node.host_gigabytes:g} GB"
    return f"{way} needs {needs}." if fit.fits else f"It does not fit. {way} comes closest, and needs {needs}."


def _gpus(node: Node) -> str:
    size = f" {node.gpu.gigabytes:.3g}GB" if node.gpu and node.name in gpus.GPUS else ""
    return f"{node.processes}x {node.name}{size}"


def _memory(fit: Fit) -> str:
    return _mark(fit) + _figure(fit.need.device / 1e9)


def _minutes(seconds: float) -> str:
    return "never" if math.isinf(seconds) else _figure(seconds / 60)


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 999.5 else f"{round(number, 3):.3g}"


def _percent(part: float) -> str:
    return f"{part:.0%}" if part >= 0.1 else f"{round(100 * part, 2):.2g}%"


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def _span(places: Sequence[int]) -> str:
    return f"{places[0] + 1}" if len(places) == 1 else f"{places[0] + 1}-{places[-1] + 1}"


def _numbers(places: Sequence[int]) -> str:
    """Give `node 2` or `nodes 1-3, 5`."""
    runs = groupby(enumerate(places), lambda each: each[1] - each[0])
    return f"node{'s' * (len(places) > 1)} {', '.join(_span([place for _, place in run]) for _, run in runs)}"


def _config(settings: dict[str, Any]) -> str:
    return f"DetonationConfig({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


def _flags(settings: dict[str, Any]) -> str:
    return " ".join(f"--{name} {value}" for name, value in settings.items())
