"""The protocol's own code, driven through seeded orders of messages, calls and faults. `SEEDS=0:10000` runs more."""

import inspect
import os
import sys
import textwrap

import pytest
from interleavings import simulate

from hf_detonation.elastic.protocol.peer_table import PeerTable
from hf_detonation.elastic.protocol.rounds import Ledger
from hf_detonation.elastic.protocol.views import Run

USUAL_SEEDS = range(250)
SEEDS = range(*map(int, os.environ["SEEDS"].split(":"))) if os.environ.get("SEEDS") else USUAL_SEEDS
# Each takes one rule out of the code: the class, the method, some of its text, and what replaces that.
MUTANTS = {
    "no confirmations": (Ledger, "_advance", "not self.unconfirmed(rounds[0])", "True"),
    "no freeze after a report": (Ledger, "_advance", "if self.frozen", "if False"),
    "no rule for whole rounds": (Ledger, "install", "if all(", "if False and all("),
    "no lease": (PeerTable, "take_answer", "views.LEASE_SECONDS", "1e9"),
    "no wait of a new coordinator": (Run, "_is_settled", "LEASE_SECONDS * _LEASE_MARGIN", "0"),
}


def test_all_nodes_commit_the_same_and_none_hangs():
    runs = views = rounds = survived = abandoning = 0
    for referee in map(simulate, SEEDS):
        runs, views, rounds = runs + 1, views + len(referee.views) - 1, rounds + len(referee.commits)
        survived, abandoning = survived + referee.has_survived, abandoning + (referee.abandoned > 0)
    print(f"{runs} runs, {rounds} rounds, {views} new views; {survived} survived, {abandoning} abandoned some commits")
    if runs >= len(USUAL_SEEDS):  # the faults neither miss the protocol nor end most runs
        assert rounds > 20 * runs and views > runs and survived > 0.95 * runs and abandoning


def test_a_seed_always_gives_the_same_run():
    assert simulate(1).commits == simulate(1).commits != simulate(2).commits


@pytest.mark.parametrize("mutant", MUTANTS)
def test_without_any_one_rule_the_replicas_split(monkeypatch, mutant):
    owner, name, rule, instead = MUTANTS[mutant]
    source, made = textwrap.dedent(inspect.getsource(getattr(owner, name))), {}
    assert source.count(rule) == 1
    exec(source.replace(rule, instead), vars(sys.modules[owner.__module__]), made)
    monkeypatch.setattr(owner, name, made[name])
    for seed in USUAL_SEEDS:
        try:
            simulate(seed)
        except AssertionError as error:
            assert f"The trace of seed {seed}:" in error.__notes__[0]
            if str(error).startswith("a split"):  # some seeds only hang
                return
    pytest.fail("no seed shows a split")
