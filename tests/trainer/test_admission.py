"""A node with another model, other settings or other data is turned away, and the difference is named."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from open_runs import coordinating, node, run_seats, take_seats
from processes import assert_all_refuse, attempt
from resuming import OnEvents
from training import arguments, assert_trained, language_model, rows, weights

from hf_detonation import DetonationConfig, DetonationTrainer
from hf_detonation.elastic import open_run
from hf_detonation.elastic.launching.applicant import Applicant
from hf_detonation.elastic.launching.status_files import StatusFiles

# What a node changes, and what it is then told.
DIFFERENCES = {
    "the size": ({"model": {"intermediate_size": 96}}, "mlp.gate_proj.weight"),
    "the config": ({"model": {"hidden_act": "relu"}}, "hidden_act"),
    "a setting": ({"settings": {"topk": 64}}, "topk: the run has 120, and this node has 64"),
    "the rate": ({"args": {"learning_rate": 0.5}}, "learning_rate"),
    "the batch": ({"settings": {"global_batch_size": 6}}, "global_batch_size"),
    "the number of rows": ({"data": (41,)}, "training rows: the run has 40"),
    "the rows": ({"data": (40, 1)}, "checksum of some training rows"),
}


def train(model=(), settings=(), args=(), data=(40,), callbacks=None):
    own = language_model(num_hidden_layers=1, **dict(model))
    config, args = DetonationConfig(**dict(settings)), arguments(use_cpu=True, max_steps=4, **dict(args))
    DetonationTrainer(own, args, train_dataset=rows(*data), callbacks=callbacks, detonation=config).train()
    return weights(own)


def train_until(begun, go_on):
    def pause(state, **unused):
        begun.touch()
        while state.global_step == 2 and not go_on.exists():
            time.sleep(0.05)

    return train(callbacks=[OnEvents(step_end=pause)])


def try_each_difference():
    results = []
    for changes, _ in DIFFERENCES.values():
        results.append(attempt(train, **changes))
        open_run.current().facts.clear()  # as in a new process
    return results


def test_a_later_node_hears_what_differs_and_the_run_does_not_notice(tmp_path):
    begun, go_on = tmp_path / "begun", tmp_path / "go on"
    with coordinating() as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_seats, take_seats(client, [1, 1]), train_until, begun, go_on)
        try:
            while not (begun.exists() or running.done()):
                time.sleep(0.05)
            (refusals,) = run_seats([Applicant(client, "late", 1, 1).wait_for_seat(print)], try_each_difference)
        finally:
            go_on.touch()
        assert_trained(weights(language_model(num_hidden_layers=1)), running.result())
        assert client.call("status")["step"] == 4
    for refusal, (_, words) in zip(refusals, DIFFERENCES.values(), strict=True):
        assert_all_refuse([refusal], words)


def train_with_other_rows_on(odd):
    return train(data=(40, node() == odd))


@pytest.mark.parametrize("odd", [0, 2])
def test_among_founding_nodes_the_odd_one_is_turned_away_and_the_others_wait_again(tmp_path, odd):
    with coordinating() as client:
        seats = [replace(seat, folder=str(tmp_path / str(seat.node))) for seat in take_seats(client, [1, 2, 1])]
        for seat in seats:
            Path(seat.folder).mkdir()
        results = run_seats(seats, train_with_other_rows_on, odd, may_fail=True)
        assert client.call("status")["state"] == "waiting for nodes"
    assert_all_refuse([results.pop(-bool(odd))], "checksum of some training rows")
    assert {result.kind for result in results} == {"Died"}
    assert [StatusFiles(seat.folder).again.exists() for seat in seats] == [node != odd for node in range(3)]
