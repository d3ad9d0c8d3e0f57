"""What `logs`, `stop` and `status --watch` make of the nodes' reports."""

import io
import json
import os
import random
import subprocess
import sys

import pytest
from open_runs import coordinating, take_seats
from rich.console import Console

from hf_detonation.cli import main
from hf_detonation.cli.node_output import NodeOutput
from hf_detonation.cli.watch import draw
from hf_detonation.elastic.coordinator.loss_curve import LossCurve
from hf_detonation.elastic.coordinator.status import describe_run
from hf_detonation.elastic.launching.output_text import MOST_CHARACTERS, last_error, with_more

pytestmark = pytest.mark.quick
OUTPUT = "loading\n\r 10%\r 60%\x1b[1m\r100%\r\n\nné\tdone\n\r 5%\r 7%"


@pytest.mark.parametrize("seed", range(20))
def test_a_progress_bar_keeps_its_last_state_however_the_output_is_cut(seed):
    plain, text = OUTPUT.replace("\x1b[1m", ""), ""
    cuts = sorted(random.Random(seed).sample(range(len(plain)), 8))
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        text = with_more(text, plain[start:end])
    assert text == with_more("", OUTPUT) == "loading\n100%\n\nné\tdone\n 7%"
    assert len(with_more(text, "x" * 10**7)) == MOST_CHARACTERS


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            ["[rank1]: torch.OutOfMemoryError: no room", "subprocess.CalledProcessError: 1"],
            "torch.OutOfMemoryError: no room",
        ),
        (["trl sft: error: no such flag", "torch.errors.ChildFailedError: "], "trl sft: error: no such flag"),
        (
            ["torch.errors.ChildFailedError: ", "  traceback : Signal 9 (SIGKILL) received by PID 5"],
            "It was ended by SIGKILL",
        ),
        (["The Error: rate was low"], None),
    ],
)
def test_the_scripts_own_error_is_told_from_its_launchers(lines, expected):
    assert last_error("\n".join(lines)) == expected


def test_logs_gives_a_nodes_output_as_text_after_it_has_gone(capfd):
    def write(output, data):
        with output.capturing() as (stdout, stderr):
            code = f"import os; os.write(2, {data!r})"
            subprocess.run([sys.executable, "-c", code], stdout=stdout, stderr=stderr, check=True, timeout=30)
        output.send()

    def logs(*flags):
        capfd.readouterr()
        main(["logs", str(client.address), *flags])
        return capfd.readouterr().out

    with coordinating() as client:
        first, again = NodeOutput("a", client), NodeOutput("a", client)
        write(first, b"before its seat\n")
        assert capfd.readouterr().err == "before its seat\n" and "No node" in logs()
        first._is_known = again._is_known = True
        write(first, b"\r1%")
        write(first, b"\r2%\n\xff \x1b]0;title\x07\n")
        write(again, b"launched again\n")
        lines = ["before its seat", "2%", "\ufffd \\x1b]0;title\\x07", "launched again"]
        assert logs("--name", "a").splitlines() == lines and logs("--lines", "1") == "a: launched again\n"
        with pytest.raises(SystemExit):
            logs("--name", "b")
        assert "choose among a" in capfd.readouterr().err


def test_a_script_sees_a_terminal_where_launch_has_one():
    inner = "import os; print(os.isatty(1), os.isatty(2), os.get_terminal_size(1).columns)"
    code = (
        "import subprocess, sys; from hf_detonation.cli.node_output import NodeOutput\n"
        "with NodeOutput('a', None).capturing() as (out, err):\n"
        f"    subprocess.run([sys.executable, '-c', {inner!r}], stdout=out, stderr=err)"
    )
    read, write = os.openpty()
    subprocess.run(["stty", "cols", "97"], stdin=write, check=True)
    subprocess.run([sys.executable, "-c", code], stdout=write, stderr=subprocess.DEVNULL, check=True, timeout=60)
    assert os.read(read, 100) == b"True False 97\r\n"
    os.close(read), os.close(write)


def test_stop_loses_no_plain_loops_work_unasked_and_turns_arriving_nodes_away(capsys):
    with coordinating() as client:
        with pytest.raises(ValueError, match="nothing to stop"):
            client.call("stop", without_saving=False)
        (seat,) = take_seats(client, [1])
        instance = client.call("introduce", view=seat.first_view, step=0, facts={}, events=[])["instance"]
        news = {"figures": {"saves_at_stop": False}, "events": [], "leased": True, "holds": True, "suspects": {}}
        beat = {"instance": instance, "run": seat.run, "node": seat.id, "view": 0, "hold": False}
        beat["news"] = news | {"report": None, "leaves": False}
        client.call("beat", **beat)
        with pytest.raises(SystemExit):
            main(["stop", str(client.address)])
        assert "--without_saving" in capsys.readouterr().err and not client.call("beat", **beat)["stop"]
        assert client.call("stop", without_saving=True) == [seat.id] and client.call("beat", **beat)["stop"]
        assert client.call("join", node="late", name="b", processes=1, start_nodes=1) == {"over": "stopped"}
        assert client.call("end", node=seat.id, ending="left")["stopped"]


def test_the_curve_weighs_the_nodes_by_their_tokens_and_stays_short():
    curve = LossCurve()
    for last in range(10, 5001, 10):
        for name, loss, tokens in (("a", 1.0, 30), ("b", 5.0, 10)):
            curve.note(name, [(step, loss, tokens) for step in range(max(last - 49, 1), last + 1)])
    steps, losses = zip(*curve.points(), strict=True)
    assert 200 <= len(steps) <= 400 and steps[0] == 1 and steps[-1] > 4950 and set(losses) == {2.0}


def screen(count, troubled, width, height):
    figures = {"step": 700, "max_steps": 1000, "loss": 2.5, "share": 1 / count, "tokens_per_second": 12345.0}
    figures |= {"seconds_left": 500.0, "processes": 8, "heard_seconds_ago": 0.2, "losses": [[700, 2.5, 100]]}
    nodes = [{"name": f"node-{number:02}", "state": "training"} | figures for number in range(count)]
    for node in nodes[count - troubled :]:
        node["state"] = "failed with exit code 1: [bold]OutOfMemoryError: \x1b[2J" + "no room " * 30
    events = [{"event": "left", "name": "x", "step": n, "cause": "why", "seconds": 0.0, "rows": 0} for n in range(20)]
    status = json.loads(json.dumps(describe_run("training", nodes, events)))
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(draw(status, [(step, 2 + 50 / (step + 9)) for step in range(1, 700, 2)], width, height))
    return console.file.getvalue()


@pytest.mark.parametrize("size", [(80, 24), (80, 50), (200, 60), (40, 12)], ids=str)
@pytest.mark.parametrize(("count", "troubled"), [(1, 0), (3, 1), (32, 0), (32, 2), (32, 32)])
def test_the_view_fits_its_terminal_and_shows_trouble_first(count, troubled, size):
    lines = (text := screen(count, troubled, *size)).splitlines()
    assert len(lines) <= size[1] and max(map(len, lines)) <= size[0] and "\x1b" not in text
    assert lines[0].startswith("Training: step 700 of 1000") and "after step 19" in lines[-1]
    shown = text.count("node-")
    assert shown == count or f"and {count - shown} more" in text
    if size[0] >= 80:
        assert ("[bold]" in text) == bool(troubled) and any("\u2800" < each <= "\u28ff" for each in text)
        assert shown == count or troubled > 2


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("launch --join 127.0.0.1:1 --start_node 2 Makefile", "did you mean --start_nodes?"),
        ("launch --join 127.0.0.1:1 --start-nodes 0 Makefile", "--start_nodes=0"),
        ("launch --join 127.0.0.1:1 --method=demmo Makefile", "demmo"),
        ("status --wacth", "did you mean --watch?"),
    ],
)
def test_flags_take_dashes_and_a_mistyped_one_gets_a_suggestion(words, problem, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(SystemExit):
        main(words.split())
    assert problem in capsys.readouterr().err.splitlines()[-1]
