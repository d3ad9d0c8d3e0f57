"""The doctor, between two network namespaces."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from namespaces import ADDRESSES, INTERFACE, two_nodes
from processes import free_port, run_commands, starting_with

pytestmark = pytest.mark.skipif(not shutil.which("ip") and not os.environ.get("CI"), reason="needs Linux and iproute2")

DOCTOR = [
    sys.executable,
    "-m",
    "hf_detonation.cli",
    "doctor",
    "--config_file",
    "recipes/accelerate/several_machines.yaml",
]


def examine(nodes, *own):
    """For each machine, its environment and its number of processes in all."""
    commands = [
        [
            *(*node, "env", "CUDA_VISIBLE_DEVICES=", *environment, *DOCTOR, "--main_process_ip", ADDRESSES[0]),
            *("--machine_rank", index, "--num_processes", processes),
        ]
        for index, (node, (environment, processes)) in enumerate(zip(nodes, own, strict=True))
    ]
    return run_commands(*commands, patient=True)


def test_it_names_the_interface_and_measures_the_link():
    with two_nodes() as nodes:
        for node in nodes:
            limit = f"tc qdisc add dev {INTERFACE} root tbf rate 40mbit burst 32kb latency 400ms"
            subprocess.run([*node, *limit.split()], check=True)
        reports = examine(nodes, *[([f"GLOO_SOCKET_IFNAME={INTERFACE}"], 2)] * 2)
    for report in reports:
        assert report.returncode == 0 and "can train together." in report.stdout, report.stdout
        assert f"interface {INTERFACE} at {ADDRESSES[1]}" in report.stdout and "round trip" in report.stdout
        assert "plan MODEL --step_seconds SECONDS --nodes 2 --shard_size 1 --device cpu --mbit_per" in report.stdout
        assert report.stdout.count(" works") == 5 and "2 replicas x 1 shards" in report.stdout
        assert 0 < float(re.search(r"([\d.]+) Mbit/s", report.stdout)[1]) <= 42  # no load makes a link faster


def test_every_machine_hears_every_failure_with_its_fix(tmp_path):
    path = starting_with("import accelerate\naccelerate.__version__ = '9.0'", tmp_path)
    wrong = ["GLOO_SOCKET_IFNAME=lo", f"PYTHONPATH={path}"]
    with two_nodes() as nodes:
        reports = examine(nodes, ([f"GLOO_SOCKET_IFNAME={INTERFACE}"], 2), (wrong, 4))
    for report in reports:
        assert report.returncode == 1 and "cannot train together" in report.stdout, report.stdout
        assert f"Set GLOO_SOCKET_IFNAME={INTERFACE} on machine 1." in report.stdout
        assert "pip install accelerate==" in report.stdout and "the same --num_processes" in report.stdout


def test_a_machine_that_never_arrives():
    (report,) = run_commands(
        [*DOCTOR, "--num_processes", 2, "--main_process_port", free_port(), "--timeout_seconds", 2]
    )
    assert report.returncode == 1 and "did not meet" in report.stdout and "--main_process_ip" in report.stdout
