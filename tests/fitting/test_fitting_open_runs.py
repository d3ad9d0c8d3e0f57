"""In an open run, each node chooses for itself, and one that cannot fit stops alone."""

import sys

import pytest
from cluster import Cluster
from cluster_scripts import assert_one_model, play, small_model, with_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs network namespaces")


def three_unequal_nodes():
    """The second has 22 bytes for a parameter, over half of which the activations take.

    The third has 5, both as a founder and when it comes again later.
    """
    gigabytes = sum(each.numel() for each in small_model().parameters()) / 1e9
    with Cluster(with_trainer, places=3) as cluster:
        limits = {"a": None, "b": 22 * gigabytes, "c": 5 * gigabytes}
        a, b, founder = (cluster.start(name, 1, 3, args=[{"memory_limit_gb": own}]) for name, own in limits.items())
        assert founder.wait() != 0 and "does not fit" in founder.log
        cluster.go_on(a, b)
        c = cluster.start("c", args=[{"memory_limit_gb": limits["c"]}])
        assert c.wait() != 0
        cluster.go_on(a, b)
        results = cluster.finish(a, b)
        cluster.check_journals()
        return results, a.log, b.log, c.log


def test_the_others_train_without_a_node_that_does_not_fit():
    results, roomy, short, refused = play(three_unequal_nodes)
    assert_one_model(results)
    losses = [each["loss"] for each in results[0]["state"].log_history if "loss" in each]
    assert losses[-1] < losses[0]
    assert "This node takes" not in roomy and "This node takes memory='bf16'" in short
    assert "does not fit this node's free memory" in refused
