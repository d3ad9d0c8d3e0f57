"""Under fp16, steps overflow while nodes come and go."""

import os
from functools import partialmethod
from itertools import pairwise

import pytest
import torch
from cluster import Cluster
from cluster_scripts import assert_one_model, play, with_plugin, with_trainer


def in_fp16(script):
    """The scale grows after every third step, and so keeps running into overflows."""
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp16"
    scaler, scales = torch.amp.GradScaler, []
    update, scaler.__init__ = scaler.update, partialmethod(scaler.__init__, init_scale=2.0**17, growth_interval=3)

    def update_and_note(self):
        update(self)
        scales.append(self.get_scale())

    scaler.update = update_and_note
    return (script({}, {"fp16": True}) if script is with_trainer else script()) | {"scales": scales}


def come_and_go(script):
    with Cluster(in_fp16, script) as cluster:
        a, b = cluster.found(1, 1)
        cluster.go_on(a, b, steps=8)
        c = cluster.start("c", 2)
        cluster.go_on(a, b, c)
        a.kill()
        cluster.go_on(b, c)
        d = cluster.start("d")
        cluster.go_on(b, c, d)
        results = cluster.finish(b, c, d)
        cluster.check_journals()
        assert not any("drift" in node.log for node in cluster.nodes)
        return results, [node.journal for node in cluster.nodes]


@pytest.mark.parametrize("script", [with_trainer, with_plugin])
def test_overflows_leave_one_model_and_one_rate(script):
    results, journals = play(come_and_go, script)
    assert_one_model(results)
    scales = [tuple(each["scales"][-20:]) for each in results]
    assert all(any(later < own for own, later in pairwise(each)) for each in scales)
    # A plain loop that came late shares its scale only among its node's processes.
    assert len(set(scales if script is with_trainer else scales[1:3])) == 1
    rates = {}
    for own in (own for journal in journals for own in journal if own["nodes"]):
        assert rates.setdefault(own["step"], own["lr"]) == own["lr"]
