"""The commands of an open run, as users type them."""

import json
import re
import sys
import time

import pytest
import torch
from launches import Launches
from open_runs import KEY, coordinating
from processes import ROOT, succeed

from hf_detonation.cli import main
from hf_detonation.cli.doctor_join import examine_link
from hf_detonation.cli.node_paths import PortFlags
from hf_detonation.cli.status_text import describe

COMMAND = [sys.executable, "-m", "hf_detonation.cli"]
# It needs no Hugging Face library, and so starts quickly.
SCRIPT = """
import json, os, sys, psutil, torch
from hf_detonation import FlexDeMo

name, topk = sys.argv[1], int(sys.argv[3])
torch.manual_seed(ord(name))
model = torch.nn.Linear(70, 70)
optimizer, losses = FlexDeMo(model, lr=3e-3, topk=topk), []
for _ in range(30):
    inputs = torch.randn(64, 70)
    losses.append((model(inputs) - inputs).square().mean())
    losses[-1].backward(), optimizer.step(), optimizer.zero_grad()
family = [psutil.Process(), psutil.Process().parent()]
hosts = {each.laddr.ip for own in family for each in own.net_connections("tcp") if each.status == "LISTEN"}
torch.save([model.weight.detach(), losses[-1].item() / losses[0].item(), sorted(hosts)], f"{name}.pt")
"""


def test_nodes_train_although_one_that_differs_came_between_them(tmp_path, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    with coordinating(silent_seconds=15) as client, Launches(client, tmp_path) as launches:

        def launch(name, topk):
            return launches.start(name, "--start_nodes", "2", script_flags=["--name", str(topk)])

        first = launch("a", 256)
        while not client.call("status")["nodes"] and first.poll() is None:
            time.sleep(0.1)
        odd = launch("x", 64)
        assert odd.wait(200) == 1 and "differ in topk" in launches.log("x")
        second = launch("b", 256)
        codes, said = (first.wait(200), second.wait(200)), [launches.log(name) for name in "ab"]
        assert codes == (0, 0), said
        main(["status", str(client.address), "--json"])
    assert "waits again" in said[0] and "Traceback" not in said[0] + said[1] and not (tmp_path / "x.pt").exists()
    (ours, fall, hosts), (theirs, *_) = (torch.load(tmp_path / f"{name}.pt") for name in "ab")
    assert torch.equal(ours, theirs) and fall < 0.9 and hosts == ["127.0.0.1"]
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"], [node["name"] for node in status["nodes"]]) == ("finished", 30, [*"abx"])
    assert "differ in topk" in status["nodes"][2]["state"]
    assert re.search(r"\nb +1 +50% .* kB +direct .* ms .* Mbit/s .* ago  finished", describe(status))
    assert re.search(r"The path to node a is direct, [\d.]+ ms per round trip, [\d,.]+ Mbit/s", said[1])


def test_the_open_demo_ends_with_one_model_that_has_learned():
    (said,) = succeed([*COMMAND, "demo", "--open", "--steps", 12])
    first, *_, last = map(float, re.findall(r"held-out loss ([\d.]+)", said))
    assert last < 0.8 * first and "Identical: yes" in said and "Finished: step 12 of 12" in said


def test_the_doctor_examines_one_machine_against_a_coordinator(monkeypatch):
    with coordinating() as client:
        (said,) = succeed([*COMMAND, "doctor", "--join", client.address, "--num_processes", 1], cwd=ROOT)
        assert client.call("status")["nodes"] == []
        monkeypatch.setenv(*KEY, "another key than the run's")
        lines, healthy = examine_link(client.address, PortFlags(None, None), "here")
    assert all(words in said for words in ("takes this key", "Mbit/s", "Back end", "This machine can join"))
    assert not healthy and "another key" in lines[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("launch --join 127.0.0.1:1 missing.py", "no file missing.py"),
        ("launch --join 127.0.0.1:1 --name a/b Makefile", "--name 'a/b'"),
        ("launch --join 127.0.0.1:1 --start_nodes 0 Makefile", "--start_nodes=0"),
        ("launch --join 127.0.0.1:port Makefile", "is no address"),
        ("launch --join 127.0.0.1:1 --port 70000 Makefile", "--port 70000 is no TCP port"),
        ("launch --join 127.0.0.1:1 --announce 0.0.0.0:1 Makefile", "no address that others can dial"),
        ("launch --join 127.0.0.1:1 --port {taken.port} Makefile", "it is in use. Give --port another"),
        ("coordinate --bind {taken}", "Cannot listen on"),
    ],
)
def test_a_mistyped_command_says_what_to_mend(words, problem, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    with coordinating() as client, pytest.raises(SystemExit):
        main(words.format(taken=client.address).split())
    assert problem in capsys.readouterr().err
