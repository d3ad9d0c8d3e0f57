"""What `status` makes of the nodes' reports."""

import json
import random

import pytest

from hf_detonation.cli.status_text import describe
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


def status_with(relayed_mbit):
    """Node a is public, and b and c are behind NAT. Only the later node of a pair has measured its rate."""

    def path(direct, mbit=None):
        return {"direct": direct, "round_trip_seconds": 0.04} | ({"bytes_per_second": mbit / 8e-6} if mbit else {})

    told = {"a": {"b": path(True)}, "b": {"a": path(True, 900)}, "c": {"a": path(True, 800)}}
    told["c"]["b"] = path(False, relayed_mbit)
    nodes = [
        {"name": n, "launch": n, "state": "training", "paths": {"port": 29511, "to": to}} for n, to in told.items()
    ]
    return describe_run("training", nodes, [])


def test_each_node_s_path_is_shown_and_the_relay_is_named_only_when_it_is_the_limit():
    status = status_with(relayed_mbit=95)
    assert [(node["path"], node["relayed_to"]) for node in status["nodes"]] == [
        ("direct", []),
        ("partly relayed", ["c"]),
        ("partly relayed", ["b"]),
    ]
    *_, a, b, _, limit = (" ".join(line.split()) for line in describe(status).splitlines())
    assert "direct 40 ms 800 Mbit/s" in a and "partly relayed 40 ms 95 Mbit/s" in b
    assert all(words in limit for words in ("is the limit", "95 Mbit/s", "port 29511 of node b", "--announce"))
    assert status_with(relayed_mbit=790)["relay_limit"] is None
