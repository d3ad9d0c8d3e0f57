"""What `status` makes of the nodes' reports."""

import json
import random

import pytest

from hf_detonation.cli.status import describe
from hf_detonation.elastic.coordinator.status import describe_run

pytestmark = pytest.mark.quick


def status_of(chance, rows, factors, first_steps=(1, 1, 1, 1)):
    """The loss falls, and a few rows are far harder than most."""

    def loss(step, count, factor):
        return factor * (0.8 + 4 * 0.95**step) * sum(chance.lognormvariate(-0.18, 0.6) for _ in range(count)) / count

    nodes = [
        {"name": name, "state": "training", "step": 50, "share": count / sum(rows)}
        | {"losses": [[step, loss(step, count, factor), 100 * count] for step in range(first, 51)]}
        for name, count, factor, first in zip("abcd", rows, factors, first_steps, strict=False)
    ]
    return json.loads(json.dumps(describe_run("training", nodes, [])))


def named(status):
    return "".join(each["name"] for each in status["nodes"] if each["stands_out"])


@pytest.mark.parametrize("rows", [(8, 8), (15, 1), (1, 30, 1), (8, 8, 8, 2)], ids=str)
def test_neither_noise_nor_a_small_share_nor_a_late_start_stands_out(rows):
    chance = random.Random(0)
    assert not any(named(status_of(chance, rows, [1] * 4, first)) for first in [(1, 1, 1, 1), (1, 31, 1, 1)] * 50)


@pytest.mark.parametrize(
    ("rows", "factors", "expected"),
    [
        ((8, 8), (1, 1.6), "b"),
        ((1, 15), (4, 1), "a"),
        ((8, 8, 8), (1, 1, 0.3), "c"),
        ((8, 8, 8, 8), (2, 1, 2, 1), "ac"),
    ],
)
def test_each_nodes_loss_is_shown_and_one_that_stands_out_is_named(rows, factors, expected):
    status = status_of(random.Random(0), rows, factors)
    lines = describe(status).splitlines()
    assert named(status) == expected == "".join(line.split()[1] for line in lines if "stands out" in line)
    column = lines[1].split().index("Loss")
    shown = [float(line.split()[column]) for line in lines[2 : 2 + len(rows)]]
    assert shown == pytest.approx([each["loss"] for each in status["nodes"]], rel=1e-3)
    assert lines[1].endswith("State") and lines[2].endswith("training")


def test_what_nodes_send_stays_text():
    text = "gave up: \x1b[2J\x9b1m\u202e\r\nné"
    event = {"event": "left", "name": text, "step": 1, "cause": text, "seconds": 0.0, "rows": 0}
    lines = describe(describe_run("training", [{"name": text, "state": text}], [event])).split("\n")
    assert len(lines) == 4 and all(line.isprintable() for line in lines)
    assert lines[2].endswith(r"gave up: \x1b[2J\x9b1m\u202e\r\nné")
