"""A machine has a GPU that torch cannot use. A script on PATH stands in for `nvidia-smi`."""

import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch
from accelerate import Accelerator
from processes import Failure, assert_all_refuse, attempt, rank, run, run_commands
from training import arguments, assert_trained, language_model, rows, weights

from hf_detonation import DetonationPlugin, DetonationTrainer
from hf_detonation.cli import main

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")

NVIDIA_SMI = """#!/bin/sh
case "$1" in --query-gpu=compute_cap) echo {capability};; *) echo '{report}';; esac
exit {code}
"""
INDEX = "--index-url https://download.pytorch.org/whl"


def stand_in(folder, driver="535.104.05", cuda="12.2", capability="8.6", report=None, code=0):
    """The PATH on which it lies."""
    report = report or f"| NVIDIA-SMI {driver}     Driver Version: {driver}   CUDA Version: {cuda}     |"
    (folder / "nvidia-smi").write_text(NVIDIA_SMI.format(report=report, capability=capability, code=code))
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def become(path, build="13.0", version="2.13.0"):
    """In a worker, which starts with its GPUs hidden."""
    os.environ["PATH"] = path
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    torch.version.cuda, torch.__version__ = build, type(torch.__version__)(version)


def train(path, variables=None, **changes):
    become(path, version=torch.__version__)
    os.environ.update(variables or {})
    trainer = DetonationTrainer(language_model(), arguments(max_steps=2, **changes), train_dataset=rows(8))
    trainer.train()
    return weights(trainer.model)


def train_beside_one_bad_machine(path):
    return train(path, {} if rank() else {"CUDA_VISIBLE_DEVICES": ""})


def start_a_loop(path, **options):
    become(path)
    DetonationPlugin()  # one that is never used must not count as a wish for the CPU
    return Accelerator(fsdp_plugin=DetonationPlugin(), **options).device.type


def start_a_recipe(path, *flags):
    from transformers import TrainingArguments

    from hf_detonation.data import parse_arguments

    become(path)
    sys.argv = ["recipe.py", "--output_dir", "out", *flags]
    return parse_arguments(TrainingArguments)[0].use_cpu


def call(function, args, options):
    return function(*args, **options)


def test_training_is_refused_on_every_machine_unless_the_cpu_is_asked_for(tmp_path):
    path = stand_in(tmp_path)
    refusals = [
        *run(train_beside_one_bad_machine, path, nodes=2, may_fail=True),
        *run(call, train, [path], {"bf16": True}, may_fail=True),
        *run(start_a_loop, path, may_fail=True),
        *run(start_a_recipe, path, may_fail=True),
    ]
    assert_all_refuse(refusals, "535.104.05 supports CUDA 12.2", f"+cu126 {INDEX}/cu126", "CUDA_VISIBLE_DEVICES=")
    for wish in (
        {"use_cpu": True, "bf16": True},
        {"variables": {"ACCELERATE_USE_CPU": "true"}},
        {"variables": {"CUDA_VISIBLE_DEVICES": ""}},
    ):
        assert_trained(weights(language_model()), run(call, train, [path], wish))
    assert run(call, start_a_loop, [path], {"cpu": True}) == ["cpu"]
    assert run(start_a_recipe, path, "--use_cpu") == [True]


def output_of(*words):
    with redirect_stderr(io.StringIO()) as output, redirect_stdout(output):
        assert isinstance(attempt(main, words), Failure)
    return output.getvalue()


def ask_the_demo(folder, cases):
    found = []
    for machine, build, version in cases:
        become(stand_in(folder, **machine), build, version)
        found.append(output_of("demo", "--device", "cuda"))
    return found


@pytest.mark.quick
def test_the_install_line_fits_the_driver_the_gpu_and_torch(tmp_path):
    new, blackwell = {"driver": "580.65.06", "cuda": "13.0"}, {"driver": "570.86", "cuda": "12.8", "capability": "12.0"}
    cases = [
        ({}, "13.0", "2.13.0+cu130", f"pip install torch==2.13.0+cu126 {INDEX}/cu126"),
        ({}, "13.2", "2.16.1", "torch==2.14.0+cu126"),  # the last for CUDA 12
        (blackwell, "13.0", "2.13.0", "torch==2.11.0+cu128"),
        (new, None, "2.13.0+cpu", "built without CUDA. Run `pip install torch==2.13.0+cu130"),
        (new | {"capability": "7.0"}, None, "2.11.0+cpu", "torch==2.11.0+cu126"),
        ({"driver": "470.82", "cuda": "11.4"}, "13.0", "2.13.0", "Update it to 580 or later"),
        (new, "13.0", "2.13.0", "fits the driver, but CUDA does not start"),
        (
            {"report": "Failed to initialize NVML: Driver/library version mismatch", "code": 18},
            "13.0",
            "2.13.0",
            "Restart",
        ),
        ({"report": "No devices were found", "code": 6}, "13.0", "2.13.0", "This machine has no GPU"),
        ({"report": "NVIDIA-SMI has failed", "code": 9}, None, "2.13.0", "This machine has no GPU"),
    ]
    (outputs,) = run(ask_the_demo, tmp_path, [case[:3] for case in cases])
    for output, (*_, expected) in zip(outputs, cases, strict=True):
        assert expected in output, output


def ask_commands(path, script):
    become(path)
    os.environ["HF_DETONATION_KEY"] = "a key that is long enough"
    return [output_of(*words) for words in (["demo"], ["demo", "--open"], ["launch", "--join", "127.0.0.1:9", script])]


def test_the_commands_refuse_it_too(tmp_path):
    path, script = stand_in(tmp_path), tmp_path / "train.py"
    script.write_text("")
    (outputs,) = run(ask_commands, path, str(script))
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | {"PATH": path}
    doctor = [sys.executable, "-m", "hf_detonation.cli", "doctor"]
    launched = ["--config_file", "recipes/accelerate/emulated_pair.yaml", "--num_processes", 1]
    reports = run_commands([*doctor, "--gpu"], [*doctor, *launched], env=environment, patient=True)
    assert all(report.returncode == 1 and "FAILED" in report.stdout for report in reports)
    for output in (*outputs, *(report.stdout for report in reports)):
        assert "a GPU that torch cannot use" in output and f"+cu126 {INDEX}/cu126" in output, output


def count_beside_two_gpus():
    from hf_detonation.cli.launch import count_processes

    del os.environ["CUDA_VISIBLE_DEVICES"]
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
    refusal = attempt(count_processes, 3)
    os.environ["ACCELERATE_USE_CPU"] = "true"
    return refusal, count_processes(None), count_processes(3)


def test_a_wish_for_the_cpu_keeps_a_process_for_each_gpu_and_allows_more():
    ((refusal, *counts),) = run(count_beside_two_gpus)
    assert_all_refuse([refusal], "needs as many GPUs")
    assert counts == [2, 3]
