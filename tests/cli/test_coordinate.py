"""`coordinate` makes and keeps a key, and prints lines that work when they are pasted."""

import os
import re
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest
from open_runs import coordinating

from hf_detonation.cli import coordinate
from hf_detonation.cli.doctor_join import examine_link
from hf_detonation.cli.node_paths import PortFlags
from hf_detonation.elastic.transport import addresses
from hf_detonation.elastic.transport.addresses import Address
from hf_detonation.elastic.transport.calls import Client

pytestmark = pytest.mark.quick
VARIABLE = "HF_DETONATION_KEY"


@contextmanager
def coordinator(**variables):
    """Gives what it prints, up to the line that launches a node."""
    command = [sys.executable, "-m", "hf_detonation.cli", "coordinate", "--bind", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=-1, text=True, env=os.environ | {VARIABLE: ""} | variables) as process:
        try:
            said = ""
            while "launch --join" not in said and (line := process.stdout.readline()):
                said += line
            yield said
        finally:
            process.terminate()
    assert process.returncode == 0


def test_a_key_is_made_once_and_the_printed_lines_work(tmp_path, monkeypatch):
    printed = []
    for _ in range(2):
        with coordinator(XDG_STATE_HOME=str(tmp_path)) as said:
            printed.append(re.search(rf"^ +export {VARIABLE}=(\w{{32}})$", said, re.MULTILINE)[1])
            monkeypatch.setenv(VARIABLE, printed[0])
            address = Address.parse(re.search(r"--join (\S+)", said)[1])
            assert Client(address).call("status")["nodes"] == []
            monkeypatch.setenv(VARIABLE, "")
            monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # as for `status` on the coordinator's machine
            assert Client(address).call("status")["nodes"] == []
    assert printed[0] == printed[1] and stat.S_IMODE((tmp_path / "hf-detonation/key").stat().st_mode) == 0o600


def test_a_key_that_is_set_is_neither_printed_nor_kept(tmp_path):
    with coordinator(XDG_STATE_HOME=str(tmp_path), **{VARIABLE: "my own sixteen letters"}) as said:
        assert "my own" not in said and not list(tmp_path.iterdir())


def test_a_key_that_cannot_be_kept_is_still_made():
    with coordinator(XDG_STATE_HOME=os.devnull) as said:
        assert "cannot be kept" in said and f"export {VARIABLE}=" in said


@pytest.mark.parametrize(
    ("bound", "announced", "variables", "printed", "advice"),
    [
        ("0.0.0.0:29510", None, {}, "10.1.2.3:29510", "private address"),
        ("0.0.0.0:29510", "box.example:41000", {}, "box.example:41000", ""),
        ("0.0.0.0:29500", "box.example", {}, "box.example:29500", ""),
        ("0.0.0.0:29510", None, {"RUNPOD_PUBLIC_IP": "r.example", "RUNPOD_TCP_PORT_29510": "17"}, "r.example:17", ""),
        ("[::]:29510", None, {"PUBLIC_IPADDR": "v.example\n", "VAST_TCP_PORT_29510": "41"}, "v.example:41", ""),
        ("127.0.0.1:29510", None, {}, "127.0.0.1:29510", "--bind 0.0.0.0:29510"),
    ],
)
def test_the_printed_address_is_one_that_others_can_use(bound, announced, variables, printed, advice, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(coordinate.network, "own_address", lambda: "10.1.2.3")
    found, lines = coordinate._outside_address(Address.parse(bound), announced and Address.parse(announced, 0))
    assert str(found) == printed and advice in "".join(lines) and bool(lines) == bool(advice)


def test_a_node_listens_on_a_port_that_its_vendor_has_mapped(monkeypatch):
    mapped = {22: 1022, 8080: 41080, 29510: 41510, 70000: 41700}
    monkeypatch.setattr(os, "environ", {f"VAST_TCP_PORT_{own}": str(outside) for own, outside in mapped.items()})
    assert addresses.ports_to_try(None) == [8080, 41700, 29511, 0]
    assert addresses.ports_to_try(Address("box", 41080)) == [8080]
    assert addresses.ports_to_try(Address("box", 5)) == [29511]


def test_the_doctor_finds_an_announced_address_that_leads_elsewhere():
    with coordinating() as client:
        lines, healthy = examine_link(client.address, PortFlags(0, client.address), "here")
    assert not healthy and f"--announce {client.address} does not lead to port" in lines[-1]
