"""The coordinator lets in only those who hold the key, listens only where it is told, and tells how a run stands."""

import socket
import ssl
import time
from http.client import HTTPSConnection

import psutil
import pytest
from open_runs import KEY, coordinating, take_seats

from hf_detonation.elastic.launching.applicant import Applicant
from hf_detonation.elastic.transport import keys
from hf_detonation.elastic.transport.addresses import Address
from hf_detonation.elastic.transport.calls import MOST_BYTES, Client, Unreachable

VARIABLE = "HF_DETONATION_KEY"


@pytest.fixture
def client():
    with coordinating() as own:
        yield own


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.0.0.1:29511", ("10.0.0.1", 29511)),
        (" 10.0.0.1\n", ("10.0.0.1", 29510)),
        ("https://box.example:80/", ("box.example", 80)),
        ("[fd00::1]:7", ("fd00::1", 7)),
    ],
)
def test_an_address_as_people_type_it(text, address):
    assert Address.parse(text) == address == Address.parse(str(Address(*address)))


@pytest.mark.parametrize("text", ["", ":29510", "10.0.0.1:port", "10.0.0.1:70000", "fd00::1", "a/b"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(ValueError, match="is no address"):
        Address.parse(text)


def test_it_listens_on_the_loopback_alone_and_nowhere_once_it_has_stopped():
    def listening():
        return {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"}

    before = listening()
    with coordinating() as client:
        assert {each.ip for each in listening() - before} == {"127.0.0.1"}
        assert client.address in listening()
    client.close()
    with pytest.raises(Unreachable, match="hf-detonation coordinate"):
        client.call("status")


def test_another_key_or_none_gets_nothing_but_a_line_end_does_no_harm(client, monkeypatch):
    monkeypatch.setenv(VARIABLE, f" {'a' * 15} ")
    with pytest.raises(ValueError, match=r"under 16 characters.*openssl rand"):
        Client(client.address)
    monkeypatch.setenv(VARIABLE, "a" * 16)
    with pytest.raises(PermissionError, match="another key"):
        Applicant(Client(client.address), "stranger", 1, 1).wait_for_seat(print)
    monkeypatch.setenv(VARIABLE, " ")
    with pytest.raises(ValueError, match=f"{VARIABLE} is not set"):
        Client(client.address)
    monkeypatch.setenv(VARIABLE, f"{KEY[VARIABLE]}\r\n")
    assert Client(client.address).call("status")["nodes"] == []


def test_a_caller_that_does_not_check_the_coordinator_is_checked_all_the_same(client):
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    connection = HTTPSConnection(*client.address, timeout=10, context=trusting)
    with socket.create_connection(client.address), pytest.raises(OSError):  # and one that says nothing holds up nobody
        connection.request("POST", "/call/join", '{"node": "x", "name": "x", "processes": 1, "start_nodes": 1}')
        connection.getresponse()
    assert client.call("status")["nodes"] == []


def test_a_call_that_is_too_long_or_unknown_is_refused(client):
    connection = HTTPSConnection(*client.address, timeout=10, context=keys.tls_context(KEY[VARIABLE], server=False))
    connection.request("POST", "/call/status", headers={"Content-Length": str(MOST_BYTES + 1)})
    assert b"may have" in connection.getresponse().read()
    for method, arguments in (("serve", {}), ("status", {"more": 1})):
        with pytest.raises(ValueError, match="does not understand"):
            client.call(method, **arguments)
    assert client.call("status")["state"] == "waiting for nodes"


def test_nodes_of_one_name_get_two_and_a_later_one_is_told_that_it_is_late(client):
    assert client.call("join", node="1", name="box", processes=8, start_nodes=2) == {"waiting": 1}
    assert client.call("join", node="1", name="box", processes=8, start_nodes=2) == {"waiting": 1}
    assert [(node["name"], node["state"]) for node in client.call("status")["nodes"]] == [("box", "waiting")]
    client.call("end", node="1", ending="left")
    assert client.call("status")["nodes"] == []

    seats = take_seats(client, [3, 1], names=["box", "box"])
    assert seats[0].nodes == seats[1].nodes and seats[0].names == ["box", "box-2"] and sorted(seats[0].sizes) == [1, 3]
    late = Applicant(client, "late", 2, 1).wait_for_seat(print)
    assert late.late and late.run == seats[0].run
    assert [node["state"] for node in client.call("status")["nodes"]] == ["starting", "starting", "joining"]


def beat(client, seat, **figures):
    known = client.call("introduce", view=seat.first_view, step=0, facts={}, events=[])
    news = {"figures": figures, "events": [], "holds": True, "leased": True, "leaves": False, "suspects": {}}
    client.call("beat", run=seat.run, node=seat.id, view=0, news=news | {"report": None}, hold=False, **known)


def test_the_status_joins_the_nodes_figures_and_a_new_run_can_follow_the_last(client):
    seats = take_seats(client, [2, 1])
    client.call("start_training", run=seats[0].run)
    for seat, (step, loss, share) in zip(seats, [(7, 2.0, 0.75), (8, 4.0, 0.25)], strict=True):
        beat(client, seat, step=step, loss=loss, share=share, max_steps=10)
    status = client.call("status")
    assert (status["state"], status["step"], status["max_steps"], status["loss"]) == ("training", 8, 10, 2.5)
    assert [(node["name"], node["processes"], node["share"]) for node in status["nodes"]] == [
        ("a", 2, 0.75),
        ("b", 1, 0.25),
    ]
    for seat, ending in zip(seats, ("left", "failed with exit code 1"), strict=True):
        client.call("end", node=seat.id, ending=ending)
    assert client.call("status")["state"] == "stopped"
    assert not take_seats(client, [1])[0].late


@pytest.mark.parametrize(("sure", "state"), [(False, "stopped"), (True, "finished")])
def test_a_script_that_ends_without_finish_has_not_finished_a_run_whose_other_node_fails(client, sure, state):
    first, second = take_seats(client, [1, 1])
    for seat in (first, second):
        beat(client, seat, step=2)
    assert not client.call("end", node=first.id, ending="finished", sure=sure)["finished"]
    client.call("end", node=second.id, ending="failed with exit code 1")
    assert client.call("status")["state"] == state


def test_a_node_that_falls_silent_shows_so_and_is_not_waited_for():
    with coordinating(silent_seconds=1) as client:
        first, second = take_seats(client, [1, 1])
        time.sleep(1.1)
        beat(client, first)
        assert client.call("status")["nodes"][1]["state"] == "silent"
        with pytest.raises(ValueError, match="Node b fell silent"):
            client.call("arrive", run=second.run, node=first.id)
