"""Restarts and SIGTERM. Under the launchers, each process runs this file."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from processes import assert_all_refuse, free_port, launch, rank, run, succeed
from resuming import OnEvents, disk, model_with_dropout, train, train_on_own_disk
from training import assert_trained, weights


def train_through_faults(root):
    """Attempt 0 is killed amid step 7. In attempt 1, the processes of rank 0's group get SIGTERM in step 8."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def fault(state, **_):
        if (attempt, state.global_step, rank()) == (0, 6, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        if (attempt, state.global_step, rank()) == (1, 7, 0):
            assert os.getpgid(0) == os.getpid()  # the launcher gives each worker a group of its own
            os.killpg(0, signal.SIGTERM)

    changes = {"dataloader_num_workers": 1, "use_cpu": True, "ddp_timeout": 60, "full_determinism": True}
    result = train(disk(root), callbacks=[OnEvents(substep_end=fault)], **changes)
    torch.save((attempt, result.steps, result.weights), root / f"result{rank()}")


@pytest.mark.timeout(500)
def test_with_full_determinism_two_launchers_restart_the_same_command_to_the_same_bits(tmp_path):
    straight = run(train_on_own_disk, tmp_path / "straight", None, None, {"dataloader_num_workers": 1}, nodes=2)
    flags = ["--num_processes", 2, "--main_process_port", free_port(), "--max_restarts", 2]
    succeed(
        *([*launch("several_machines.yaml", *flags), "--machine_rank", node, __file__, tmp_path] for node in range(2)),
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        timeout=400,
    )
    attempts, steps, everyone = zip(*(torch.load(tmp_path / f"result{node}") for node in range(2)), strict=True)
    assert attempts == (2, 2) and steps == ([9, 10], [9, 10])
    assert_trained(weights(model_with_dropout()), [straight[0].weights, *everyone])


LOCAL = {"method": "diloco", "sync_every": 30}


def terminated(root, changes):
    def fault(state, **_):
        if (state.global_step, rank()) == (2, 3):
            os.kill(os.getpid(), signal.SIGTERM)

    return train(disk(root), None, LOCAL, [OnEvents(substep_end=fault)], **changes)


def requeued(root, environment):
    os.environ.update(environment)
    return train(disk(root), None, LOCAL, save_strategy="no")


def test_sigterm_amid_a_long_round_stops_all_and_only_that_job_is_requeued_from_there(tmp_path):
    layout, changes = {"nodes": 2, "per_node": 2}, {"save_strategy": "no", "enable_jit_checkpoint": True}
    assert_all_refuse(run(terminated, tmp_path, changes, may_fail=True, **layout), "143", kind="SystemExit")
    assert [path.name for path in tmp_path.glob("node*/*")] == ["checkpoint-4"] * 2
    same = run(requeued, tmp_path, {"SLURM_RESTART_COUNT": "1"}, **layout)
    other = run(requeued, tmp_path, {"SLURM_RESTART_COUNT": "1", "SLURM_JOB_ID": "7"}, **layout)
    assert same[0].steps[0] == 5 and other[0].steps[0] == 1
    assert_trained(weights(model_with_dropout()), [each.weights for each in same + other])


def terminated_in_the_last_evaluation(root):
    def fault(state, **_):
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    train(disk(root), callbacks=[OnEvents(evaluate=fault)], max_steps=2, save_strategy="no", eval_strategy="epoch")


def test_sigterm_after_the_last_step_is_not_swallowed(tmp_path):
    assert_all_refuse(
        run(terminated_in_the_last_evaluation, tmp_path, nodes=2, may_fail=True), "143", kind="SystemExit"
    )
    assert [path.name for path in tmp_path.glob("node*/*")] == ["checkpoint-2"] * 2


if __name__ == "__main__":
    train_through_faults(Path(sys.argv[1]))
    dist.destroy_process_group()
