"""When a node is silent, a warning and then the error name it, in an open run and under a launcher."""

import os
import signal
import time
import warnings

import pytest
from open_runs import node, run_open, seat
from processes import assert_all_refuse, run
from resuming import OnEvents
from training import arguments, assert_trained, language_model, rows, weights

from hf_detonation import DetonationTrainer
from hf_detonation.distributed import absence
from hf_detonation.distributed.waiting import WAITS


def train(at_step_two):
    def fault(state, **unused):
        WAITS.patience_seconds, absence._ANSWER_SECONDS = 1.0, 2.0  # only now, as a loaded machine starts slowly
        if (state.global_step, node()) == (2, 1):
            at_step_two()

    args = arguments(use_cpu=True, max_steps=4, logging_steps=1)
    trainer = DetonationTrainer(
        language_model(num_hidden_layers=1), args, train_dataset=rows(40), callbacks=[OnEvents(step_end=fault)]
    )
    trainer.train()
    return trainer


def stall(folder):
    """Node 1 goes on when both others have named it."""

    def show(message, *unused):
        if "has waited" in str(message) and ("node b" if seat() else "node 1 (") in str(message):
            (folder / str(node())).write_text(str(message))

    def wait():
        deadline = time.monotonic() + 60
        while len(list(folder.iterdir())) < 2:
            assert time.monotonic() < deadline, "nobody has named this node"
            time.sleep(0.05)

    warnings.showwarning = show
    trainer = train(wait)
    return weights(trainer.model), [log["wait_seconds"] for log in trainer.state.log_history if "loss" in log]


def on_three_nodes(is_open, function, *args, **options):
    return (
        run_open(function, *args, sizes=[2, 1, 1], **options) if is_open else run(function, *args, nodes=3, **options)
    )


@pytest.mark.parametrize("is_open", [True, False], ids=["open", "launched"])
def test_a_warning_names_the_node_that_is_waited_for_and_the_logs_count_the_wait(tmp_path, is_open):
    results = on_three_nodes(is_open, stall, tmp_path)
    assert_trained(weights(language_model(num_hidden_layers=1)), [own for own, _ in results])
    assert {path.name for path in tmp_path.iterdir()} == {"0", "2"}
    # The wait is for the step's losses or tokens, and so outside the optimizer.
    assert all(waits[2] - waits[1] > 1 for _, waits in (results[0], results[-1]))


def die():
    train(lambda: os.kill(os.getpid(), signal.SIGKILL))


def test_under_a_launcher_every_survivors_error_names_the_node_that_has_died():
    first, dead, last = run(die, nodes=3, may_fail=True)
    assert dead.kind == "Died"
    assert_all_refuse([first, last], "doctor", kind="RuntimeError")
    assert all("node 1 (" in own.message for own in (first, last)), last.message
