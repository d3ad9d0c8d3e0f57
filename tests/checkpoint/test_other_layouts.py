"""Resuming with other numbers of nodes and shards, and on other disks."""

import shutil

import pytest
from processes import run
from resuming import OnEvents, disk, model_with_dropout, train, whole_state
from training import assert_identical, assert_trained

METHODS = {
    "adaptive_demo": {"delay": 2},
    "demo": {"method": "demo", "update": "adamw", "delay": 1},
    "local steps": {"method": "diloco", "sync_every": 3},
    "local steps, looking ahead": {"method": "muon_demo", "update": "adamw", "sync_every": 4, "delay": 2},
}


def train_methods(root, resume):
    """With the state at step 5, as it was saved or as it was restored."""
    results = {}
    for name, settings in METHODS.items():
        found = {}

        def look(state, model, optimizer, found=found, **_):
            if state.global_step == 5:
                found.update(whole_state(model, optimizer))

        watcher = OnEvents(train_begin=look) if resume else OnEvents(save=look)
        results[name] = train(disk(root / name), resume, settings, [watcher], model=model_with_dropout(bool(resume)))
        results[name].state = found
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    results = run(train_methods, root, None, nodes=2, per_node=2)
    for last in list(root.glob("*/*/checkpoint-10")):
        shutil.rmtree(last)
    return root, results


# The processes of a node; for each node the saved disks that it has; and whose private state each must get.
CASES = {
    "three shards": (3, [[0], [1]], [0, 1], "there are now 2 x 3"),
    "one node": (1, [[1]], [1], "momentum of 1 of the saved replicas is lost"),
    "a third node with an empty disk": (1, [[0], [1], []], [0, 1, None], "Replicas [2] get the weights from"),
    "a third node on a shared disk": (1, [[0, 1]] * 3, [0, 1, None], "Replicas [2] have no saved state"),
    "node 0 replaced": (2, [[], [1]], [None, 1], "Replicas [0] get the weights from replica 1"),
    "swapped nodes": (2, [[1], [0]], [1, 0], "changed places"),
}
PRIVATE = {
    "adaptive_demo": {"momentum", "scales", "own weights", "own_pending_7"},
    "demo": {"momentum"},
    "local steps": {"own weights", "own_marks", "exp_avg", "exp_avg_sq"},
    "local steps, looking ahead": {
        "own weights",
        "own_marks",
        "own_columns",
        "exp_avg",
        "exp_avg_sq",
        "momentum",
        "own_pending_6",
    },
}


@pytest.mark.parametrize("case", CASES)
def test_shared_state_is_kept_exactly_and_private_state_follows_its_disk(saved, tmp_path, case):
    (root, before), (per_node, disks, ancestors, words) = saved, CASES[case]
    for name in METHODS:
        for node, own in enumerate(disks):
            for old in own:
                shutil.copytree(disk(root / name, old), disk(tmp_path / name, node), dirs_exist_ok=True)
    after = run(train_methods, tmp_path, True, nodes=len(disks), per_node=per_node)

    for name in METHODS:
        assert_trained(before[0][name].state["shared weights"], [each[name].weights for each in after])
        assert PRIVATE[name] < before[0][name].state.keys()
        for process, result in enumerate(each[name] for each in after):
            assert result.steps == [6, 7, 8, 9, 10] and "not bit for bit" in result.said and words in result.said
            ancestor = ancestors[process // per_node]
            expected = before[2 * (ancestor or 0)][name].state
            assert result.state.keys() == expected.keys()
            for kind, tensors in result.state.items():
                if ancestor is None and kind == "own weights":
                    assert_identical([tensors, expected["shared weights"]])
                elif ancestor is None and kind in PRIVATE[name]:
                    assert not any(tensor.any() for tensor in tensors.values())
                elif kind == "momentum":
                    assert_identical([tensors, expected[kind]])
                    assert all(tensor.any() for tensor in tensors.values())
                else:
                    assert_identical([tensors, expected[kind]])
