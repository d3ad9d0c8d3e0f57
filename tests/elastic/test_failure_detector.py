"""Whom a gateway blames for a round that has long been open. These moments last milliseconds in a real run."""

import threading

import pytest

from hf_detonation.elastic.protocol import failure_detector
from hf_detonation.elastic.protocol.peer import Peer
from hf_detonation.elastic.protocol.rounds import NOTHING, Ledger, Round

LONG = 400


def blamed(monkeypatch, heard, was_occupied, timeout_seconds=1800):
    """By node a, whose round with b and c began `LONG` seconds ago."""
    monkeypatch.setattr(failure_detector, "HOLDING_UP_SECONDS", 300)
    now = began = 0.0
    waiting = failure_detector.FailureDetector(lambda: now)
    waiting.note_steps([1.0])
    ledger = Ledger("a", lambda *_: None, pytest.fail, lambda: True, threading.Condition())
    ledger.install(0, "abc", {})
    ledger.start(Round("steps", (0, 1), "a", "abc", "step", {}, timeout_seconds, paced=True), {})
    for name in heard:
        ledger.receive(name, {"kind": "data", "lane": "steps", "key": (0, 1), "label": "step"}, NOTHING)
    now = began + LONG
    peers = {name: Peer(name, name, began) for name in "bc"}
    for name in was_occupied:
        peers[name].was_occupied = now - 1
    return [name for name, _ in waiting.holding_up(ledger, peers)]


@pytest.mark.parametrize("heard", ["", "b", "bc"])
def test_no_node_is_blamed_for_waiting_out_another_s_long_callback(monkeypatch, heard):
    assert blamed(monkeypatch, heard, was_occupied="c") == []


def test_a_node_that_stands_still_in_a_step_is_blamed_alone(monkeypatch):
    assert blamed(monkeypatch, "b", was_occupied="") == ["c"]


def test_a_callback_is_waited_for_until_the_timeout(monkeypatch):
    assert blamed(monkeypatch, "b", was_occupied="c", timeout_seconds=LONG - 10) == ["c"]
