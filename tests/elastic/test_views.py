"""Rare orders of events in a change of view, each played by hand. `test_interleavings.py` searches for more."""

import threading

import numpy as np
import pytest

from hf_detonation.elastic.coordinator.coordinator import Coordinator
from hf_detonation.elastic.protocol.rounds import Ledger, Round
from hf_detonation.elastic.protocol.views import Clocks, Node, Run, first_view


def described(node):
    return {"id": node, "name": node, "processes": 1, "min_nodes": 1}


FIRST = first_view("run", [described(each) for each in "abc"])


class Played:
    """A coordinator's `run`, whose clock moves only when it is told to."""

    def __init__(self, view=FIRST, sure=True, now=1.0):
        self.now = now
        self._clocks = Clocks(lambda: self.now, lambda: self.now)
        self.run = Run(self._clocks, view, sure)

    def call(self, nodes, report=None, suspects=(), holds=True, leased=True):
        for node in nodes:
            self.run.hear(self.run.nodes[node], leased, holds, dict.fromkeys(suspects, ("silent", False)), report)
            self.run.answer(node, self.run.view["number"])

    def enter(self, node):
        self.run.enter(Node(self._clocks, **described(node)))

    def keep(self, nodes):
        """Gives the next view, for which only those nodes report."""
        for _ in range(12):
            self.call(nodes, report={}, suspects=self.run.nodes.keys() - set(nodes))
            if self.run.decide():
                return self.run.view
            self.now += 1
        pytest.fail("no view is given")


def test_a_node_that_is_told_that_it_is_out_may_not_have_heard_that():
    played = Played()
    number = played.keep("ab")["number"]
    assert "out" in played.run.answer("c", 0)
    assert played.run.answer("a", number)["doubted"] == ["c"]
    played.enter("c.1")
    assert played.run.answer("a", number)["doubted"] == []


def test_the_time_in_which_a_coordinator_hears_nobody_counts_against_nobody():
    played = Played()
    played.enter("d.1")
    played.call("a", report={})
    played.now += 60
    assert not played.run.decide()
    played.call("b", report={})
    assert not played.run.decide()
    played.call("c", report={})
    assert played.run.decide() and not played.run.view["gone"]


def test_an_old_call_does_not_take_a_new_member_for_a_follower():
    played = Played()
    played.enter("d.1")
    played.keep("abc")
    played.call(["d.1"], holds=True)
    played.call(["d.1"], holds=False)
    assert played.run.nodes["d.1"].holds


def test_an_old_call_to_enter_does_not_end_a_node_that_has_come_back():
    played = Played()
    for node in ("d.1", "d.2"):
        played.enter(node)
        played.keep("abc")
    played.enter("d.1")
    assert played.run.nodes["d.2"].ending is None


def test_a_node_does_not_enter_twice_when_a_new_coordinator_learns_that_it_is_in():
    old, new = Played(), Played(sure=False, now=2.0)
    for played in (old, new):
        played.enter("d.1")
    new.run.consider(old.keep("abc"))
    view = new.keep("abc")
    assert list(view["gone"]) == ["d.1"] and view["members"] == FIRST["members"]


def test_a_node_is_never_moved_from_one_view_into_its_rival():
    earlier, later = Played().keep("ab"), Played(now=50.0).keep("bc")
    third = Played(later, sure=False)
    assert third.run.answer("b", FIRST["number"])["view"] == later
    assert "out" in third.run.answer("b", earlier["number"])


def test_a_rival_view_is_not_taken_once_its_nodes_have_been_led_elsewhere():
    earlier, later = Played().keep("ab"), Played(now=50.0).keep("bc")
    third = Played(earlier, sure=False)
    third.call("b")
    third.run.consider(later)
    assert third.run.view == earlier


def test_a_rival_view_is_not_taken_once_the_nodes_have_gone_on_under_a_new_lease():
    earlier, later = Played().keep("ab"), Played(now=50.0).keep("c")
    third = Played(earlier, sure=False)
    third.now += 10
    third.call("ab", leased=False)
    third.run.consider(later)
    assert third.run.view == earlier


def test_a_node_that_is_admitted_before_it_has_the_view_with_a_fellow_sends_that_its_message_later():
    sent = []

    def send(nodes, header, *bodies):
        sent.extend((node, header["kind"], *map(bytes, bodies)) for node in nodes)

    ledger = Ledger("b", send, pytest.fail, lambda: True, threading.Condition())
    ledger.install(1, "ab", {})
    ledger.start(Round("steps", (1, 1), "b", "abc", "step", {}, 60, True), dict.fromkeys("ac", np.ones(1, np.uint8)))
    for view in (2, 3):
        ledger.install(view, "abc", {each: {} for each in "abc"})
    assert sent == [("a", "data", b"\1"), ("c", "data", b"\1")]


def test_a_node_that_lacks_a_lease_is_answered_as_soon_as_it_can_have_one():
    now = [0.0]
    coordinator = Coordinator(Clocks(lambda: now[0], lambda: now[0]), print)
    known = coordinator.introduce(FIRST, 0, {}, [])

    def beat(node, leased):
        news = {"figures": {}, "events": [], "holds": True, "leaves": False, "suspects": {}, "report": None}
        return coordinator.beat(run="run", node=node, view=0, news=news | {"leased": leased}, hold=True, **known)

    lacking, having = beat("a", leased=False), beat("b", leased=True)
    assert not lacking.is_ready()  # a new coordinator must first outwait the leases of its predecessor
    now[0] += 60
    assert lacking.is_ready() and lacking.answer()["lease"]
    assert not having.is_ready()


@pytest.mark.parametrize(
    ("excused", "founds", "min_nodes", "needed"),
    [
        ("c", "unless finished", 1, 2),
        ("bc", "unless finished", 1, 1),
        ("bc", "unless finished", 2, 2),
        ("", "unless finished", 1, 3),
        ("x", "unless finished", 1, 3),  # no founder
        ("abc", "always", 1, 3),  # the user gives the commands again
    ],
)
def test_founders_that_start_again_do_not_wait_for_one_that_is_too_small(excused, founds, min_nodes, needed):
    coordinator = Coordinator(Clocks(lambda: 0.0, lambda: 0.0), print)
    run = [coordinator.join(name, name, 1, 3) for name in "abc"][-1].answer()["run"]
    for name in excused:
        coordinator.excuse(run, name)
    for name in "abc":
        coordinator.end(name, "left")
    seated = ["run" in coordinator.join(f"{name}2", name, 1, 3, min_nodes, founds).answer() for name in "abc"[:needed]]
    assert seated == [False] * (needed - 1) + [True]
