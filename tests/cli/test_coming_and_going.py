"""`launch` and `leave` as users type them, while a run goes on."""

import json
import os
import signal
from contextlib import suppress

import pytest
import torch
from cluster import wait_until
from launches import Launches
from open_runs import coordinating

from hf_detonation.cli import main
from hf_detonation.elastic.launching.applicant import Applicant, RunOver

SCRIPT = """
import os, sys, time, torch
from hf_detonation import FlexDeMo

name, model = sys.argv[1], torch.nn.Linear(70, 70)
torch.nn.init.constant_(model.bias.requires_grad_(False), 0.1 * (name == "odd"))
optimizer, losses = FlexDeMo(model, lr=3e-3), []
while optimizer.steps() < (int(open("last").read()) if os.path.exists("last") else 10**9):
    inputs = torch.randn(64, 70)
    losses.append((model(inputs) - inputs).square().mean())
    losses[-1].backward(), optimizer.step(), optimizer.zero_grad()
    if len(losses) == 1:
        open(f"{name}.pid", "w").write(str(os.getpid()))
    time.sleep(0.1)
optimizer.finish()
torch.save([model.weight.detach(), losses[-1].item()], f"{name}.pt")
"""


def test_a_crashed_node_is_started_again_an_unfit_one_is_not_and_two_leave(tmp_path, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    with coordinating(silent_seconds=15) as client, Launches(client, tmp_path) as launches:
        launch = launches.start

        def events(count):
            found = client.call("status")["events"]
            return len(found) >= count and [(each["name"], each["event"]) for each in found]

        def pid_of(name):
            with suppress(OSError, ValueError):
                return int((tmp_path / f"{name}.pid").read_text())

        a = launch("a")
        wait_until(lambda: client.call("status")["state"] == "starting", "the start")
        b, c, odd = launch("b"), launch("c"), launch("odd")
        wait_until(lambda: events(2) and pid_of("a"), "two joins")
        os.kill(pid_of("a"), signal.SIGKILL)
        assert wait_until(lambda: events(4), "a return")[2:] == [("a", "was lost"), ("a", "joined")]
        assert odd.wait(60) == 1 and (tmp_path / "odd.log").read_text().count("This is node") == 1
        given_up = next(each["state"] for each in client.call("status")["nodes"] if each["name"] == "odd")
        assert given_up.startswith("gave up: ") and "frozen weights" in given_up
        main(["leave", str(client.address), "--name", "b"])
        c.terminate()
        assert (b.wait(60), c.wait(60)) == (143, 143)
        (tmp_path / "next").write_text(str(client.call("status")["step"] + 20))
        (tmp_path / "next").rename(tmp_path / "last")
        assert a.wait(60) == 0
        with pytest.raises(RunOver, match="finished"):  # as for a node that is started again just now
            Applicant(client, "d", 1, 1).wait_for_seat(print, "unless finished")
        assert "Node b has left" in capsys.readouterr().out
        main(["status", str(client.address), "--json"]), main(["status", str(client.address)])
    as_json, _, table = capsys.readouterr().out.partition("\n")
    left = [(each["name"], each["rows"]) for each in json.loads(as_json)["events"] if each["event"] == "left"]
    assert left == [("b", 0), ("c", 0)] and "Node a was lost after step" in table
    assert "It starts again" in (tmp_path / "a.log").read_text() and torch.load(tmp_path / "a.pt")[1] < 0.7
    said = (tmp_path / "b.log").read_text() + (tmp_path / "c.log").read_text()
    assert said.count("has handed over") == 2 and "Traceback" not in said, said
